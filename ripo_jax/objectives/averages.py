"""Means over live entries. A mean of nothing is 0."""

import jax
import jax.numpy as jnp


def mean(x: jax.Array, where: jax.Array, axis: int | None = None) -> jax.Array:
    return jnp.where(where, x, 0).sum(axis) / jnp.maximum(where.sum(axis), 1)


def answer_mean(x: jax.Array, mask: jax.Array) -> jax.Array:
    """Each answer's mean over its tokens, in the place of every one of them."""
    return jnp.broadcast_to(mean(x, mask, axis=-1)[..., None], mask.shape)


def share(condition: jax.Array, where: jax.Array) -> jax.Array:
    return mean(condition.astype(jnp.float32), where)
