"""What carrying unfinished groups costs in learning: the tests' tiny model, with and without spare prompts.

The reward is 1 for an answer with an "a" among its first four characters. A run's last reward is the mean of its last
three steps, and each figure is a mean over the seeds.
"""

import argparse
import importlib
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax

import ripo_jax

_WORKLOAD = {
    "steps": 12,
    "rollout__prompts": 4,
    "rollout__group_size": 8,
    "rollout__max_new_tokens": 44,
    "rollout__slots": 56,
    "train__learning_rate": 1e-3,
}
_SPARE_PROMPTS = 3
_LAST_STEPS = 3


class Outcome(NamedTuple):
    """Of one run."""

    last_reward: float
    stale_share: float  # of the tokens that it trained on


def run(objective: str, spare_prompts: int, seed: int) -> Outcome:
    tiny = _tests_tiny_model()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        changes = _WORKLOAD | {"rollout__spare_prompts": spare_prompts, "seed": seed}
        config = tiny.run_config(tiny.write_model(folder / "model"), folder, objective, "has_a", **changes)
        rows = ripo_jax.train(config, folder / "run", devices=jax.devices()[:1])
    tokens = [row["response_tokens"] for row in rows]
    return Outcome(
        last_reward=statistics.fmean(row["reward"] for row in rows[-_LAST_STEPS:]),
        stale_share=statistics.fmean([row.get("carried_share", 0) for row in rows], weights=tokens),
    )


def _tests_tiny_model() -> Any:
    """The module `tests/tiny.py`, which is in no package."""
    if (tests := str(Path(__file__).parents[1] / "tests")) not in sys.path:
        sys.path.append(tests)
    return importlib.import_module("tiny")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--objectives", nargs="+", default=["disco", "ripo"])
    parser.add_argument("--seeds", type=int, default=4, help="how many, from 0")
    given = parser.parse_args()
    print("| Objective | Spare prompts | Last reward | By seed | Stale tokens |")
    for objective in given.objectives:
        for spare in (0, _SPARE_PROMPTS):
            rewards, shares = zip(*(run(objective, spare, seed) for seed in range(given.seeds)), strict=True)
            by_seed = ", ".join(f"{reward:.2f}" for reward in rewards)
            figures = f"{statistics.fmean(rewards):.2f} | {by_seed} | {statistics.fmean(shares):.0%}"
            print(f"| {objective} | {spare} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
