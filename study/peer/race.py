"""Each trainer samples for itself. They take turns step by step, so that a slow spell of the machine meets both."""

import contextlib
import statistics
import tempfile
from collections.abc import Container, Iterator, Sequence
from pathlib import Path

import ripo_jax
from benchmarks import machine, processes
from benchmarks.turns import Step
from ripo_jax import config_files
from study.peer import trainers
from study.peer.same_tokens import CASES
from study.results import Result

SEEDS = range(3)
EVALUATED = (2, 4, 8, 12)  # the last is the quickstart's own
EVALUATED_IN_CONTROL = (2, 4, 8)
_CASE = CASES["GRPO"]


def missing(known: Container[str]) -> Iterator[tuple[str, Result]]:
    """Runs the seeds whose names are not known."""
    for seed in SEEDS:
        if (name := f"seed {seed}") not in known:
            yield name, _run(seed)


def missing_controls(known: Container[str]) -> Iterator[tuple[str, Result]]:
    """The same for TRL alone, with whole groups in each update as ours has. It is not timed."""
    for seed in SEEDS:
        if (name := f"seed {seed}, whole groups") not in known:
            yield name, _control(seed)


def _control(seed: int) -> Result:
    settings = {**_CASE.ours, "seed": seed}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        steps = trainers.trl(settings, _CASE.trl, folder, EVALUATED_IN_CONTROL, whole_groups=True)
        with contextlib.closing(steps):
            rewards = [statistics.fmean(next(steps)["rewards"]) for _ in range(EVALUATED_IN_CONTROL[-1])]
        return {"seed": seed, "reward": rewards, "scores": _scores_by_step(seed, folder, EVALUATED_IN_CONTROL)}


def _run(seed: int) -> Result:
    settings = {**_CASE.ours, "seed": seed}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sides = {
            "ours": trainers.ours(settings, folder / "ours", EVALUATED),
            "trl": trainers.trl(settings, _CASE.trl, folder / "trl", EVALUATED),
        }
        with contextlib.closing(sides["ours"]), contextlib.closing(sides["trl"]):
            rounds = [{side: next(steps) for side, steps in sides.items()} for _ in range(EVALUATED[-1])]

        before = _scores({"seed": seed}, folder / "before")
        found: Result = {"seed": seed, "cpu": machine.cpu(), "cores": processes.cores(), "versions": {}}
        for side in sides:
            scores = {"0": before} | _scores_by_step(seed, folder / side, EVALUATED)
            found[side] = _course([steps[side] for steps in rounds]) | {"scores": scores}
            found["versions"] |= rounds[0][side]["versions"]
    return found


def _course(steps: list[Step]) -> Result:
    return {
        "seconds": [step["seconds"] for step in steps],
        "seconds_compiling": [step.get("seconds_compiling", 0.0) for step in steps],
        "reward": [statistics.fmean(step["rewards"]) for step in steps],
        "length": [statistics.fmean(map(len, step["logp"])) for step in steps],
    }


def _scores_by_step(seed: int, exports: Path, steps: Sequence[int]) -> dict[str, list[float]]:
    return {
        step: _scores({"seed": seed, "model.path": str(exports / step)}, exports / f"evaluation-{step}")
        for step in map(str, steps)
    }


def _scores(settings: trainers.Settings, workdir: Path) -> list[float]:
    """Of each held-out sum. One evaluator measures both trainers' models, so it cannot cause a difference."""
    (line,) = ripo_jax.evaluate(config_files.load("quickstart", settings), workdir)
    return line["scores"]
