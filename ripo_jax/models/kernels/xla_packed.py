"""Attention over packed rows in plain XLA. It visits only the pairs of blocks in which a query sees a key.

Keys and values are [blocks, B, K, S, D]. Queries are [waves, W, B, K, H/K × S, D]: the W blocks of a wave go
together, each through its own list of key blocks, which gives a CPU's cores enough to share.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from ripo_jax.models.products import contract, on_cpu

MASKED = -1e30
Arrays = tuple[jax.Array, ...]
Pair = tuple[jax.Array, jax.Array]


class _Mask(NamedTuple):
    """Who sees whom. The arrays are [blocks, B, S]."""

    until: jax.Array
    positions: jax.Array | None = None  # in each token's own sequence; only with a window
    window: Any = None  # its size


def packed(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    visible_until: jax.Array,
    block: int = 0,
    wave: int = 0,
    window: jax.Array | int | None = None,
) -> jax.Array:
    """The token at j is seen by those at j <= i < visible_until[b, j]. q is [B, T, H, D], k and v [B, T, K, D].

    With a `window`, a token sees only the last so many of those that it would see.
    """
    rows, length, _, size = q.shape
    kv_heads = k.shape[2]
    # Small blocks fit short answers closely. On an accelerator, a wave's scatter would add in no fixed order.
    usual = (512, 1) if not on_cpu() else (32, 12) if length <= 2048 else (128, 4)
    blocks, block = _even_parts(length, block or usual[0])
    waves, wave = _even_parts(blocks, wave or usual[1])
    blocks = waves * wave
    extra = waves * wave * block - length

    def split(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, ((0, 0), (0, extra), (0, 0), (0, 0))).reshape(rows, blocks, block, kv_heads, -1, size)
        return x.transpose(1, 0, 3, 4, 2, 5).reshape(blocks, rows, kv_heads, -1, size)

    until = jnp.concatenate([visible_until, jnp.tile(length + 1 + jnp.arange(extra), (rows, 1))], axis=1)
    queries = split(q).reshape(waves, wave, rows, kv_heads, -1, size)
    keys, values = split(k), split(v)
    mask = _Mask(until.reshape(rows, blocks, block).swapaxes(0, 1))
    if window is not None:
        positions = jax.vmap(_positions)(until).reshape(rows, blocks, block).swapaxes(0, 1)
        mask = _Mask(mask.until, positions, jnp.asarray(window))
    out = _attend(queries, keys, values, mask)
    out = out.reshape(blocks, rows, kv_heads, -1, block, size).transpose(1, 0, 4, 2, 3, 5)
    return out.reshape(rows, blocks * block, -1, size)[:, :length]


def _positions(until: jax.Array) -> jax.Array:
    """A token's position is the number of earlier ones that are still visible."""
    gone = jnp.cumsum(jnp.zeros_like(until).at[until].add(1, mode="drop"))
    return jnp.arange(len(until)) - gone


