"""DisCO (arXiv 2505.12366): raise the scores of right answers over those of wrong ones, under a KL constraint.

With a score s for each answer, by default its mean log-probability:

    J_q = mean over positives of s − τ·log(mean over negatives of exp(s/τ))
    D = token_mean(old_logp − logp), an estimate of KL(old ‖ current) over the whole mini-batch
    L = −mean over groups of J_q + (β/2)·[D − δ]₊²

DisCO-b is the limit τ → ∞, where the second term of J_q is the negatives' mean score.

β is the released code's; the paper writes β·[D − δ]₊². That code takes the hinge per micro-batch, and reports a
surrogate of L with the same gradient.
"""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ripo_jax.core.errors import UserError
from ripo_jax.core.fields import NonNegative
from ripo_jax.objectives import divergences, dro
from ripo_jax.objectives.averages import mean
from ripo_jax.objectives.base import Cuts, Fractions, Metrics, Objective
from ripo_jax.objectives.batch import Batch
from ripo_jax.objectives.labels import BinaryLabels, GradedLabels, has_both
from ripo_jax.objectives.scores import ClippedRatioScore, LogLikelihoodScore, Score


def ranking(scores: jax.Array, positive: jax.Array, negative: jax.Array, tau: dro.Tau) -> jax.Array:
    """J_q for one group, from [G] arrays. It is 0 if the group lacks either kind of answer."""
    margin = mean(scores, positive) - dro.soft_maximum(scores, negative, tau)
    return jnp.where(has_both(positive, negative), margin, 0)


@dataclasses.dataclass(frozen=True)
class Constraint:
    """The penalty (β/2)·[D − δ]₊², which acts only while D is above δ."""

    delta: NonNegative = 1e-4
    beta: NonNegative = 1000.0

    def __call__(self, divergence: jax.Array) -> tuple[jax.Array, Metrics]:
        penalty = self.beta / 2 * jax.nn.relu(divergence - self.delta) ** 2
        return penalty, {"hinge_active": (divergence > self.delta).astype(divergence.dtype)}


@dataclasses.dataclass(frozen=True)
class Regulariser:
    """The penalty kl_reg·D, which the paper's ablation puts in the constraint's place."""

    kl_reg: NonNegative

    def __call__(self, divergence: jax.Array) -> tuple[jax.Array, Metrics]:
        return self.kl_reg * divergence, {}


@dataclasses.dataclass(frozen=True)
class Disco(Objective):
    """DisCO's loss L, with a field for each choice that its equation leaves open."""

    score: Score = LogLikelihoodScore()
    temperature: dro.Temperature | None = dro.Temperature()  # none: DisCO-b
    kl: Literal["k1", "k3"] = "k1"
    penalty: Constraint | Regulariser = Constraint()
    labels: BinaryLabels | GradedLabels = BinaryLabels()

    def loss(self, logp: jax.Array, batch: Batch) -> tuple[jax.Array, Metrics]:
        positive, negative = self._split(batch)
        mixed = has_both(positive, negative)
        scores = jax.vmap(self.score)(logp, batch.groups(), positive)

        tau: dro.Tau = None
        metrics: Metrics = {}
        if self.temperature:
            tau, metrics = self.temperature(scores, negative & mixed[:, None], self.score.default_tau)

        if isinstance(self.labels, GradedLabels):
            per_group = jax.vmap(graded_ranking, (0, 0, 0, None))(scores, batch.rewards, batch.present, tau)
        else:
            per_group = jax.vmap(ranking, (0, 0, 0, None))(scores, positive, negative, tau)
        objective = mean(per_group, batch.present.any(-1))

        log_ratio = logp - batch.old_logp
        per_token = -log_ratio if self.kl == "k1" else divergences.k3(log_ratio)
        # Unweighted, carried tokens would count any further move away from the policy that drew them as divergence.
        divergence = mean(batch.as_if_fresh(per_token), batch.mask)
        penalty, penalty_metrics = self.penalty(divergence)
        loss = penalty - objective

        effective = mean(jax.vmap(dro.effective_count, (0, 0, None))(scores, negative, tau), mixed)
        metrics |= penalty_metrics
        metrics |= {"ranking": objective, "constraint_kl": divergence, "effective_negatives": effective}
        return loss * self.labels.nan_if_undefined(batch), metrics

    def _split(self, batch: Batch) -> tuple[jax.Array, jax.Array]:
        """The positives and the negatives, [Q, G] each."""
        positive = self.labels.positive(batch)
        return batch.present & positive, batch.present & ~positive

    def cuts(self, logp: jax.Array, batch: Batch) -> Cuts:
        none = super().cuts(logp, batch)
        if not isinstance(self.score, ClippedRatioScore):
            return none
        positive, negative = self._split(batch)
        low, high = self.score.cuts(divergences.ratio(logp, batch.old_logp), positive)
        mixed = has_both(positive, negative)[:, None, None]
        return none._replace(low=low & mixed, high=high & mixed)

    def fractions(self, logp: jax.Array, batch: Batch) -> Fractions:
        mixed = has_both(*self._split(batch)).sum()
        _, metrics = self.loss(logp, batch)
        return {"effective_negatives": (metrics["effective_negatives"] * mixed, mixed)}

    def outcomes(self, rewards: Any) -> Any:
        return self.labels.outcomes(rewards)

    def check_rewards(self, rewards: ArrayLike) -> None:
        self.labels.check_rewards(rewards)

    def __post_init__(self) -> None:
        automatic_tau = self.temperature and self.temperature.radius
        if isinstance(self.labels, GradedLabels) and (automatic_tau or isinstance(self.score, ClippedRatioScore)):
            raise UserError("objective.graded has no fixed negatives, which radius and score=clipped_ratio need.")


def graded_ranking(scores: jax.Array, rewards: jax.Array, present: jax.Array, tau: dro.Tau) -> jax.Array:
    """J_q for any rewards: each answer is ranked against those below it, weighted by how far below they are.

    This is ripo_jax's own extension. For two-valued rewards it equals `ranking`.
    """
    gaps = jnp.where(present[:, None] & present, jax.nn.relu(rewards[:, None] - rewards), 0)
    against = jax.vmap(dro.soft_maximum, (None, 0, None))(scores, gaps, tau)
    return jnp.sum(dro.normalised(gaps.sum(1)) * (scores - against))
