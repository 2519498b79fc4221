"""JAX's paged attention for TPUs. It takes one query a row, and reads one head's keys and values at a time."""

import math

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import paged_attention

from ripo_jax.models.kernels.xla import PAGES_PER_BLOCK


def paged(q: jax.Array, keys: jax.Array, values: jax.Array, tables: jax.Array, lengths: jax.Array) -> jax.Array:
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.local_devices()[0]
    two_cores = getattr(device, "num_cores", 1) == 2 and len(q) % 2 == 0  # as v4 and v5p have
    # The kernel does not scale the queries. It keeps its running sum in their type, so they go in as float32.
    out = paged_attention.paged_attention(
        q.squeeze(1).astype(jnp.float32) / math.sqrt(q.shape[-1]),
        keys,
        values,
        lengths.squeeze(1),
        tables,
        pages_per_compute_block=PAGES_PER_BLOCK,
        megacore_mode="batch" if two_cores else None,
    )
    return out[:, None].astype(q.dtype)
