"""Means over live entries. A mean of nothing is 0."""

from typing import Literal

import jax
import jax.numpy as jnp

Aggregation = Literal["token_mean", "seq_mean"]


def mean(x: jax.Array, where: jax.Array, axis: int | None = None) -> jax.Array:
    return jnp.where(where, x, 0).sum(axis) / jnp.maximum(where.sum(axis), 1)


def share(condition: jax.Array, where: jax.Array) -> jax.Array:
    return mean(condition.astype(jnp.float32), where)


def aggregate(z: jax.Array, mask: jax.Array, how: Aggregation) -> jax.Array:
    """One number from per-token z [Q, G, T]: every token weighs the same, or every answer does."""
    if how == "token_mean":
        return mean(z, mask)
    return mean(mean(z, mask, axis=-1), mask.any(-1))
