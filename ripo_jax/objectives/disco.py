"""DisCO (arXiv 2505.12366): raise the scores of right answers over those of wrong ones, under a KL constraint."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ripo_jax.errors import UserError
from ripo_jax.fields import NonNegative, Positive
from ripo_jax.objectives import advantages, divergences
from ripo_jax.objectives.averages import mean
from ripo_jax.objectives.base import Batch, Metrics, Objective

_DEFAULT_TAU = {"log_likelihood": 10.0, "ratio": 1.0}


@dataclasses.dataclass(frozen=True)
class Disco(Objective):
    """With a score s for each answer, and D an estimate of KL(old ‖ current) over every token of the mini-batch:

    J_q = mean over positives of s − τ·log(mean over negatives of exp(s/τ)), or 0 if group q lacks either kind
    L = −mean over groups of J_q + (β/2)·[D − δ]₊²

    `tau=None` is DisCO-b, the limit τ → ∞, where the second term is the negatives' mean score. β is the released
    code's; the paper writes β·[D − δ]₊². That code takes the hinge per micro-batch, and reports a surrogate value.
    """

    score: Literal["log_likelihood", "ratio"] = "log_likelihood"
    tau: Positive | Literal["default"] | None = "default"  # 10 for the log-likelihood, 1 for the ratio
    kl: Literal["k1", "k3"] = "k1"
    delta: NonNegative = 1e-4
    beta: NonNegative = 1000.0
    threshold: float | None = None  # rewards above it are positive; two-valued rewards need none

    def group(self, logp: jax.Array, group: Batch, threshold: jax.Array | float) -> jax.Array:
        """J_q, for one group."""
        per_token = logp if self.score == "log_likelihood" else divergences.ratio(logp, group.old_logp)
        scores = mean(per_token, group.mask, axis=-1)
        positive = group.present & (group.rewards > threshold)
        negative = group.present & ~positive
        tau = _DEFAULT_TAU[self.score] if self.tau == "default" else self.tau
        against = mean(scores, negative) if tau is None else _soft_maximum(scores, negative, tau)
        return jnp.where(positive.any() & negative.any(), mean(scores, positive) - against, 0)

    def loss(self, logp: jax.Array, batch: Batch) -> tuple[jax.Array, Metrics]:
        threshold, defined = self._threshold(batch)
        ranking = mean(jax.vmap(self.group, (0, 0, None))(logp, batch, threshold), batch.present.any(-1))
        x = logp - batch.old_logp
        divergence = mean(-x if self.kl == "k1" else divergences.k3(x), batch.mask)
        excess = jax.nn.relu(divergence - self.delta)
        loss = (-ranking + self.beta / 2 * excess**2) * jnp.where(defined, 1, jnp.nan)
        return loss, {"ranking": ranking, "constraint_kl": divergence, "hinge_active": (excess > 0).astype(x.dtype)}

    def check_rewards(self, rewards: ArrayLike) -> None:
        if self.threshold is None and len(values := np.unique(rewards)) > 2:
            raise UserError(
                f"DisCO splits answers into right and wrong, but these rewards take {len(values)} values from "
                f"{values[0]:g} to {values[-1]:g}. Set objective.threshold: rewards above it count as right."
            )

    def _threshold(self, batch: Batch) -> tuple[jax.Array | float, jax.Array | bool]:
        """The threshold, and whether it is defined. Under `jit` nothing can be raised, so there the loss is NaN."""
        if self.threshold is not None:
            return self.threshold, True
        lowest, highest = advantages.extremes(batch.rewards, batch.present)
        if not isinstance(lowest, jax.core.Tracer):
            self.check_rewards(batch.rewards[batch.present])
        return lowest, ~(batch.present & (lowest < batch.rewards) & (batch.rewards < highest)).any()


def _soft_maximum(x: jax.Array, where: jax.Array, tau: float) -> jax.Array:
    """τ·log(mean(exp(x/τ))) over the chosen entries, written so that it loses no precision at a large τ."""
    top = jax.lax.stop_gradient(jnp.where(where, x, x.min()).max())
    return top + tau * jnp.log1p(mean(jnp.expm1(jnp.where(where, x - top, 0) / tau), where))
