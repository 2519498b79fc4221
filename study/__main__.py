"""Runs what the results file lacks, and then writes the page's tables and plots from that file."""

import argparse
import itertools
import sys
from collections.abc import Iterable
from pathlib import Path

from ripo_jax import cli, storage
from ripo_jax.cli import compilation_cache
from ripo_jax.cluster import allocator
from ripo_jax.core.errors import Stuck, UserError
from ripo_jax.training import sweep
from study import page, plan, results


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m study", description=__doc__)
    add = parser.add_argument
    add("--objectives", metavar="A,B", help="only these, with their ablations: names, file.py:function, or `real`")
    add("--results", type=Path, default=Path("study/results.jsonl"), help="by default %(default)s")
    add("--page", type=Path, default=Path("docs/study.md"), help="by default %(default)s")
    add("--workdir", default="runs/study", help="for the runs; by default %(default)s")
    add("--no-runs", action="store_true", help="only write the page")
    given = parser.parse_args(argv)
    names = [name.strip() for name in given.objectives.split(",")] if given.objectives else [*plan.METHODS, "real"]
    with cli.reporting():
        failures = 0 if given.no_runs else _run_all(names, given.results, given.workdir)
        page.write(plan.current(results.read(given.results)), given.page)
        print(f"Page: {given.page}")
        if failures:
            raise UserError(f"{failures} runs failed. The causes are above.")


def _run_all(names: list[str], file: Path, workdir: str) -> int:
    allocator.keep_freed_memory()
    compilation_cache.use()
    known = results.read(file)
    methods = [name for name in names if name != "real"]
    for trial in plan.trials(methods, known):  # a wrong name shows before the first run
        _ = trial.key
    file.parent.mkdir(parents=True, exist_ok=True)
    trials = itertools.chain(plan.trials(methods, known), plan.real_trials() if "real" in names else ())
    return _run(trials, known, file, workdir)


def _run(trials: Iterable[plan.Trial], known: dict[str, results.Result], file: Path, workdir: str) -> int:
    failures = 0
    for trial in trials:
        if (key := trial.key) in known:
            continue
        folder = storage.path(workdir) / trial.version
        head = {"key": key, **trial._asdict()}
        ((job, error),) = sweep.run([trial.job], folder)
        if error and not isinstance(error, Stuck):
            failures += 1
            continue
        known[key] = head | ({"failed": True} if error else results.summary(folder / job.name, trial.stage != "tuning"))
        results.append(file, known[key])
        if trial.stage == "real":  # 1.6 GB each
            storage.remove(folder / job.name / "checkpoints")
        score = "failed" if error else f"{results.accuracy(known[key]):.1%}"
        print(f"{trial.stage:8}  {score:>6}  {job.label}, seed {trial.seed}", flush=True)
    return failures


if __name__ == "__main__":
    main(sys.argv[1:])
