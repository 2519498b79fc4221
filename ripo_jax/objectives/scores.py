"""The scores by which DisCO ranks answers."""

import abc
import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp

from ripo_jax.core.fields import NonNegative
from ripo_jax.objectives import divergences
from ripo_jax.objectives.averages import mean
from ripo_jax.objectives.batch import Batch


class Score(abc.ABC):
    """A rule that gives each answer of one group a number, [G], from its log-probabilities, [G, T]."""

    default_tau: ClassVar[float]

    @abc.abstractmethod
    def __call__(self, logp: jax.Array, group: Batch, positive: jax.Array) -> jax.Array: ...


@dataclasses.dataclass(frozen=True)
class LogLikelihoodScore(Score):
    """The mean of an answer's log-probabilities."""

    default_tau = 10.0

    def __call__(self, logp: jax.Array, group: Batch, positive: jax.Array) -> jax.Array:
        return mean(logp, group.mask, axis=-1)


@dataclasses.dataclass(frozen=True)
class RatioScore(Score):
    """The mean of an answer's token ratios."""

    default_tau = 1.0

    def __call__(self, logp: jax.Array, group: Batch, positive: jax.Array) -> jax.Array:
        return mean(divergences.ratio(logp, group.old_logp), group.mask, axis=-1)


@dataclasses.dataclass(frozen=True)
class ClippedRatioScore(Score):
    """The mean of an answer's token ratios, held below 1 + eps_high if it is positive, else above 1 − eps_low."""

    default_tau = 1.0

    eps_low: NonNegative = 0.2
    eps_high: NonNegative = 0.2

    def __call__(self, logp: jax.Array, group: Batch, positive: jax.Array) -> jax.Array:
        ratio = divergences.ratio(logp, group.old_logp)
        clipped = jnp.select(self.cuts(ratio, positive), [1 - self.eps_low, 1 + self.eps_high], ratio)
        return mean(clipped, group.mask, axis=-1)

    def cuts(self, ratio: jax.Array, positive: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The tokens held at the lower bound, and those held at the upper one."""
        low = ~positive[..., None] & (ratio < 1 - self.eps_low)
        high = positive[..., None] & (ratio > 1 + self.eps_high)
        return low, high
