"""What an update finds out about a mixture's routing. It counts the tokens from which a scored one is predicted."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ripo_jax.learner.packing import MicroBatch
from ripo_jax.models.architecture import Architecture
from ripo_jax.models.experts import OWN_CHOICE


class ExpertCounts(NamedTuple):
    """Counts of tokens, for each layer."""

    visits: jax.Array  # [L, X] to each expert
    replayed: jax.Array  # [L] sent where the sampler sent them
    differing: jax.Array  # [L] those of them for which the trainer would have chosen another set of experts

    @property
    def gap(self) -> jax.Array:
        """NaN if nothing was replayed."""
        return self.differing.sum(dtype=jnp.float32) / self.replayed.sum(dtype=jnp.float32)

    @property
    def load(self) -> tuple[jax.Array, jax.Array]:
        """Each expert's visits, and those that an even routing would give it."""
        return self.visits, self.visits.mean(axis=1, keepdims=True)


def empty(arch: Architecture) -> ExpertCounts | None:
    if not arch.experts:
        return None
    shapes = ((arch.layers, arch.experts.count), (arch.layers,), (arch.layers,))
    zeros: list[Any] = [np.zeros(shape, np.int32) for shape in shapes]
    return ExpertCounts(*zeros)


def added(before: ExpertCounts | None, micro: MicroBatch, preferred: jax.Array) -> ExpertCounts | None:
    """With a micro-batch's tokens. `preferred` [rows, T, L, A] is what the trainer's routers chose."""
    if before is None:
        return None
    assert micro.routes is not None
    given, preferred = (jax.vmap(lambda row, source: row[source])(x, micro.source) for x in (micro.routes, preferred))
    is_scored = (micro.destination >= 0)[..., None]
    is_replayed = is_scored & (given[..., 0] != OWN_CHOICE)
    differs = ~(given[..., None] == preferred[..., None, :]).any(axis=-1).all(axis=-1)
    used = jnp.where(is_replayed[..., None], given, preferred)
    layer = jnp.arange(used.shape[2])[:, None]
    return ExpertCounts(
        visits=jnp.asarray(before.visits).at[layer, used].add(is_scored[..., None].astype(jnp.int32)),
        replayed=before.replayed + is_replayed.sum(axis=(0, 1)),
        differing=before.differing + (is_replayed & differs).sum(axis=(0, 1)),
    )


def load_metrics(load: list[list[float]]) -> dict[str, Any]:
    """For `metrics.jsonl`, from each expert's load as a multiple of an even one. There are thousands, so few digits."""
    return {"expert_load": np.round(load, 2).tolist(), "expert_load_max": float(np.max(load))}
