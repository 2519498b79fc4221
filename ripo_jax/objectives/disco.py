"""DisCO (arXiv 2505.12366): raise the scores of right answers over those of wrong ones, under a KL constraint."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ripo_jax.errors import UserError
from ripo_jax.fields import NonNegative, Positive
from ripo_jax.objectives import advantages, divergences, dro
from ripo_jax.objectives.averages import mean
from ripo_jax.objectives.base import Cuts, Fractions, Metrics, Objective, require_two_values
from ripo_jax.objectives.batch import Batch

Tau = jax.Array | float | None


def ranking(scores: jax.Array, positive: jax.Array, negative: jax.Array, tau: Tau) -> jax.Array:
    """J_q for one group, from [G] arrays. It is 0 if the group lacks either kind of answer."""
    return jnp.where(_has_both(positive, negative), mean(scores, positive) - dro.soft_maximum(scores, negative, tau), 0)


def graded_ranking(scores: jax.Array, rewards: jax.Array, present: jax.Array, tau: Tau) -> jax.Array:
    """J_q for any rewards: each answer is ranked against those below it, weighted by how far below they are.

    This is ripo_jax's own extension. For two-valued rewards it equals `ranking`.
    """
    gaps = jnp.where(present[:, None] & present, jax.nn.relu(rewards[:, None] - rewards), 0)
    against = jax.vmap(dro.soft_maximum, (None, 0, None))(scores, gaps, tau)
    return jnp.sum(dro.normalised(gaps.sum(1)) * (scores - against))


@dataclasses.dataclass(frozen=True)
class Disco(Objective):
    """With a score s for each answer, and D an estimate of KL(old ‖ current) over every token of the mini-batch:

    J_q = mean over positives of s − τ·log(mean over negatives of exp(s/τ))
    L = −mean over groups of J_q + (β/2)·[D − δ]₊²

    `tau=None` is DisCO-b, the limit τ → ∞, where the second term is the negatives' mean score. β is the released
    code's; the paper writes β·[D − δ]₊². That code takes the hinge per micro-batch, and reports a surrogate value.
    """

    score: Literal["log_likelihood", "ratio", "clipped_ratio"] = "log_likelihood"
    eps_low: NonNegative = 0.2
    eps_high: NonNegative = 0.2
    tau: Positive | Literal["default"] | None = "default"  # 10 for the log-likelihood, 1 for a ratio
    kl: Literal["k1", "k3"] = "k1"
    delta: NonNegative = 1e-4
    beta: NonNegative = 1000.0
    kl_reg: NonNegative | None = None  # kl_reg·D in place of the constraint
    threshold: float | None = None  # rewards above it are positive; two-valued rewards need none
    graded: bool = False  # see `graded_ranking`
    radius: Positive | None = None  # see `dro.tau_for_radius`

    def scores(self, logp: jax.Array, group: Batch, positive: jax.Array) -> jax.Array:
        """s for one group, [G]."""
        x = logp if self.score == "log_likelihood" else divergences.ratio(logp, group.old_logp)
        if self.score == "clipped_ratio":
            x = jnp.select(self._cuts(x, positive), [1 - self.eps_low, 1 + self.eps_high], x)
        return mean(x, group.mask, axis=-1)

    def loss(self, logp: jax.Array, batch: Batch) -> tuple[jax.Array, Metrics]:
        positive, negative = self._split(batch)
        scores, mixed = jax.vmap(self.scores)(logp, batch.groups(), positive), _has_both(positive, negative)
        tau: Tau = (10.0 if self.score == "log_likelihood" else 1.0) if self.tau == "default" else self.tau
        metrics = {}
        if self.radius and tau is not None:
            tau = metrics["tau"] = dro.tau_for_radius(scores, negative & mixed[:, None], self.radius, tau)
        if self.graded:
            per_group = jax.vmap(graded_ranking, (0, 0, 0, None))(scores, batch.rewards, batch.present, tau)
        else:
            per_group = jax.vmap(ranking, (0, 0, 0, None))(scores, positive, negative, tau)
        objective = mean(per_group, batch.present.any(-1))

        x = logp - batch.old_logp
        divergence = mean(-x if self.kl == "k1" else divergences.k3(x), batch.mask)
        if self.kl_reg is None:
            penalty = self.beta / 2 * jax.nn.relu(divergence - self.delta) ** 2
            metrics["hinge_active"] = (divergence > self.delta).astype(x.dtype)
        else:
            penalty = self.kl_reg * divergence

        effective = mean(jax.vmap(dro.effective_count, (0, 0, None))(scores, negative, tau), mixed)
        metrics |= {"ranking": objective, "constraint_kl": divergence, "effective_negatives": effective}
        return (penalty - objective) * self._nan_if_undefined(batch, positive), metrics

    def _split(self, batch: Batch) -> tuple[jax.Array, jax.Array]:
        """Positives and negatives. For graded rewards the negatives are all answers below their group's best."""
        if self.graded:
            positive = batch.rewards >= jax.vmap(advantages.extremes)(batch.rewards, batch.present)[1][:, None]
        else:
            lowest = advantages.extremes(batch.rewards, batch.present)[0]
            positive = batch.rewards > (lowest if self.threshold is None else self.threshold)
        return batch.present & positive, batch.present & ~positive

    def _cuts(self, ratio: jax.Array, positive: jax.Array) -> tuple[jax.Array, jax.Array]:
        return ~positive[..., None] & (ratio < 1 - self.eps_low), positive[..., None] & (ratio > 1 + self.eps_high)

    def _nan_if_undefined(self, batch: Batch, positive: jax.Array) -> jax.Array | float:
        """Under `jit`, `check_rewards` cannot raise. Rewards that it would refuse then make the loss NaN."""
        if self.graded or self.threshold is not None:
            return 1.0
        return jnp.where(advantages.is_mixed(batch.rewards, positive), jnp.nan, 1.0)

    def cuts(self, logp: jax.Array, batch: Batch) -> Cuts:
        none = super().cuts(logp, batch)
        if self.score != "clipped_ratio":
            return none
        positive, negative = self._split(batch)
        low, high = self._cuts(divergences.ratio(logp, batch.old_logp), positive)
        mixed = _has_both(positive, negative)[:, None, None]
        return none._replace(low=low & mixed, high=high & mixed)

    def fractions(self, logp: jax.Array, batch: Batch) -> Fractions:
        mixed = _has_both(*self._split(batch)).sum()
        return {"effective_negatives": (self.loss(logp, batch)[1]["effective_negatives"] * mixed, mixed)}

    def outcomes(self, rewards: Any) -> Any:
        return rewards if self.threshold is None else 1.0 * (rewards > self.threshold)

    def unused(self) -> set[str]:
        unused = super().unused() | (set() if self.score == "clipped_ratio" else {"eps_low", "eps_high"})
        unused |= set() if self.kl_reg is None else {"delta", "beta"}
        unused |= {"threshold"} if self.graded else set()
        return unused | ({"radius"} if self.tau is None else set())

    def check_rewards(self, rewards: ArrayLike) -> None:
        if self.threshold is None and not self.graded:
            fix = "Set objective.threshold, above which a reward is right, or objective.graded=true."
            require_two_values(rewards, "DisCO", fix)

    def __post_init__(self) -> None:
        if self.graded and (self.radius or self.score == "clipped_ratio"):
            raise UserError("objective.graded has no fixed negatives, which radius and score=clipped_ratio need.")


def _has_both(positive: jax.Array, negative: jax.Array) -> jax.Array:
    """Which groups are mixed."""
    return positive.any(-1) & negative.any(-1)
