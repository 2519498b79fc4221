"""Which runs the study needs. Those that are reported follow from the results of tuning."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from ripo_jax import config_files, objectives
from ripo_jax.training import sweep
from study.results import Result, accuracy

Settings = dict[str, str]
Stage = Literal["tuning", "reported", "real"]

SEEDS = range(5)
REAL_SEEDS = range(3)
BUDGET = 5
MODEL = "study/model"  # one build of `countdown_model`, since rounding gives each kind of CPU its own
_UNTRAINED = 0.2  # above its accuracy on the tuning problems
_TUNING_SEED = 100
_TUNING = {"task.eval": "countdown_tune", "eval.every": "0"}
_RATE = "train.learning_rate"
_DELTA = "objective.delta"
_WEIGHT = "objective.kl_reg"
TUNED = (_RATE, _DELTA, _WEIGHT)
_CONSTRAINED = ("disco", "disco_b")  # other objectives have a δ too, which is the width of a clip
_OPTIONS = {_DELTA: ("0.0001", "0.001", "0.01"), _WEIGHT: ("0.001", "0.03", "1")}  # the first δ is the paper's


def _objective(**parameters: object) -> Settings:
    return {f"objective.{key}": str(value) for key, value in parameters.items()}


METHODS: dict[str, Settings] = {name: _objective(name=name) for name in objectives.NAMES} | {
    "ripo kl": _objective(name="ripo", clip="kl"),
    "disco graded": _objective(name="disco", graded=True) | {"task.reward": "study/rewards.py:partial_credit"},
    "disco radius": _objective(name="disco", radius=0.1),
    "disco_b ratio": _objective(name="disco_b", score="ratio"),
    "disco_b regulariser": _objective(name="disco_b", score="ratio", kl_reg=0.001),
}
_PAIRS = ((0.02, 0.02), (0.08, 0.08), (0.05, 0.04), (0.05, 0.02), (0.08, 0.04), (0.08, 0.02))
# By the method whose tuned settings they inherit.
ABLATIONS: dict[str, dict[str, Settings]] = {
    "ripo": {
        "ripo fixed": _objective(clip="fixed"),  # which is the GRPO of RIPO's paper
        **{f"ripo {low}/{high}": _objective(delta_low=low, delta_high=high) for low, high in _PAIRS},
    },
    "dapo": {"dapo static": _objective(dynamic_sampling=False)},  # the DAPO of DisCO's paper
    "disco": {"disco mean": _objective(tau=None)},  # DisCO-b
    "ppo": {f"ppo {clip}": _objective(clip=clip) for clip in ("ripo", "dapo", "dcpo")},
    "disco_b ratio": {
        "disco_b clip 0.2": _objective(score="clipped_ratio", eps_high=0.2),
        "disco_b clip 0.28": _objective(score="clipped_ratio", eps_high=0.28),
    },
}
REAL = ("grpo", "ripo", "disco")


class _Tried(NamedTuple):
    settings: Settings
    score: float


class Trial(NamedTuple):
    """One run of the study."""

    stage: Stage
    method: str
    seed: int
    settings: Settings

    @property
    def job(self) -> sweep.Job:
        fixed = {"seed": str(self.seed), "checkpoint.every": "0"}
        if self.stage == "tuning":
            fixed |= _TUNING
        if self.stage != "real":
            fixed["model.path"] = MODEL
        fixed["task.pass_threshold"] = "1"  # for the reward with partial credit
        samples = {"tuning": 16, "reported": 64, "real": None}[self.stage]
        (job,) = sweep.jobs("quickstart" if self.stage == "real" else "study", fixed, [self.settings], 1, samples)
        return job

    @property
    def version(self) -> str:
        """Of an own objective's file, so that an edit gets new runs."""
        return _version(self.settings["objective.name"])

    @property
    def key(self) -> str:
        return "/".join(filter(None, (self.job.name, self.version)))


def trials(methods: Sequence[str], results: Mapping[str, Result]) -> Iterator[Trial]:
    """All that can be named so far, finished or not. `results` are by key, and may grow while this is read."""
    for method in methods:
        own = METHODS.get(method, _objective(name=method))
        tried: list[_Tried] = []
        for _ in range(BUDGET):
            trial = Trial("tuning", method, _TUNING_SEED, _proposal(own, tried))
            yield trial
            if (result := results.get(trial.key)) is None:
                break
            tried.append(_Tried(trial.settings, -math.inf if result.get("failed") else accuracy(result)))
        else:
            for name, changes in {method: {}, **ABLATIONS.get(method, {})}.items():
                yield from (Trial("reported", name, seed, _best(tried).settings | changes) for seed in SEEDS)


def real_trials() -> list[Trial]:
    return [Trial("real", name, seed, METHODS[name]) for seed in REAL_SEEDS for name in REAL]


def current(results: Mapping[str, Result]) -> list[Result]:
    """Those that the plan names now, which leaves out an own objective's earlier versions."""
    own = {row["method"]: None for key, row in results.items() if key.endswith(f"/{_version(row['method'])}")}
    planned = [*trials([*METHODS, *own], results), *real_trials()]
    return [results[key] | {"method": trial.method} for trial in planned if (key := trial.key) in results]


def _version(method: str) -> str:
    file = Path(method.rpartition(":")[0]).expanduser()
    return hashlib.sha256(file.read_bytes()).hexdigest()[:8] if file.is_file() else ""


def _proposal(own: Settings, tried: Sequence[_Tried]) -> Settings:
    """The next settings to try.

    For DisCO, first each δ or weight at the config's rate. Then, with the best of those, a quarter of the lowest rate
    while no run has learnt. From there on, twice the best rate if a quartering passed over that, a further factor of 2
    if the best rate is the lowest or highest, and else halfway to its better neighbour.
    """
    config = config_files.load("study", own)
    start = config.train.learning_rate
    if _WEIGHT in own:
        firsts = [own | {_WEIGHT: value} for value in _OPTIONS[_WEIGHT]]
    elif config.objective["name"] in _CONSTRAINED:
        firsts = [own | {_DELTA: value} for value in _OPTIONS[_DELTA]]
    else:
        firsts = [own]
    if len(tried) < len(firsts):
        return _at(start, firsts[len(tried)])
    chosen = _best(tried[: len(firsts)])
    scores = {float(settings[_RATE]): score for settings, score in (chosen, *tried[len(firsts) :])}
    rates = sorted(scores)
    best = max(scores, key=scores.__getitem__)
    if scores[best] < _UNTRAINED:
        return _at(rates[0] / 4, chosen.settings)
    place = rates.index(best)
    if best != rates[-1] and rates[place + 1] > 3 * best:
        return _at(best * 2, chosen.settings)
    if best in (rates[0], rates[-1]):
        return _at(best / 2 if best == rates[0] else best * 2, chosen.settings)
    neighbour = max(rates[place - 1], rates[place + 1], key=scores.__getitem__)
    return _at(math.sqrt(best * neighbour), chosen.settings)


def _best(tried: Sequence[_Tried]) -> _Tried:
    return max(tried, key=lambda one: one.score)


def _at(rate: float, settings: Settings) -> Settings:
    return settings | {_RATE: f"{rate:.3g}"}
