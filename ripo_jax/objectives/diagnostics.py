"""Each paper's argument, measured on a mini-batch. Results are (part, whole), so that updates can be pooled."""

import jax
import jax.numpy as jnp

from ripo_jax.objectives import divergences
from ripo_jax.objectives.base import Objective
from ripo_jax.objectives.batch import Batch

DECADES = 6  # of old probability: above 0.1, above 0.01, ..., and the last for 1e-5 and below

Fractions = dict[str, tuple[jax.Array, jax.Array]]


def by_probability(objective: Objective, logp: jax.Array, batch: Batch, scored: jax.Array) -> Fractions:
    """RIPO's: which tokens the bounds hold, and how far tokens move, p·(r − 1)².

    `scored` [Q, G] marks the answers whose new log-probs are known. The others cannot have been clipped.
    """
    logp, batch = objective.inputs(logp, batch)
    decade = jnp.clip(jnp.floor(-batch.old_logp / jnp.log(10)), 0, DECADES - 1)

    def total(x: jax.Array, where: jax.Array = batch.mask) -> jax.Array:
        return jnp.stack([jnp.where(where & (decade == i), x, 0).sum() for i in range(DECADES)])

    (low, high), tokens, known = objective.clipped(logp, batch), total(batch.mask), batch.mask & scored[..., None]
    distance = jnp.exp(batch.old_logp) * (divergences.ratio(logp, batch.old_logp) - 1) ** 2
    return {
        "tokens_by_decade": (tokens, tokens.sum()),
        "clipped_low_by_decade": (total(low), tokens),
        "clipped_high_by_decade": (total(high), tokens),
        "distance_by_decade": (total(distance, known), total(known)),
    }


def by_success(gradient: jax.Array, batch: Batch) -> Fractions:
    """DisCO's: how Σ|dL/dlogp| is shared among groups with 0, 1, ..., G rewards above 0."""
    kinds = jax.nn.one_hot((batch.rewards > 0).sum(-1), batch.rewards.shape[1] + 1)
    weight, groups = (jnp.abs(gradient).sum((1, 2))[:, None] * kinds).sum(0), kinds.sum(0)
    return {"groups_by_success": (groups, groups.sum()), "weight_by_success": (weight, weight.sum())}
