"""Trains with a reward of your own. Run it as `python examples/own_reward.py [KEY=VALUE ...]`."""

import sys

import ripo_jax
from ripo_jax import config_files


def brief(response: str, problem: ripo_jax.Problem) -> float:
    """1 for the right number, less a hundredth for every character beside it."""
    words = response.replace(".", " ").split()
    is_right = words[-1:] == [problem.answer]
    beside = response.replace(str(problem.answer), "", 1)
    return is_right - len(beside) / 100


overrides = dict(word.split("=", 1) for word in sys.argv[1:])
config = config_files.load("quickstart", {"steps": 4, "eval.every": 0} | overrides)

with ripo_jax.Trainer(config, reward=brief) as trainer:
    for row in trainer.run():
        print(f"step {row['step']}: reward {row['reward']:.3f}, {row['length_mean']:.1f} tokens")
