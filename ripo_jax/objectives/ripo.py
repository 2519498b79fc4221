"""RIPO (arXiv 2607.10169): the clipped surrogate, with bounds that widen as a token gets rarer.

For a token that was sampled with probability p, in an answer with reward R:

    A = (R − μ)/σ, with μ and σ those of the group's rewards
    r = exp(logp − old_logp)
    ε = sqrt(δ/p)
    L = −token_mean(min(r·A, clip(r, 1 − ε, 1 + ε)·A))

So every token may move the same distance, p·(r − 1)² = δ, where PPO's constant ε lets a rare one hardly move.

The defaults are the released code's, which adds a floor and a ceiling to the bounds, and a dual clip. The paper takes
the token mean within each group, and that code within each micro-batch; here it is over the mini-batch. The paper's
equation as printed is `make("ripo", floor=None, ceiling=None, dual_clip=None, micro_groups=1)`.
"""

import dataclasses

import jax
import jax.numpy as jnp

from ripo_jax.core.fields import AboveOne, Positive, Share
from ripo_jax.objectives.advantages import GroupStd
from ripo_jax.objectives.aggregations import TokenMean
from ripo_jax.objectives.bounds import Bounds, Interval
from ripo_jax.objectives.clipped import Clipped
from ripo_jax.objectives.ratios import TokenRatio


@dataclasses.dataclass(frozen=True)
class RipoBounds(Bounds):
    """The bounds 1 − sqrt(δ/p) and 1 + sqrt(δ/p), with a δ for each side."""

    delta_low: Positive = 0.05
    delta_high: Positive = 0.05
    floor: Share | None = 0.5
    ceiling: AboveOne | None = 10.0

    def __call__(self, old_logp: jax.Array) -> Interval:
        one_over_sqrt_p = jnp.exp(-old_logp / 2)  # p itself could underflow to 0
        low = 1 - self.delta_low**0.5 * one_over_sqrt_p
        high = 1 + self.delta_high**0.5 * one_over_sqrt_p
        return jnp.clip(low, min=self.floor), jnp.clip(high, max=self.ceiling)


RIPO = Clipped(  # −min(r·A, clip(r, low, high)·A)
    advantage=GroupStd(),  # A = (R − μ)/σ
    ratio=TokenRatio(),  # r = exp(logp − old_logp)
    bounds=RipoBounds(),  # low, high = 1 ∓ sqrt(δ/p)
    dual_clip=3.0,  # where A < 0, r counts as at most 3
    aggregation=TokenMean(),  # every token weighs the same
)
