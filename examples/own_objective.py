"""Trains with an objective of your own. Run it as `python examples/own_objective.py [KEY=VALUE ...]`.

`python -m study --objectives=examples/own_objective.py:leave_one_out` compares it with all the others.
"""

import sys
import time

import jax
import jax.numpy as jnp

import ripo_jax
from ripo_jax import config_files
from ripo_jax.objectives import Batch


def leave_one_out(logp: jax.Array, batch: Batch, cap: float = 2.0) -> tuple[jax.Array, dict[str, jax.Array]]:
    """REINFORCE against the mean reward of a group's other answers, with importance weights of at most `cap`."""
    others = jnp.maximum(batch.present.sum(1, keepdims=True) - 1, 1)
    advantages = batch.rewards - (batch.rewards.sum(1, keepdims=True) - batch.rewards) / others  # [Q, G]
    ratio = jax.lax.stop_gradient(jnp.exp(logp - batch.old_logp))  # [Q, G, T]
    tokens = jnp.maximum(batch.mask.sum(), 1)
    loss = -jnp.sum(jnp.minimum(ratio, cap) * advantages[..., None] * logp) / tokens  # logp is 0 where masked
    return loss, {"capped": jnp.sum(ratio > cap) / tokens}


# The trainer loads this file again, so the training must stay under this line.
if __name__ == "__main__":
    settings = {"objective.name": f"{__file__}:leave_one_out", "objective.cap": 1.5, "steps": 4, "eval.every": 0}
    config = config_files.load("quickstart", settings | dict(word.split("=", 1) for word in sys.argv[1:]))
    for row in ripo_jax.train(config, time.strftime("runs/own_objective-%m%d-%H%M%S")):
        print(f"step {row['step']}: reward {row['reward']:.3f}, {row['capped']:.1%} of the tokens capped")
