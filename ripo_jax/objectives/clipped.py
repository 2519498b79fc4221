"""The clipped surrogate: RIPO (arXiv 2607.10169) and GRPO."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp

from ripo_jax.fields import AboveOne, NonNegative, Positive, Share
from ripo_jax.objectives import advantages, divergences
from ripo_jax.objectives.averages import Aggregation, aggregate, mean, share
from ripo_jax.objectives.base import Batch, Metrics, Objective

Bounds = tuple[jax.Array | float, jax.Array | float]

_CLIP_PARAMETERS = {"fixed": {"eps_low", "eps_high"}, "ripo": {"delta_low", "delta_high", "floor", "ceiling"}}


def ripo_bounds(
    old_logp: jax.Array, delta_low: float, delta_high: float, floor: float | None, ceiling: float | None
) -> Bounds:
    """1 ∓ sqrt(δ/p): the ratios r at which p·(r − 1)² = δ, for a token of old probability p.

    The floor and ceiling are the released code's; the paper's equation has neither.
    """
    scale = jnp.exp(-old_logp / 2)  # 1/sqrt(p), which stays right where p itself would underflow
    return jnp.clip(1 - delta_low**0.5 * scale, min=floor), jnp.clip(1 + delta_high**0.5 * scale, max=ceiling)


@dataclasses.dataclass(frozen=True)
class Clipped(Objective):
    """With r = exp(logp − old), advantage A and ratio bounds (lo, hi):

    z = −min(r·A, clip(r, lo, hi)·A), and at most −dual_clip·A where A < 0
    L = aggregate(z) + kl_coef·token_mean(k3(ref − logp)) − entropy_coef·token_mean(H)
    """

    clip: Literal["fixed", "ripo"] = "fixed"
    eps_low: NonNegative = 0.2
    eps_high: NonNegative = 0.2
    delta_low: Positive = 0.05
    delta_high: Positive = 0.05
    floor: Share | None = 0.5
    ceiling: AboveOne | None = 10.0
    dual_clip: AboveOne | None = None
    agg: Aggregation = "seq_mean"
    kl_coef: NonNegative = 0.0
    entropy_coef: float = 0.0

    def bounds(self, old_logp: jax.Array) -> Bounds:
        if self.clip == "ripo":
            return ripo_bounds(old_logp, self.delta_low, self.delta_high, self.floor, self.ceiling)
        return 1 - self.eps_low, 1 + self.eps_high

    def group(self, logp: jax.Array, group: Batch) -> tuple[jax.Array, Metrics]:
        """z for one group, [G, T], and where each bound cuts off the gradient."""
        advantage = advantages.group_std(group.rewards, group.present)[:, None]
        ratio = divergences.ratio(logp, group.old_logp)
        low, high = self.bounds(group.old_logp)
        limit = self.dual_clip or jnp.inf
        cut = {
            "clipped_high": (advantage > 0) & (ratio > high),
            "clipped_low": (advantage < 0) & (ratio < low),
            "clipped_dual": (advantage < 0) & (ratio > limit),
        }
        return -advantage * jnp.select(list(cut.values()), [high, low, limit], ratio), cut

    def loss(self, logp: jax.Array, batch: Batch) -> tuple[jax.Array, Metrics]:
        z, cut = jax.vmap(self.group)(logp, batch)
        loss = aggregate(z, batch.mask, self.agg)
        metrics = {name: share(where, batch.mask) for name, where in cut.items()}
        if self.kl_coef:
            metrics["kl_ref"] = mean(divergences.capped_k3(batch.required("ref_logp") - logp), batch.mask)
            loss += self.kl_coef * metrics["kl_ref"]
        if self.entropy_coef:
            loss -= self.entropy_coef * mean(batch.required("entropy"), batch.mask)
        return loss, metrics

    @property
    def separable(self) -> bool:
        return True

    @property
    def needs_reference(self) -> bool:
        return self.kl_coef > 0

    def idle(self, batch: Batch) -> jax.Array:
        if self.kl_coef or self.entropy_coef:
            return ~batch.present
        return jax.vmap(advantages.group_std)(batch.rewards, batch.present) == 0

    def unused(self) -> set[str]:
        return set().union(*_CLIP_PARAMETERS.values()) - _CLIP_PARAMETERS[self.clip]
