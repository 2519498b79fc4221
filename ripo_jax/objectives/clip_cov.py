"""Clip-Cov, which slows the fall of entropy by leaving a few tokens out of the loss."""

import dataclasses

import jax
import jax.numpy as jnp

from ripo_jax.core.fields import PositiveShare
from ripo_jax.objectives.averages import mean
from ripo_jax.objectives.base import Cuts
from ripo_jax.objectives.batch import Batch


@dataclasses.dataclass(frozen=True)
class ClipCov:
    """A random choice of tokens to drop, among those whose advantage and log-probability vary together."""

    rate: PositiveShare = 2e-4  # the share of all tokens to drop
    cov_low: float = 1.0
    cov_high: float = 5.0

    def dropped(self, logp: jax.Array, batch: Batch, cuts: Cuts) -> jax.Array:
        """The tokens whose loss is set to 0, [Q, G, T]."""
        count = jnp.floor(self.rate * batch.mask.sum())
        return _draw(self.candidates(logp, batch, cuts), count, batch.key)

    def candidates(self, logp: jax.Array, batch: Batch, cuts: Cuts) -> jax.Array:
        """The tokens that may be dropped: unclipped ones, with a covariance between `cov_low` and `cov_high`."""
        advantage = batch.required("advantages").reshape(*logp.shape[:2], -1)
        covariance = (advantage - mean(advantage, batch.mask)) * (logp - mean(logp, batch.mask))
        unclipped = batch.mask & ~cuts.low & ~cuts.high
        return unclipped & (self.cov_low < covariance) & (covariance < self.cov_high)


def _draw(candidates: jax.Array, count: jax.Array, key: jax.Array | None) -> jax.Array:
    """`count` of the candidates, but at least one, uniformly and without replacement."""
    order = jax.random.permutation(jax.random.key(0) if key is None else key, candidates.size)
    shuffled = candidates.ravel()[order]
    chosen = shuffled & (jnp.cumsum(shuffled) <= jnp.maximum(count, 1))
    return jnp.zeros_like(chosen).at[order].set(chosen).reshape(candidates.shape)
