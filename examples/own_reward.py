"""Trains with a reward of your own. Run it as `python examples/own_reward.py [KEY=VALUE ...]`."""

import sys
import time

import ripo_jax
from ripo_jax import config_files


def brief(response: str, problem: ripo_jax.Problem) -> float:
    """1 for the right number, less a hundredth for every character beside it."""
    words = response.replace(".", " ").split()
    return (words[-1:] == [problem.answer]) - len(response.replace(str(problem.answer), "", 1)) / 100


# The graders load this file in processes of their own, so the training must stay under this line.
if __name__ == "__main__":
    settings = {"task.reward": f"{__file__}:brief", "steps": 4, "eval.every": 0}
    config = config_files.load("quickstart", settings | dict(word.split("=", 1) for word in sys.argv[1:]))
    for row in ripo_jax.train(config, time.strftime("runs/own_reward-%m%d-%H%M%S")):
        print(f"step {row['step']}: reward {row['reward']:.3f}, {row['length_mean']:.1f} tokens")
