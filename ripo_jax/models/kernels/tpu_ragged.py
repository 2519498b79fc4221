"""JAX's ragged paged attention for TPUs. It takes several queries a row, and reads a page of all heads at a time."""

import math

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import ragged_paged_attention

from ripo_jax.core.errors import UserError

_TILE_ROWS = 8


def paged(
    q: jax.Array, pool: jax.Array, tables: jax.Array, lengths: jax.Array, pages: int = 8, queries: int = 32
) -> jax.Array:
    """`pool` is [pages, page size, 2K, D], with each head's key before its value.

    A row's lengths rise by one as far as its queries are live. A block has about so many `pages` and `queries`.
    """
    rows, tokens, heads, size = q.shape
    if (kv_heads := pool.shape[2] // 2) not in (1, 2, 4) and kv_heads % 8:
        raise UserError(
            f"The ragged kernel takes 1, 2, 4 or a multiple of 8 key/value heads on a device, not {kv_heads}. "
            "Set rollout.attention to auto."
        )
    # The kernel takes a row's queries for the last tokens of its context, so the live ones move there.
    context = jnp.maximum(lengths.max(axis=1), tokens)
    shift = lengths[:, 0] - 1 - (context - tokens)
    # A row that lay in two blocks of queries would be read twice.
    whole_rows = math.lcm(tokens, _TILE_ROWS)
    out = ragged_paged_attention.ragged_paged_attention(
        _rolled(q, shift).reshape(-1, heads, size),
        pool,
        kv_lens=context,
        page_indices=tables,
        cu_q_lens=tokens * jnp.arange(rows + 1),
        num_seqs=jnp.array([rows]),
        sm_scale=1 / math.sqrt(size),
        num_kv_pages_per_block=min(pages, tables.shape[1]),
        num_queries_per_block=whole_rows * max(queries // whole_rows, 1),
    )
    return _rolled(out.reshape(q.shape), -shift)


def _rolled(x: jax.Array, shift: jax.Array) -> jax.Array:
    """Each row of [B, T, ...] by its own shift."""
    rows, tokens = x.shape[:2]
    return x if tokens == 1 else x[jnp.arange(rows)[:, None], (jnp.arange(tokens) - shift[:, None]) % tokens]
