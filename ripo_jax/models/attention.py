"""Attention in plain XLA: over packed rows for training, and over a paged cache for sampling."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ripo_jax.models.products import contract
from ripo_jax.models.transformer import Attend

_MASKED = -1e30
PAGES_PER_BLOCK = 4  # A page table's width is a multiple of this.


class Cache(NamedTuple):
    keys: jax.Array  # [layers, pages, page size, K, D]
    values: jax.Array  # the same


def packed(visible_until: jax.Array, block: int = 512) -> Attend:
    """Causal attention where the token at index j is seen by those at j <= i < visible_until[b, j].

    A prompt stays visible to the end of the answers that follow it, and an answer only to its own end. So several
    answers share one prompt, and several prompts one row. Queries go `block` at a time, so memory is linear in T.
    """
    length = visible_until.shape[1]
    blocks = -(-length // block)
    block = -(-length // blocks)

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, cache: None, _: jax.Array) -> tuple[jax.Array, None]:
        def one_block(queries: jax.Array, start: jax.Array | int) -> jax.Array:
            i = start + jnp.arange(block)[:, None]
            visible = (jnp.arange(length) <= i) & (i < visible_until[:, None, :])
            weights = jax.nn.softmax(_scores(queries, k, visible), axis=-1)
            return _by_token(_mix(weights, v)).astype(q.dtype)

        if blocks == 1:
            return one_block(q, 0), cache
        padded = jnp.pad(q, ((0, 0), (0, blocks * block - length), (0, 0), (0, 0)))
        pieces = jnp.moveaxis(padded.reshape(len(q), blocks, block, *q.shape[2:]), 1, 0)
        out = jax.lax.map(lambda item: jax.checkpoint(one_block)(*item), (pieces, block * jnp.arange(blocks)))
        return jnp.moveaxis(out, 0, 1).reshape(padded.shape)[:, :length], cache

    return attend


def paged(tables: jax.Array, positions: jax.Array, live: jax.Array) -> Attend:
    """Stores the new keys and values, then attends to each row's pages up to each token's position.

    `tables` [B, W] lists each row's pages; `positions` and `live` are [B, T]. Tokens that are not live go to page 0,
    which no sequence owns. Rows may be pieces of one sequence, since all are stored before any is read. The pages are
    read a block at a time with a running softmax, as far as the longest live context and no further.
    """
    positions = jnp.where(live, positions, 0)

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, cache: Cache, layer: jax.Array) -> tuple[jax.Array, Cache]:
        page_size = cache.keys.shape[2]
        span = PAGES_PER_BLOCK * page_size
        page = jnp.where(live, jnp.take_along_axis(tables, positions // page_size, axis=1), 0)
        where = (layer, page, positions % page_size)
        cache = Cache(cache.keys.at[where].set(k), cache.values.at[where].set(v))

        def add_block(block: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            top, total, mixed = state
            pages = jax.lax.dynamic_slice_in_dim(tables, block * PAGES_PER_BLOCK, PAGES_PER_BLOCK, axis=1)
            keys, values = (x[layer, pages].reshape(len(q), span, *k.shape[2:]) for x in cache)
            scores = _scores(q, keys, block * span + jnp.arange(span) <= positions[..., None])
            new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_top), jnp.exp(top - new_top)
            return new_top, decay * total + weights.sum(-1, keepdims=True), decay * mixed + _mix(weights, values)

        rows, tokens, heads, size = q.shape
        shape = (rows, k.shape[2], heads // k.shape[2], tokens)
        zeros = jnp.zeros((*shape, 1), jnp.float32)
        start = (zeros + _MASKED, zeros, jnp.zeros((*shape, size), jnp.float32))
        _, total, mixed = jax.lax.fori_loop(0, positions.max() // span + 1, add_block, start)
        return _by_token(mixed / total).astype(q.dtype), cache

    return attend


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