def _even_parts(total: int, most: int) -> tuple[int, int]:
    """How many, and their size."""
    count = -(-total // most)
    return count, -(-total // count)


@jax.custom_vjp
def _attend(q: jax.Array, k: jax.Array, v: jax.Array, mask: _Mask) -> jax.Array:
    return _forward(q, k, v, mask)[0]


def _forward(q: jax.Array, k: jax.Array, v: jax.Array, mask: _Mask) -> tuple[jax.Array, tuple]:
    def one_wave(item: Arrays) -> Arrays:
        queries, i, seen, count = item

        def add_keys(n: jax.Array, state: Arrays) -> Arrays:
            top, total, mixed = state
            j = seen[:, n]
            scores = _scores(queries, k[j], mask, i, j)
            new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
            weights = jnp.exp(scores - new_top)
            decay = jnp.exp(top - new_top)
            new = contract("wbkts,wbksd->wbktd", weights.astype(v.dtype), v[j])
            return new_top, decay * total + weights.sum(-1, keepdims=True), decay * mixed + new

        zeros = jnp.zeros((*queries.shape[:-1], 1), jnp.float32)
        start = (zeros + MASKED, zeros, jnp.zeros(queries.shape, jnp.float32))
        top, total, mixed = jax.lax.fori_loop(0, count, add_keys, start)
        return (mixed / total).astype(q.dtype), top + jnp.log(total)

    results = jax.lax.map(one_wave, (q, *_schedule(mask, len(q))))
    out, normaliser = (checkpoint_name(x, "kept") for x in results)
    return out, (q, k, v, mask, out, normaliser)


def _backward(saved: tuple, d_out: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, None]:
    """The keys' and values' gradients are summed as [..., D, S], so that no block of scores is ever transposed."""
    q, k, v, mask, out, normaliser = saved

    def one_wave(sums: Pair, item: Arrays) -> tuple[Pair, jax.Array]:
        queries, d_mixed, normaliser, mean, i, seen, count = item
        by_channel = [x.swapaxes(-1, -2) for x in (queries, d_mixed)]

        def add_keys(n: jax.Array, state: Arrays) -> Arrays:
            d_q, *sums = state
            j = seen[:, n]
            weights = jnp.exp(_scores(queries, k[j], mask, i, j) - normaliser)
            d_scores = weights * (contract("wbktd,wbksd->wbkts", d_mixed, v[j]) - mean) / math.sqrt(q.shape[-1])
            parts = zip(sums, by_channel, (d_scores, weights), strict=True)
            sums = [total.at[j].add(contract("wbkdt,wbkts->wbkds", x, y.astype(x.dtype))) for total, x, y in parts]
            return d_q + contract("wbkts,wbksd->wbktd", d_scores.astype(k.dtype), k[j]), *sums

        d_q, d_k, d_v = jax.lax.fori_loop(0, count, add_keys, (jnp.zeros(queries.shape, jnp.float32), *sums))
        return (d_k, d_v), d_q.astype(q.dtype)

    mean = jnp.sum(out.astype(jnp.float32) * d_out, axis=-1, keepdims=True)
    zeros = jnp.zeros(k.swapaxes(-1, -2).shape, jnp.float32)
    (d_k, d_v), d_q = jax.lax.scan(one_wave, (zeros, zeros), (q, d_out, normaliser, mean, *_schedule(mask, len(q))))
    return d_q, d_k.swapaxes(-1, -2).astype(k.dtype), d_v.swapaxes(-1, -2).astype(v.dtype), None


_attend.defvjp(_forward, _backward)


def _schedule(mask: _Mask, waves: int) -> Arrays:
    """For each wave: its blocks; for each of them all key blocks, with those that it sees first; the most seen."""
    i = jnp.arange(len(mask.until)).reshape(waves, -1, 1)
    seen = (i.ravel() <= i) & (mask.until.max(axis=(1, 2)) > i * mask.until.shape[-1])
    if mask.positions is not None:
        in_window = jax.vmap(_in_window, (1, 1, None))(mask.until, mask.positions, mask.window)
        seen &= in_window.any(axis=0).reshape(seen.shape)
    return i[..., 0], jnp.argsort(~seen, axis=-1), seen.sum(axis=-1).max(axis=1)


def _in_window(until: jax.Array, positions: jax.Array, window: jax.Array) -> jax.Array:
    """For one row, [query blocks, key blocks]: whether the earliest query that could see a key is near the latest."""
    blocks, block = until.shape
    last_query = jnp.clip(until.max(axis=1) - 1 - block * jnp.arange(blocks)[:, None], 0, block - 1)
    earliest = jnp.take_along_axis(jax.lax.cummin(positions, axis=1), last_query, axis=1)
    return earliest - positions.max(axis=1) < window


def _scores(queries: jax.Array, keys: jax.Array, mask: _Mask, i: jax.Array, j: jax.Array) -> jax.Array:
    until = mask.until[j]
    block = until.shape[-1]
    query = i.reshape(-1, 1, 1, 1, 1) * block + jnp.arange(queries.shape[-2])[:, None] % block
    key = j.reshape(-1, 1, 1, 1, 1) * block + jnp.arange(block)
    scores = contract("wbktd,wbksd->wbkts", queries, keys) / math.sqrt(keys.shape[-1])
    visible = (key <= query) & (query < until[:, :, None, None])
    if mask.positions is not None:
        of_queries = jnp.tile(mask.positions[i], queries.shape[-2] // block)[:, :, None, :, None]
        visible &= of_queries - mask.positions[j][:, :, None, None] < mask.window
    return jnp.where(visible, scores, MASKED)
