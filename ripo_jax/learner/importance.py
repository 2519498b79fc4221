"""Makes tokens that an earlier policy drew stand for those of the policy at the step's start.

That policy is then the old one for every token, so all trust regions are measured from it. A carried token's gradient
is scaled by min(its probability under that policy / the probability with which it was drawn, cap).
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from ripo_jax.learner.passes import Scores
from ripo_jax.objectives import Batch, Objective
from ripo_jax.objectives.base import Metrics, scale_gradient

_DEFAULT_CAP = 2.0


def rebased(objective: Objective, batch: Batch, start: Scores, carried: Any) -> Batch:
    """The batch as if the policy that gave `start` had drawn the `carried` tokens, with the weights that allow it.

    Their `sampler_logp` changes too, or `tis_cap` and an own objective's correction would count the same ratio again.
    """
    return batch.replace(**_rebased(objective.tis_cap or _DEFAULT_CAP, batch.groups(), start, carried))


@functools.partial(jax.jit, static_argnums=0)
def _rebased(cap: float, batch: Batch, start: Scores, carried: jax.Array) -> dict[str, jax.Array]:
    drawn = batch.required("sampler_logp")
    return {
        "importance": jnp.where(carried, jnp.minimum(jnp.exp(start.logp - drawn), cap), 1),
        "old_logp": jnp.where(carried, start.logp, batch.old_logp),
        "sampler_logp": jnp.where(carried, start.logp, drawn),
        "entropy": jnp.where(carried, start.entropy, batch.required("entropy")),
    }


def weighted_loss(objective: Objective, logp: jax.Array, batch: Batch) -> tuple[jax.Array, Metrics]:
    """The objective's loss and metrics, with each token's gradient scaled by `batch.importance`.

    This is done outside the objective so that it is done once, even if an own objective calls a built-in one.
    """
    if batch.importance is not None:
        logp = scale_gradient(logp, batch.importance)
    return objective(logp, batch)
