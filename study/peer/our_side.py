"""Our trainer, in a process of its own. It reads its job from standard input, and waits after each step."""

import importlib.metadata
import json
import sys
import time
from typing import Any
from unittest import mock

from benchmarks import turns
from ripo_jax import Trainer, config_files
from ripo_jax.core.episodes import Group
from ripo_jax.core.problem import Problem
from ripo_jax.objectives import divergences
from study.peer.reward import ends_in


def reward(response: str, problem: Problem) -> float:
    return ends_in(response, str(problem.answer))


def _step(groups: list[Group], metrics: dict[str, Any]) -> turns.Step:
    episodes = [episode for group in groups for episode in group.episodes]
    return {
        "prompt_ids": [group.prompt.tolist() for group in groups for _ in group.episodes],
        "completion_ids": [episode.tokens.tolist() for episode in episodes],
        "logp": [episode.logp.tolist() for episode in episodes],
        "rewards": [episode.reward for episode in episodes],
        "grad_norm": [update["grad_norm"] for update in metrics["updates"]],
        "clipped": [update["clipped_low"] + update["clipped_high"] for update in metrics["updates"]],
        "seconds_compiling": metrics["seconds_compiling"],
        "versions": {"jax": importlib.metadata.version("jax")},
    }


def main(job: dict[str, Any]) -> None:
    if not job.get("capped_kl", True):
        mock.patch.object(divergences, "capped_k3", divergences.k3).start()
    with Trainer(config_files.load("quickstart", job["settings"]), reward=reward) as trainer:
        _ = trainer.state  # loading the weights is no part of a step
        while True:
            start = time.perf_counter()
            groups = trainer.sample()
            metrics = trainer.update(groups)
            seconds = time.perf_counter() - start
            if trainer.steps_done in job["export_after"]:
                trainer.export(f"{job['exports']}/{trainer.steps_done}")
            turns.hand_over(job, _step(groups, metrics) | {"seconds": seconds})


if __name__ == "__main__":
    main(json.load(sys.stdin))
