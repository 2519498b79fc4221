"""The clipped surrogate, which RIPO, GRPO and their kin share. They differ in the parts that they give it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ripo_jax.core.errors import UserError
from ripo_jax.core.fields import AboveOne, NonNegative, Positive
from ripo_jax.objectives import divergences
from ripo_jax.objectives.advantages import Advantage, Balanced, GroupStd
from ripo_jax.objectives.aggregations import Aggregation, SequenceMean
from ripo_jax.objectives.averages import mean, share
from ripo_jax.objectives.base import Cuts, Metrics, Objective
from ripo_jax.objectives.batch import Batch
from ripo_jax.objectives.bounds import Bounds, FixedBounds
from ripo_jax.objectives.clip_cov import ClipCov
from ripo_jax.objectives.critic import Gae
from ripo_jax.objectives.overlong import Overlong
from ripo_jax.objectives.ratios import Ratio, TokenRatio


@dataclasses.dataclass(frozen=True)
class Clipped(Objective):
    """A clipped objective, by default GRPO. With advantage A, ratio r and bounds (low, high):

    z = −min(r·A, clip(r, low, high)·A), and at most −dual_clip·A where A < 0
    L = aggregation(z) + kl_coef·token_mean(k3(ref − logp)) − entropy_coef·token_mean(H)
    """

    advantage: Advantage = GroupStd()
    overlong: Overlong | None = None
    ratio: Ratio = TokenRatio()
    bounds: Bounds = FixedBounds()
    dual_clip: AboveOne | None = None
    beta_low: Positive | None = None  # GPPO: a token held at a bound keeps β times the gradient that it had there
    beta_high: Positive | None = None
    clip_cov: ClipCov | None = None
    aggregation: Aggregation = SequenceMean()
    kl_coef: NonNegative = 0.0
    entropy_coef: float = 0.0

    def group(self, logp: jax.Array, group: Batch) -> tuple[jax.Array, Cuts]:
        """z for one group, [G, T], and the tokens that each bound holds."""
        advantage = group.required("advantages").reshape(len(logp), -1)
        ratio, old_logp = self.ratio.before_clipping(logp, group)
        low, high = self.bounds(old_logp)
        dual = self.dual_clip or jnp.inf

        # The minimum in z takes a bound only where the ratio has passed it in the direction that A favours.
        cuts = Cuts(
            low=(advantage < 0) & (ratio < low),
            high=(advantage > 0) & (ratio > high),
            dual=(advantage < 0) & (ratio > dual),
        )
        clipped = jnp.select(cuts, [low, high, dual], ratio)
        if self.beta_low:
            clipped *= _kept_gradient(logp, cuts.low, self.beta_low)
        if self.beta_high:
            clipped *= _kept_gradient(logp, cuts.high, self.beta_high)
        return -advantage * self.ratio.after_clipping(clipped, group), cuts

    def loss(self, logp: jax.Array, batch: Batch) -> tuple[jax.Array, Metrics]:
        z, cuts = jax.vmap(self.group)(logp, batch.groups())
        metrics = {f"clipped_{name}": share(cut, batch.mask) for name, cut in cuts._asdict().items()}
        if self.clip_cov:
            dropped = self.clip_cov.dropped(logp, batch, cuts)
            z = jnp.where(dropped, 0, z)
            metrics["dropped_share"] = share(dropped, batch.mask)
        loss = self.aggregation(z, batch)
        if self.kl_coef:
            metrics["kl_ref"] = mean(divergences.capped_k3(batch.required("ref_logp") - logp), batch.mask)
            loss += self.kl_coef * metrics["kl_ref"]
        if self.entropy_coef:
            loss -= self.entropy_coef * mean(batch.required("entropy"), batch.mask)
        return loss, metrics

    def prepare(self, batch: Batch) -> Batch:
        if batch.advantages is not None:
            return batch
        batch = batch.cleaned(jnp.result_type(batch.old_logp, jnp.float32))
        rewards = self.overlong.rewards(batch) if self.overlong else batch.rewards
        return self.advantage(rewards, batch)

    def initial_state(self, problems: int) -> Any:
        return self.advantage.initial_state(problems)

    @property
    def separable(self) -> bool:
        return self.clip_cov is None

    @property
    def needs_reference(self) -> bool:
        return self.kl_coef > 0

    @property
    def needs_critic(self) -> bool:
        return isinstance(self.advantage, Gae)

    def idle(self, batch: Batch) -> jax.Array:
        if self.kl_coef or self.entropy_coef or self.clip_cov:
            return ~batch.present
        return (batch.required("advantages").reshape(*batch.rewards.shape, -1) == 0).all(-1)

    def cuts(self, logp: jax.Array, batch: Batch) -> Cuts:
        _, cuts = jax.vmap(self.group)(logp, batch.groups())
        return cuts

    def check_rewards(self, rewards: ArrayLike) -> None:
        self.advantage.check_rewards(rewards)
        if self.overlong:
            self.overlong.check_rewards(rewards)

    def __post_init__(self) -> None:
        if isinstance(self.advantage, Gae) and not isinstance(self.ratio, TokenRatio):
            raise UserError("objective.advantage=gae credits single tokens, so objective.ratio must be token.")
        if isinstance(self.advantage, Balanced) and self.overlong:
            raise UserError("objective.advantage=balanced needs two-valued rewards, so overlong_factor must be 0.")


def _kept_gradient(logp: jax.Array, cut: jax.Array, beta: float) -> jax.Array:
    """GPPO's factor. On the cut tokens its value is β, and so is its derivative in logp. Elsewhere it is 1."""
    return jnp.where(cut, beta * jnp.exp(logp - jax.lax.stop_gradient(logp)), 1)
