"""Advantages within one group. Rewards and `present` are [G]."""

import jax
import jax.numpy as jnp

from ripo_jax.objectives.averages import mean


def extremes(rewards: jax.Array, present: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.where(present, rewards, jnp.inf).min(), jnp.where(present, rewards, -jnp.inf).max()


def is_mixed(rewards: jax.Array, present: jax.Array) -> jax.Array:
    lowest, highest = extremes(rewards, present)
    return lowest < highest


def group_centred(rewards: jax.Array, present: jax.Array) -> jax.Array:
    """R − μ. Equal rewards give exactly 0, though their mean may round to something else."""
    return jnp.where(present & is_mixed(rewards, present), rewards - mean(rewards, present), 0)


def group_std(rewards: jax.Array, present: jax.Array, eps: float = 1e-6) -> jax.Array:
    """(R − μ)/(σ + eps), where σ has ddof = 1."""
    centred = group_centred(rewards, present)
    return centred / (jnp.sqrt(jnp.sum(centred**2) / jnp.maximum(present.sum() - 1, 1)) + eps)
