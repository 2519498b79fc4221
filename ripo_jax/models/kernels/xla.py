"""Attention in plain XLA, a block at a time. It runs on any device, with any shape."""

import math

import jax
import jax.numpy as jnp

from ripo_jax.models.products import contract

_MASKED = -1e30
PAGES_PER_BLOCK = 4  # A page table's width is a multiple of this.


def packed(q: jax.Array, k: jax.Array, v: jax.Array, visible_until: jax.Array, block: int = 512) -> jax.Array:
    """The token at index j is seen by those at j <= i < visible_until[b, j]. q is [B, T, H, D], k and v [B, T, K, D].

    Queries go `block` at a time, so memory is linear in T.
    """
    length = visible_until.shape[1]
    blocks = -(-length // block)
    block = -(-length // blocks)

    def one_block(queries: jax.Array, start: jax.Array | int) -> jax.Array:
        i = start + jnp.arange(block)[:, None]
        visible = (jnp.arange(length) <= i) & (i < visible_until[:, None, :])
        weights = jax.nn.softmax(_scores(queries, k, visible), axis=-1)
        return _by_token(_mix(weights, v)).astype(q.dtype)

    if blocks == 1:
        return one_block(q, 0)
    padded = jnp.pad(q, ((0, 0), (0, blocks * block - length), (0, 0), (0, 0)))
    pieces = jnp.moveaxis(padded.reshape(len(q), blocks, block, *q.shape[2:]), 1, 0)
    out = jax.lax.map(lambda item: jax.checkpoint(one_block)(*item), (pieces, block * jnp.arange(blocks)))
    return jnp.moveaxis(out, 0, 1).reshape(padded.shape)[:, :length]


def paged(q: jax.Array, keys: jax.Array, values: jax.Array, tables: jax.Array, lengths: jax.Array) -> jax.Array:
    """Row b of q [B, H, D] sees the first lengths[b] >= 1 tokens of its pages tables[b], in [K, pages, page, D]."""
    return paged_tokens(q[:, None], keys, values, tables, lengths[:, None])[:, 0]


def paged_tokens(q: jax.Array, keys: jax.Array, values: jax.Array, tables: jax.Array, lengths: jax.Array) -> jax.Array:
    """The same for several tokens a row: q [B, T, H, D] and lengths [B, T].

    The blocks of all rows form one list, which is read B at a time with a running softmax. So the cost follows the
    sum of the contexts, and not the longest.
    """
    rows, tokens, heads, size = q.shape
    span = PAGES_PER_BLOCK * keys.shape[2]
    blocks = -(-lengths.max(axis=1) // span)
    ends = jnp.cumsum(blocks)

    def add_blocks(i: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        top, total, mixed = state
        item = i * rows + jnp.arange(rows)
        row = jnp.sum(item[:, None] >= ends[:-1], axis=1)
        block = item - (ends - blocks)[row]  # past the end of the list, it is past the last row's length
        pages = tables.reshape(rows, -1, PAGES_PER_BLOCK).at[row, block].get(mode="clip")
        k, v = (jnp.moveaxis(x[:, pages].reshape(-1, rows, span, size), 0, 2) for x in (keys, values))
        scores = _scores(q[row], k, (block * span)[:, None, None] + jnp.arange(span) < lengths[row, :, None])
        new_top = top.at[row].max(scores.max(-1, keepdims=True), indices_are_sorted=True)
        weights, decay = jnp.exp(scores - new_top[row]), jnp.exp(top - new_top)
        owner = jax.nn.one_hot(row, rows, dtype=jnp.float32)  # a product adds in a fixed order, and a scatter may not
        sums = (contract("ib,i...->b...", owner, x) for x in (weights.sum(-1, keepdims=True), _mix(weights, v)))
        return new_top, decay * total + next(sums), decay * mixed + next(sums)

    shape = (rows, len(keys), heads // len(keys), tokens)
    zeros = jnp.zeros((*shape, 1), jnp.float32)
    start = (zeros + _MASKED, zeros, jnp.zeros((*shape, size), jnp.float32))
    _, total, mixed = jax.lax.fori_loop(0, -(-ends[-1] // rows), add_blocks, start)
    return _by_token(mixed / total).astype(q.dtype)


def _scores(q: jax.Array, k: jax.Array, visible: jax.Array) -> jax.Array:
    """Float32 [B, K, H/K, T, S], for q [B, T, H, D], k [B, S, K, D] and visible [B, T, S]."""
    grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3])
    scores = contract("btkgd,bskd->bkgts", grouped, k) / math.sqrt(q.shape[3])
    return jnp.where(visible[:, None, None], scores, _MASKED)


def _mix(weights: jax.Array, v: jax.Array) -> jax.Array:
    return contract("bkgts,bskd->bkgtd", weights.astype(v.dtype), v)


def _by_token(x: jax.Array) -> jax.Array:
    """[B, K, H/K, T, D] to [B, T, H, D]."""
    return jnp.moveaxis(x, 3, 1).reshape(x.shape[0], x.shape[3], -1, x.shape[4])
