"""Advantages within one group. Rewards and `present` are [G]."""

from typing import NamedTuple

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
    """(R − μ)/(σ + eps)."""
    return _quotient(group_centred(rewards, present), _std(rewards, present) + eps)


def balanced(rewards: jax.Array, present: jax.Array) -> jax.Array:
    """1/(2p) for a right answer and −1/(2(1 − p)) for a wrong one, at success rate p: no question weighs more."""
    right = rewards > extremes(rewards, present)[0]
    p = mean(right.astype(rewards.dtype), present)
    return jnp.where(present & is_mixed(rewards, present), jnp.where(right, 1 / (2 * p), -1 / (2 * (1 - p))), 0)


class History(NamedTuple):
    """The rewards that a prompt has earned so far."""

    visits: jax.Array
    mean: jax.Array
    std: jax.Array


def smoothed(history: History, rewards: jax.Array, present: jax.Array) -> tuple[jax.Array, History]:
    """DCPO's advantage, and the history with this visit in it.

    `now` standardises by this group and `ever` by all of the prompt's visits. Of two blends, the smaller is taken.
    """
    k = history.visits + 1
    mu = jnp.where(is_mixed(rewards, present), mean(rewards, present), extremes(rewards, present)[0])
    sigma, shift = _std(rewards, present), mu - history.mean
    variance = ((k - 1) * history.std**2 + sigma**2 + (k - 1) / k * shift**2) / k
    new = History(k, history.mean + shift / k, jnp.sqrt(variance))
    now, ever = _quotient(rewards - mu, sigma), _quotient(rewards - new.mean, new.std)
    u, v = ((k - 1) * now + ever) / k, (now + (k - 1) * ever) / k
    kept = jax.tree.map(lambda new, old: jnp.where(present.any(), new, old).astype(old.dtype), new, history)
    return jnp.where(present, jnp.where(jnp.abs(u) < jnp.abs(v), u, v), 0), kept


def overlong_penalty(lengths: jax.Array, max_len: int, buffer: float, factor: float) -> jax.Array:
    """DAPO's: it falls from 0 to −factor over the last `buffer` tokens before the limit."""
    return -factor * jnp.maximum(lengths - (max_len - buffer), 0) / buffer


def _std(rewards: jax.Array, present: jax.Array) -> jax.Array:
    """With ddof = 1, and 0 for a group of one."""
    return jnp.sqrt(jnp.sum(group_centred(rewards, present) ** 2) / jnp.maximum(present.sum() - 1, 1))


def _quotient(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.where(b > 0, a / b, 0)
