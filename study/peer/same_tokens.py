"""Both trainers learn from the same tokens and rewards. Ours samples them, and TRL replays them."""

import contextlib
import itertools
import math
import tempfile
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from benchmarks.processes import Steps
from benchmarks.turns import Step
from ripo_jax import Trainer, config_files
from study.peer import trainers
from study.peer.trainers import Settings
from study.results import Result

STEPS = 3
# On a result's gaps. They were fixed before the first run.
TOLERANCES = {"logp": 1e-3, "grad_norm": 1e-3, "weights": 1e-2}


class Case(NamedTuple):
    """An objective in our keys, and in TRL's."""

    ours: Settings
    trl: Settings
    trains_pad: bool = True  # whether TRL's model is made to train the pad token's embedding, as ours does
    capped_kl: bool = True  # whether ours keeps its cap on a token's KL term, which TRL lacks
    is_same: bool = True  # false for a control, in which the two are known to differ


class _Run(NamedTuple):
    steps: list[Step]
    model: Path  # after them


_TRL_EPS = {"objective.std_eps": 1e-4}  # which TRL adds to a group's deviation
_GRPO = {"objective.name": "grpo", **_TRL_EPS}
_DAPO = {**_GRPO, "objective.agg": "token_mean", "objective.eps_high": 0.28, "objective.kl_coef": 0.04}
_TRL_DAPO = {"loss_type": "dapo", "epsilon_high": 0.28, "beta": 0.04}
_TRL_PLAIN_DAPO = {**_TRL_DAPO, "loss_type": "bnpo", "use_bias_correction_kl": False}
CASES = {
    "GRPO": Case(_GRPO, {"loss_type": "grpo"}),
    "DAPO's loss, with a KL term": Case(_DAPO, _TRL_PLAIN_DAPO, capped_kl=False),
    "Dr. GRPO, at temperature 0.7": Case(
        {"objective.name": "dr_grpo", "rollout.temperature": 0.7}, {"loss_type": "dr_grpo", "scale_rewards": "none"}
    ),
    "Control: GRPO, with transformers' pad token": Case(_GRPO, {"loss_type": "grpo"}, trains_pad=False, is_same=False),
    "Control: DAPO's loss, with our cap on the KL term": Case(_DAPO, _TRL_PLAIN_DAPO, is_same=False),
    "Control: DAPO's loss, with our cap and TRL's own divisor and KL": Case(_DAPO, _TRL_DAPO, is_same=False),
    "Control: DAPO's loss, with an upper bound of 0.2 in TRL": Case(
        _DAPO, {**_TRL_PLAIN_DAPO, "epsilon_high": 0.2}, capped_kl=False, is_same=False
    ),
}


def missing(known: Container[str]) -> Iterator[tuple[str, Result]]:
    """Runs the cases whose names are not known. Those that differ only on TRL's side share our run."""
    todo = {name: case for name, case in CASES.items() if name not in known}
    if not todo:
        return
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        with Trainer(config_files.load("quickstart")) as untrained:
            untrained.export(folder / "start")
        runs: dict[str, _Run] = {}
        for number, (name, case) in enumerate(todo.items()):
            settings = {**case.ours, "train.weight_decay": 0}  # TRL spares the norms, and we do not
            if (key := repr((settings, case.capped_kl))) not in runs:
                exports = folder / f"ours-{number}"
                runs[key] = _taken(trainers.ours(settings, exports, [STEPS], capped_kl=case.capped_kl), exports)
            exports = folder / f"trl-{number}"
            replay = {"replay": runs[key].steps, "trains_pad": case.trains_pad}
            theirs = _taken(trainers.trl(settings, case.trl, exports, [STEPS], **replay), exports)
            yield name, _compared(folder / "start", runs[key], theirs)


def _taken(steps: Steps, exports: Path) -> _Run:
    with contextlib.closing(steps):
        return _Run(list(itertools.islice(steps, STEPS)), exports / str(STEPS))


def _compared(start: Path, ours: _Run, theirs: _Run) -> Result:
    weights = gap_in_change(*map(_weights, (start, ours.model, theirs.model)))
    found = {
        "gaps": gaps_in_steps(ours.steps, theirs.steps) | {"weights": weights},
        "tokens": sum(len(answer) for step in ours.steps for answer in step["logp"]),
        "versions": ours.steps[0]["versions"] | theirs.steps[0]["versions"],
    }
    for key in ("grad_norm", "clipped"):
        found[key] = {"ours": _by_update(ours.steps, key), "trl": _by_update(theirs.steps, key)}
    return found


def gaps_in_steps(ours: Sequence[Step], theirs: Sequence[Step]) -> dict[str, float]:
    """The largest difference in a token's log-prob, and the largest relative one in an update's gradient norm."""
    logp = [np.concatenate([answer for step in side for answer in step["logp"]]) for side in (ours, theirs)]
    norms = zip(_by_update(ours, "grad_norm"), _by_update(theirs, "grad_norm"), strict=True)
    return {
        "logp": float(np.abs(logp[0] - logp[1]).max()),
        "grad_norm": max(abs(a - b) / max(a, b) if a != b else 0.0 for a, b in norms),
    }


def gap_in_change(start: dict[str, np.ndarray], ours: dict[str, np.ndarray], theirs: dict[str, np.ndarray]) -> float:
    """The distance between the two trained models, over the distance that TRL's has moved."""

    def distance(a: dict[str, np.ndarray], b: dict[str, np.ndarray]) -> float:
        return math.sqrt(sum(np.square(a[name] - b[name], dtype=np.float64).sum() for name in start))

    return distance(ours, theirs) / distance(theirs, start)


def agrees(result: Result) -> bool:
    return all(result["gaps"][key] <= tolerance for key, tolerance in TOLERANCES.items())


def _by_update(steps: Sequence[Step], key: str) -> list[float]:
    return [value for step in steps for value in step[key]]


def _weights(folder: Path) -> dict[str, np.ndarray]:
    files = folder.glob("*.safetensors")
    return {name: array for file in files for name, array in safetensors.numpy.load_file(file).items()}
