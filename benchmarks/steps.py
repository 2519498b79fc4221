"""Whole steps of the trainer, started by its command line and timed by its own metrics. It waits between them."""

import collections
import json
import resource
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import turns
from ripo_jax import cli
from ripo_jax.core.episodes import Group
from ripo_jax.sampler import sizes
from ripo_jax.training.trainer import Trainer


def _step(workdir: Path, metrics: dict[str, Any]) -> turns.Step:
    groups = collections.defaultdict(list)
    for answer in map(json.loads, (workdir / "rollouts" / f"{metrics['step']}.jsonl").read_bytes().splitlines()):
        groups[answer["group"]].append(answer)
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return {
        **{key: value for key, value in metrics.items() if key.startswith("seconds")},
        "prompts": [group[0]["answer"] for group in groups.values()],  # the benchmark puts each one's number there
        "lengths": [[answer["length"] for answer in group] for group in groups.values()],
        "mixed": [len({answer["reward"] for answer in group}) > 1 for group in groups.values()],
        "so_far": {"page_faults": usage.ru_minflt, "system_seconds": usage.ru_stime, "user_seconds": usage.ru_utime},
    }


def main(job: dict[str, Any]) -> None:
    if job.get("as_a_real_model"):  # a thin one would not take the same paths
        sizes._SMALL_MODEL = sizes._LONG_SEQUENCE = 0
    update = Trainer.update

    def update_and_wait(trainer: Trainer, groups: Iterable[Group]) -> dict[str, Any]:
        metrics = update(trainer, groups)
        turns.hand_over(job, _step(Path(job["workdir"]), metrics))  # the next step's clock starts only after this
        return metrics

    with mock.patch.object(Trainer, "update", update_and_wait):
        cli.main([*job["argv"], f"--workdir={job['workdir']}"])


if __name__ == "__main__":
    main(json.load(sys.stdin))
