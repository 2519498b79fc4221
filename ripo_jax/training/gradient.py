"""The gradient of an objective on a mini-batch: that of the unsplit mini-batch, with the least work that gives it."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ripo_jax.episodes import Group
from ripo_jax.models.transformer import Transformer
from ripo_jax.objectives import Batch, Objective, divergences
from ripo_jax.objectives.averages import mean
from ripo_jax.objectives.base import Metrics
from ripo_jax.training.packing import Packer
from ripo_jax.training.passes import Passes, Scores


@dataclasses.dataclass(frozen=True)
class MiniBatch:
    groups: Sequence[Group]
    batch: Batch
    sampled: Scores  # the sampler's own log-probs and entropies
    active: np.ndarray  # [Q, G] answers that may matter to the loss


class Gradient:
    def __init__(self, objective: Objective, passes: Passes, packer: Packer, mask_truncated: bool) -> None:
        self._objective, self._passes, self._packer, self._mask_truncated = objective, passes, packer, mask_truncated
        self._idle = jax.jit(objective.idle)
        self._cotangents = jax.jit(jax.grad(self._loss))
        self._report = jax.jit(self._metrics)

    def minibatch(
        self, groups: Sequence[Group], old_policy: Transformer | None = None, reference: Transformer | None = None
    ) -> MiniBatch:
        """The arrays of some groups. The old log-probs are the sampler's, unless `old_policy` scores them."""
        shape = (len(groups), len(groups[0].answers), self._packer.max_new_tokens)
        logp, entropy, mask = np.zeros(shape, np.float32), np.zeros(shape, np.float32), np.zeros(shape, bool)
        for q, g in np.ndindex(shape[:2]):
            answer = groups[q].answers[g]
            where = (q, g, slice(len(answer.tokens)))
            logp[where], entropy[where] = answer.logp, answer.entropy
            mask[where] = answer.sampled & (answer.finished or not self._mask_truncated)
        sampled = Scores(jnp.asarray(logp), jnp.asarray(entropy))
        batch = Batch(sampled.logp, jnp.asarray(mask), jnp.asarray(np.stack([group.rewards for group in groups])))
        active = _or_first(~np.asarray(self._idle(batch)), np.asarray(batch.present))
        for field, model in (("old_logp", old_policy), ("ref_logp", reference)):
            if model is not None:
                scores = self._passes.forward(model, self._packer.pack(groups, active), sampled)
                batch = batch.replace(**{field: scores.logp})
        return MiniBatch(groups, batch, sampled, active)

    def __call__(self, model: Transformer, minibatch: MiniBatch, moved: bool) -> tuple[Transformer, Metrics]:
        """`moved` says whether the weights have changed since the answers were drawn."""
        groups, batch, active = minibatch.groups, minibatch.batch, minibatch.active
        scores = minibatch.sampled._replace(logp=batch.old_logp)
        if self._objective.separable:
            grads, scores = self._passes.backward(self._loss, model, self._packer.pack(groups, active), scores, batch)
            return grads, self._report(scores, scores, minibatch.sampled, batch, active)

        if moved:
            scores = self._passes.forward(model, self._packer.pack(groups, active), scores)
        cotangents = self._cotangents(scores, batch)
        needed = _or_first(np.any([np.asarray(x) != 0 for x in cotangents], axis=(0, -1)), active)
        grads, seen = self._passes.backward(_linear, model, self._packer.pack(groups, needed), scores, cotangents)
        return grads, self._report(scores, seen, minibatch.sampled, batch, active if moved else needed)

    def _loss(self, scores: Scores, batch: Batch) -> jax.Array:
        return self._objective(scores.logp, batch.replace(entropy=scores.entropy))[0]

    def _metrics(self, used: Scores, seen: Scores, sampled: Scores, batch: Batch, scored: jax.Array) -> Metrics:
        """The loss where its gradient was taken, and how far the model is from the sampler on the `scored` answers."""
        loss, metrics = self._objective(used.logp, batch.replace(entropy=used.entropy))
        mask = batch.mask & scored[..., None]
        return {
            "loss": loss,
            "kl": mean(divergences.k3(seen.logp - batch.old_logp), mask),
            "logp_gap": jnp.where(mask, jnp.abs(seen.logp - sampled.logp), 0).max(),
            **metrics,
        }


def _linear(scores: Scores, cotangents: Scores) -> jax.Array:
    return jnp.sum(scores.logp * cotangents.logp + scores.entropy * cotangents.entropy)


def _or_first(chosen: np.ndarray, present: np.ndarray) -> np.ndarray:
    """If nothing is chosen, one answer all the same, so that `kl` and `logp_gap` are always measured."""
    return chosen if chosen.any() else present & (np.cumsum(present).reshape(present.shape) == 1)
