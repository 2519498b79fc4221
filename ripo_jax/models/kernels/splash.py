"""JAX's splash attention for packed rows on TPUs.

Splash looks up each pair of blocks in two small tables: whether to compute it, and which block to fetch. Those of a
causal mask are pruned here to a row's segments, at run time. The compiled kernel stays the same. Splash's own
run-time mask would be dense, with 2²⁸ entries for a row of 16,384 tokens.
"""

import copy
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention

_COMPUTED_KEYS = 512  # at a time, of a larger block; this bounds the scores that are in vector memory


def packed(q: jax.Array, k: jax.Array, v: jax.Array, visible_until: jax.Array, **settings: Any) -> jax.Array:
    """Only for rows in which no prompt is shared. Then the index at which a segment ends can serve as its id."""
    scaled = (q.astype(jnp.float32) / math.sqrt(q.shape[-1])).astype(q.dtype)

    def one_row(b: int) -> jax.Array:
        kernel = kernel_for(visible_until[b], q.shape[2], **settings)
        by_head = (jnp.swapaxes(x[b], 0, 1) for x in (scaled, k, v))
        return jnp.swapaxes(kernel(*by_head, splash_attention.SegmentIds(visible_until[b], visible_until[b])), 0, 1)

    return jnp.stack([one_row(b) for b in range(len(q))])


def kernel_for(
    until: jax.Array, heads: int, block: int = 512, fused: bool = False, skip: bool = True, window: int | None = None
) -> Any:
    """For one row. With `fused` one kernel gives all three gradients; with `skip` the tables are pruned.

    With a `window` they are not, since Splash's own then cover only the band of the window.
    """
    length = len(until)
    block = math.gcd(length, block)
    computed = min(block, _COMPUTED_KEYS)
    sizes = splash_attention.BlockSizes(
        block_q=block,
        block_kv=block,
        block_kv_compute=computed,
        block_q_dkv=block,
        block_kv_dkv=block,
        block_kv_dkv_compute=computed,
        block_q_dq=None if fused else block,
        block_kv_dq=None if fused else block,
        use_fused_bwd_kernel=fused,
    )
    shape = (length, length)
    mask = splash_attention.LocalMask(shape, (window - 1, 0), 0) if window else splash_attention.CausalMask(shape)
    kernel = splash_attention.make_splash_mha_single_device(
        splash_attention.MultiHeadMask([mask] * heads), block_sizes=sizes, residual_checkpoint_name="kept"
    )
    return _pruned(kernel, until.reshape(-1, block)) if skip and not window else kernel


def _pruned(causal: Any, until: jax.Array) -> Any:
    """`until` is [blocks, block]. The tables are [1, blocks of queries, blocks of keys]."""
    blocks, block = until.shape
    query = jnp.arange(blocks)[:, None]
    key = jnp.arange(blocks)
    seen = (key <= query) & (query * block < until.max(axis=1))

    def with_fetches(tables: Any, fetched: jax.Array) -> Any:
        return tables._replace(
            block_mask=jnp.where(seen, tables.block_mask, 0), data_next=fetched[None].astype(tables.data_next.dtype)
        )

    # A skipped pair names the block that the next computed one needs. That is then fetched early, and only once.
    first_key = seen.argmax(axis=1, keepdims=True)
    keys_fetched = jnp.where(key > query, jnp.roll(first_key, -1), jnp.maximum(key, first_key))
    queries_fetched = jnp.where(seen, query, key)

    pruned = copy.copy(causal)
    pruned.fwd_mask_info = with_fetches(causal.fwd_mask_info, keys_fetched)
    pruned.dkv_mask_info = with_fetches(causal.dkv_mask_info, queries_fetched)
    if causal.dq_mask_info is not None:
        pruned.dq_mask_info = with_fetches(causal.dq_mask_info, keys_fetched)
    return pruned
