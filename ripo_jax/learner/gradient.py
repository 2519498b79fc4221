"""The gradient of an objective on a mini-batch: that of the unsplit mini-batch, with the least work that gives it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ripo_jax.core.episodes import Group
from ripo_jax.learner.packing import Packer
from ripo_jax.learner.passes import Passes, Scores
from ripo_jax.models.transformer import Transformer, Weights
from ripo_jax.objectives import Batch, Objective, diagnostics, divergences
from ripo_jax.objectives.averages import mean
from ripo_jax.objectives.base import Fractions, Metrics, merged


def to_batch(groups: Sequence[Group], max_new_tokens: int, mask_truncated: bool) -> Batch:
    """The groups as arrays, with the sampler's log-probs as the old ones and its entropies as the current ones."""
    shape = (len(groups), len(groups[0].answers), max_new_tokens)
    logp = np.zeros(shape, np.float32)
    entropy = np.zeros(shape, np.float32)
    mask = np.zeros(shape, bool)
    for q, g in np.ndindex(shape[:2]):
        answer = groups[q].answers[g]
        where = (q, g, slice(len(answer.tokens)))
        logp[where] = answer.logp
        entropy[where] = answer.entropy
        counts = np.isfinite(groups[q].rewards[g]) and (answer.finished or not mask_truncated)
        mask[where] = answer.sampled & counts
    arrays: dict[str, Any] = {"old_logp": logp, "sampler_logp": logp, "entropy": entropy, "mask": mask}
    arrays["rewards"] = np.nan_to_num([group.rewards for group in groups])
    arrays["levels"] = np.array([group.levels for group in groups])
    arrays["problems"] = np.array([group.problem for group in groups])
    return Batch(**arrays, max_len=max_new_tokens)


@dataclasses.dataclass(frozen=True)
class MiniBatch:
    groups: Sequence[Group]
    batch: Batch
    active: np.ndarray  # [Q, G] answers that may matter to the loss
    fresh: np.ndarray  # [Q, G, T] false on tokens that were drawn in an earlier step


class Report(NamedTuple):
    metrics: Metrics
    fractions: Fractions
    state: Any  # the objective's, after this update


class Gradient:
    def __init__(self, objective: Objective, passes: Passes, packer: Packer) -> None:
        self._objective = objective
        self._passes = passes
        self._packer = packer
        self.prepare = jax.jit(objective.prepare)
        self._idle = jax.jit(objective.idle)
        self._cotangents = jax.jit(jax.grad(self._loss))
        self._report = jax.jit(self._measure)

    def minibatch(
        self,
        groups: Sequence[Group],
        batch: Batch,
        old_policy: Transformer | None = None,
        reference: Transformer | None = None,
    ) -> MiniBatch:
        """Completes some groups' part of a prepared batch with the log-probs of the models that are given."""
        active = _or_first(~np.asarray(self._idle(batch)), np.asarray(batch.present))
        carried = np.array([[answer.carried for answer in group.answers] for group in groups])
        fresh = np.arange(batch.mask.shape[-1]) >= carried[..., None]

        def logp(model: Transformer) -> jax.Array:
            return self._passes.forward(model, self._packer.pack(groups, active), _unmoved(batch)).logp

        if old_policy is not None:  # a carried token keeps the log-prob of the policy that drew it
            batch = batch.replace(old_logp=jnp.where(fresh, logp(old_policy), batch.old_logp))
        if reference is not None:
            batch = batch.replace(ref_logp=logp(reference))
        return MiniBatch(groups, batch, active, fresh)

    def __call__(self, model: Transformer, minibatch: MiniBatch, moved: bool) -> tuple[Weights, Report]:
        """`moved` says whether the weights have changed in this step."""
        groups = minibatch.groups
        active = minibatch.active
        fresh = minibatch.fresh
        moved = moved or not fresh.all()
        batch = self._passes.replicate(minibatch.batch)
        scores = _unmoved(batch)
        right = None if groups[0].right is None else np.array([group.right for group in groups])
        if self._objective.separable:
            grads, scores = self._passes.backward(self._loss, model, self._packer.pack(groups, active), scores, batch)
            return grads, self._report(scores, scores, batch, active, fresh, right)

        if moved:
            scores = self._passes.forward(model, self._packer.pack(groups, active), scores)
        cotangents = self._cotangents(scores, batch)
        needed = _or_first(np.any([np.asarray(x) != 0 for x in cotangents], axis=(0, -1)), active)
        grads, seen = self._passes.backward(_linear, model, self._packer.pack(groups, needed), scores, cotangents)
        return grads, self._report(scores, seen, batch, active if moved else needed, fresh, right)

    def trace(self, length: int, batch: Batch) -> jax.stages.Traced:
        """The backward pass over rows of this length, for a prepared batch of these shapes."""
        scores = _unmoved(batch)
        loss, other = (self._loss, batch) if self._objective.separable else (_linear, scores)
        return self._passes.trace(loss, length, scores, other)

    def _loss(self, scores: Scores, batch: Batch) -> jax.Array:
        return self._objective(scores.logp, batch.replace(entropy=scores.entropy))[0]

    def _measure(
        self, used: Scores, seen: Scores, batch: Batch, scored: jax.Array, fresh: jax.Array, right: jax.Array | None
    ) -> Report:
        """The loss at the scores `used` for its gradient, and how far the model is from the sampler where `scored`."""
        batch = batch.replace(entropy=used.entropy)
        (loss, metrics), weights = jax.value_and_grad(self._objective, has_aux=True)(used.logp, batch)
        mask = batch.mask & scored[..., None]
        gap = jnp.where(mask & fresh, jnp.abs(seen.logp - batch.required("sampler_logp")), 0).max()
        ours = {
            "loss": loss,
            "kl": mean(divergences.k3(seen.logp - batch.old_logp), mask),
            "logp_gap": jnp.where(mask.any() & ~(mask & fresh).any(), jnp.nan, gap),  # none if all were carried
        }
        fractions = diagnostics.by_probability(self._objective, seen.logp, batch, scored)
        if right is not None:
            fractions |= diagnostics.by_success(right, weights, batch)
        fractions |= self._objective.fractions(*self._objective.inputs(used.logp, batch))
        state = self._objective.next_state(used.logp, batch)
        return Report(merged(ours, metrics), fractions, state)


def _unmoved(batch: Batch) -> Scores:
    return Scores(batch.old_logp, batch.required("entropy"))


def _linear(scores: Scores, cotangents: Scores) -> jax.Array:
    return jnp.sum(scores.logp * cotangents.logp + scores.entropy * cotangents.entropy)


def _or_first(chosen: np.ndarray, present: np.ndarray) -> np.ndarray:
    """If nothing is chosen, one answer all the same, so that `kl` and `logp_gap` are always measured."""
    return chosen if chosen.any() else present & (np.cumsum(present).reshape(present.shape) == 1)
