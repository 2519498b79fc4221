"""Chooses and scores groups in a loop of your own. Run it as `python examples/own_loop.py [KEY=VALUE ...]`."""

import sys

import ripo_jax
from ripo_jax import config_files

overrides = dict(word.split("=", 1) for word in sys.argv[1:])
config = config_files.load("quickstart", {"steps": 4, "eval.every": 0} | overrides)


def with_length_penalty(group: ripo_jax.Group) -> ripo_jax.Group:
    return group.rescored(episode.reward - 0.01 * episode.length for episode in group.episodes)


with ripo_jax.Trainer(config) as trainer:
    for _ in range(config.steps):
        # A group whose rewards are all equal teaches nothing, so draw twice as many and keep those that differ most.
        drawn = trainer.sample() + trainer.sample()
        drawn.sort(key=lambda group: group.rewards.std(), reverse=True)
        kept = drawn[: config.rollout.prompts]  # always as many, since a new number of groups compiles anew

        metrics = trainer.update([with_length_penalty(group) for group in kept])
        print(f"step {metrics['step']}: kept {len(kept)} of {len(drawn)} groups, loss {metrics['loss']:.3f}")
