"""Attention in plain XLA, a block at a time. It runs on any device, with any shape."""

import math

import jax
import jax.numpy as jnp

from ripo_jax.models.kernels.xla_packed import MASKED, packed
from ripo_jax.models.products import contract, on_cpu

__all__ = ["PAGES_PER_BLOCK", "packed", "paged"]
PAGES_PER_BLOCK = 4  # A page table's width is a multiple of this.


def paged(q: jax.Array, keys: jax.Array, values: jax.Array, tables: jax.Array, lengths: jax.Array) -> jax.Array:
    """Query t of q [B, T, H, D] sees the first lengths[b, t] >= 1 tokens of pages tables[b], in [K, pages, page, D].

    The blocks of all rows form one list, which is read B at a time with a running softmax. So the cost follows the
    sum of the contexts, and not the longest.
    """
    rows, tokens, _, size = q.shape
    kv_heads, pool, page_size, _ = keys.shape
    span = PAGES_PER_BLOCK * page_size
    blocks = -(-lengths.max(axis=1) // span)
    ends = jnp.cumsum(blocks)
    grouped = jnp.moveaxis(q.reshape(rows, tokens, kv_heads, -1, size), 1, 3)  # [B, K, H/K, T, D]

    def add_blocks(i: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        top, total, mixed = state
        item = i * rows + jnp.arange(rows)
        row = jnp.sum(item[:, None] >= ends[:-1], axis=1)
        block = item - (ends - blocks)[row]  # past the end of the list, it is past the last row's length
        pages = tables.reshape(rows, -1, PAGES_PER_BLOCK).at[row, block].get(mode="clip")
        lines = pages[:, None] + pool * jnp.arange(kv_heads)[:, None]  # in the products' order: nothing is transposed
        k, v = (x.reshape(-1, page_size, size).at[lines].get(mode="clip") for x in (keys, values))
        k, v = (x.reshape(rows, kv_heads, span, size) for x in (k, v))
        visible = (block * span)[:, None, None] + jnp.arange(span) < lengths[row, :, None]
        scores = contract("bkgtd,bksd->bkgts", grouped[row], k) / math.sqrt(size)
        scores = jnp.where(visible[:, None, None], scores, MASKED)
        new_top = top.at[row].max(scores.max(-1, keepdims=True), indices_are_sorted=True)
        weights = jnp.exp(scores - new_top[row])
        decay = jnp.exp(top - new_top)
        parts = (weights.sum(-1, keepdims=True), contract("bkgts,bksd->bkgtd", weights.astype(v.dtype), v))
        sums = (_by_owner(row, part) for part in parts)
        return new_top, decay * total + next(sums), decay * mixed + next(sums)

    zeros = jnp.zeros((*grouped.shape[:-1], 1), jnp.float32)
    start = (zeros + MASKED, zeros, jnp.zeros(grouped.shape, jnp.float32))
    _, total, mixed = jax.lax.fori_loop(0, -(-ends[-1] // rows), add_blocks, start)
    return jnp.moveaxis(mixed / total, 3, 1).reshape(q.shape).astype(q.dtype)


def _by_owner(row: jax.Array, parts: jax.Array) -> jax.Array:
    """Sums them by row. On an accelerator a scatter adds in no fixed order, and a product does."""
    if on_cpu():
        return jnp.zeros_like(parts).at[row].add(parts)
    return contract("ib,i...->b...", jax.nn.one_hot(row, len(row), dtype=jnp.float32), parts)
