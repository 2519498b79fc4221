"""An update's metrics, and the objective's state after it."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ripo_jax.learner.expert_counts import ExpertCounts
from ripo_jax.learner.importance import weighted_loss
from ripo_jax.learner.passes import Scores
from ripo_jax.objectives import Batch, Objective, diagnostics, divergences
from ripo_jax.objectives.averages import mean
from ripo_jax.objectives.base import Fractions, Metrics, merged
from ripo_jax.objectives.sft import Sft


class Observed(NamedTuple):
    """What an update's passes found."""

    in_loss: Scores  # [Q, G, T] those at which the loss was differentiated
    of_model: Scores  # [Q, G, T] the model's own where `scored`, and elsewhere the old ones
    scored: Any  # [Q, G] the episodes that went through the model
    routing: ExpertCounts | None = None  # in the backward pass of a mixture of experts


class Measures(NamedTuple):
    metrics: Metrics
    fractions: Fractions
    state: Any  # the objective's, after this update


@functools.partial(jax.jit, static_argnums=0)
def measure(objective: Objective, observed: Observed, batch: Batch, fresh: Any, right: Any) -> Measures:
    """The loss, and how far the model is from the sampler. `fresh` and `right` are those of the `MiniBatch`."""
    logp = observed.in_loss.logp
    batch = batch.replace(entropy=observed.in_loss.entropy)
    (loss, metrics), weights = jax.value_and_grad(weighted_loss, argnums=1, has_aux=True)(objective, logp, batch)
    load = {"expert_load": observed.routing.load} if observed.routing else {}
    if isinstance(objective, Sft):  # nothing was sampled, so there is no old policy to compare with
        return Measures({"loss": loss, "kl": jnp.array(jnp.nan), "logp_gap": jnp.array(jnp.nan), **metrics}, load, None)

    current = observed.of_model.logp
    scored = batch.mask & observed.scored[..., None]
    gap = jnp.where(scored & fresh, jnp.abs(current - batch.required("sampler_logp")), 0).max()
    all_carried = scored.any() & ~(scored & fresh).any()
    ours = {
        "loss": loss,
        "kl": mean(batch.as_if_fresh(divergences.k3(current - batch.old_logp)), scored),
        "logp_gap": jnp.where(all_carried, jnp.nan, gap),
    }
    if observed.routing:
        ours["routing_gap"] = observed.routing.gap

    fractions = load | diagnostics.by_probability(objective, current, batch, observed.scored)
    if right is not None:
        fractions |= diagnostics.by_success(right, weights, batch)
    fractions |= objective.fractions(*objective.inputs(logp, batch))
    return Measures(merged(ours, metrics), fractions, objective.next_state(logp, batch))
