"""JAX's splash and paged attention kernels for TPUs. Both leave it to the caller to scale the queries."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import paged_attention, splash_attention

from ripo_jax.models.kernels.xla import PAGES_PER_BLOCK


def packed(q: jax.Array, k: jax.Array, v: jax.Array, visible_until: jax.Array) -> jax.Array:
    """Only for rows in which no prompt is shared. Then the index at which a segment ends can serve as its id."""
    length, heads = q.shape[1:3]
    blocks: list[Any] = [math.gcd(length, 512)] * 8  # of queries and of keys, forwards and backwards
    kernel = splash_attention.make_splash_mha_single_device(
        splash_attention.MultiHeadMask([splash_attention.CausalMask((length, length))] * heads),
        block_sizes=splash_attention.BlockSizes(*blocks),
        residual_checkpoint_name="kept",
    )

    def one_row(b: int) -> jax.Array:
        by_head = (jnp.swapaxes(x[b], 0, 1) for x in (_scaled(q).astype(q.dtype), k, v))
        return jnp.swapaxes(kernel(*by_head, splash_attention.SegmentIds(visible_until[b], visible_until[b])), 0, 1)

    return jnp.stack([one_row(b) for b in range(len(q))])


def paged(q: jax.Array, keys: jax.Array, values: jax.Array, tables: jax.Array, lengths: jax.Array) -> jax.Array:
    """One query a row."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.local_devices()[0]
    two_cores = getattr(device, "num_cores", 1) == 2 and len(q) % 2 == 0  # as v4 and v5p have
    # The kernel keeps its running sum in the queries' type, so they go in as float32.
    out = paged_attention.paged_attention(
        _scaled(q.squeeze(1)),
        keys,
        values,
        lengths.squeeze(1),
        tables,
        pages_per_compute_block=PAGES_PER_BLOCK,
        megacore_mode="batch" if two_cores else None,
    )
    return out[:, None].astype(q.dtype)


def _scaled(q: jax.Array) -> jax.Array:
    return q.astype(jnp.float32) / math.sqrt(q.shape[-1])
