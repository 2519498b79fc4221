"""The gradient of an objective on a mini-batch: that of the unsplit mini-batch, with the least work that gives it."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ripo_jax.core.episodes import Group
from ripo_jax.learner import importance
from ripo_jax.learner.batches import MiniBatch
from ripo_jax.learner.measures import Measures, Observed, measure
from ripo_jax.learner.packing import Packer
from ripo_jax.learner.passes import Passes, Scores
from ripo_jax.models.transformer import Transformer, Weights
from ripo_jax.objectives import Batch, Objective


@dataclasses.dataclass(frozen=True)
class Gradient:
    """Takes an objective through the model, a micro-batch at a time."""

    objective: Objective
    passes: Passes
    packer: Packer

    def prepare(self, batch: Batch) -> Batch:
        """Adds what the objective computes from all of a step's groups, such as advantages."""
        return _prepare(self.objective, batch)

    def minibatch(
        self,
        groups: Sequence[Group],
        batch: Batch,
        old_policy: Transformer,
        reference: Transformer | None = None,
        recompute_old: bool = False,
    ) -> MiniBatch:
        """Completes some groups' part of a prepared batch with the log-probs of the models that are given.

        `old_policy` is the one at the step's start. It scores the carried tokens, and with `recompute_old` all.
        """
        active = _or_first(~np.asarray(_idle(self.objective, batch)), np.asarray(batch.present))
        carried = np.array([[episode.carried for episode in group.episodes] for group in groups])
        fresh = np.arange(batch.mask.shape[-1]) >= carried[..., None]
        has_carried = active & (carried > 0)

        def scores(model: Transformer, episodes: np.ndarray, replay: bool) -> Scores:
            return self.passes.forward(model, self.packer.pack(groups, episodes, replay), _old_scores(batch))

        if recompute_old or has_carried.any():
            start = scores(old_policy, active if recompute_old else has_carried, replay=True)
            if recompute_old:
                batch = batch.replace(old_logp=start.logp)
            if has_carried.any():
                batch = importance.rebased(self.objective, batch, start, ~fresh & batch.mask)
        if reference is not None:  # it is another model, with routers of its own
            batch = batch.replace(ref_logp=scores(reference, active, replay=False).logp)
        return MiniBatch(groups, batch, active, fresh)

    def __call__(self, model: Transformer, minibatch: MiniBatch, moved: bool) -> tuple[Weights, Measures]:
        """`moved` says whether the weights have changed in this step."""
        minibatch = dataclasses.replace(minibatch, batch=self.passes.replicate(minibatch.batch))
        if self.objective.separable:
            grads, observed = self._in_one_pass(model, minibatch)
        else:
            grads, observed = self._by_cotangents(model, minibatch, is_on_policy=not moved)
        return grads, measure(self.objective, observed, minibatch.batch, minibatch.fresh, minibatch.right)

    def trace(self, length: int, batch: Batch) -> jax.stages.Traced:
        """The backward pass over rows of this length, for a prepared batch of these shapes."""
        scores = _old_scores(batch)
        if self.objective.separable:
            return self.passes.trace(_Loss(self.objective), length, scores, batch)
        return self.passes.trace(_linear, length, scores, scores)

    def _in_one_pass(self, model: Transformer, minibatch: MiniBatch) -> tuple[Weights, Observed]:
        """No episode's gradient needs another's new log-probs, so each micro-batch differentiates the loss itself."""
        batch = minibatch.batch
        micros = self.packer.pack(minibatch.groups, minibatch.active, replay=True)
        grads, scores, counts = self.passes.backward(_Loss(self.objective), model, micros, _old_scores(batch), batch)
        return grads, Observed(in_loss=scores, of_model=scores, scored=minibatch.active, routing=counts)

    def _by_cotangents(self, model: Transformer, minibatch: MiniBatch, is_on_policy: bool) -> tuple[Weights, Observed]:
        """The loss is differentiated at all episodes' scores, and those derivatives go back through the model."""
        groups = minibatch.groups
        scores = _old_scores(minibatch.batch)  # on policy they are the current ones, which saves a pass
        if not is_on_policy:
            scores = self.passes.forward(model, self.packer.pack(groups, minibatch.active, replay=True), scores)
        cotangents = _cotangents(self.objective, scores, minibatch.batch)

        has_gradient = np.any([np.asarray(x) != 0 for x in cotangents], axis=(0, -1))
        has_gradient = _or_first(has_gradient, minibatch.active)
        micros = self.packer.pack(groups, has_gradient, replay=True)
        grads, of_model, counts = self.passes.backward(_linear, model, micros, scores, cotangents)
        scored = has_gradient if is_on_policy else minibatch.active
        return grads, Observed(in_loss=scores, of_model=of_model, scored=scored, routing=counts)


@dataclasses.dataclass(frozen=True)
class _Loss:
    """An objective's loss as a function of the model's scores. Equal objectives share their compiled programs."""

    objective: Objective

    def __call__(self, scores: Scores, batch: Batch) -> jax.Array:
        loss, _ = importance.weighted_loss(self.objective, scores.logp, batch.replace(entropy=scores.entropy))
        return loss


@functools.partial(jax.jit, static_argnums=0)
def _prepare(objective: Objective, batch: Batch) -> Batch:
    return objective.prepare(batch)


@functools.partial(jax.jit, static_argnums=0)
def _idle(objective: Objective, batch: Batch) -> jax.Array:
    return objective.idle(batch)


@functools.partial(jax.jit, static_argnums=0)
def _cotangents(objective: Objective, scores: Scores, batch: Batch) -> Scores:
    return jax.grad(_Loss(objective))(scores, batch)


def try_objective(objective: Objective, batch: Batch) -> None:
    """Traces the objective's gradient on a batch's shapes, which shows a fault in it without computing anything."""
    _cotangents.eval_shape(objective, _old_scores(batch), batch)


def _old_scores(batch: Batch) -> Scores:
    return Scores(batch.old_logp, batch.required("entropy"))


def _linear(scores: Scores, cotangents: Scores) -> jax.Array:
    """A loss whose derivatives are `cotangents`."""
    return jnp.sum(scores.logp * cotangents.logp + scores.entropy * cotangents.entropy)


def _or_first(chosen: np.ndarray, present: np.ndarray) -> np.ndarray:
    """If nothing is chosen, one episode all the same, so that `kl` and `logp_gap` are always measured."""
    return chosen if chosen.any() else present & (np.cumsum(present).reshape(present.shape) == 1)
