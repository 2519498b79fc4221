"""Trains with an objective of your own. Run it as `python examples/own_objective.py [KEY=VALUE ...]`.

`python -m study --objectives=examples/own_objective.py:leave_one_out` compares it with all the others.
"""

import functools
import sys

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


if __name__ == "__main__":  # the study loads this file for the function alone
    overrides = dict(word.split("=", 1) for word in sys.argv[1:])
    config = config_files.load("quickstart", {"steps": 4, "eval.every": 0} | overrides)

    with ripo_jax.Trainer(config, objective=functools.partial(leave_one_out, cap=1.5)) as trainer:
        for row in trainer.run():
            print(f"step {row['step']}: reward {row['reward']:.3f}, {row['capped']:.1%} of the tokens capped")
