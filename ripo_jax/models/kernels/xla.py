"""Attention in plain XLA, a block at a time. It runs on any device, with any shape."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ripo_jax.models.kernels.xla_packed import MASKED, packed
from ripo_jax.models.products import contract, on_cpu

__all__ = ["PAGES_PER_BLOCK", "Siblings", "packed", "paged"]
PAGES_PER_BLOCK = 4  # A page table's width is a multiple of this.


class Siblings(NamedTuple):
    """Sets of rows whose tables begin with the same full pages, which are then read once for a whole set."""

    members: jax.Array  # [N, S] the rows of each set; a smaller set is padded with any row
    pages: jax.Array  # [N] how many they share; 0 in an unused set
    place: jax.Array  # [B] where each row stands in the flattened `members`; N × S if in no set


class _Softmax(NamedTuple):
    """A softmax over the keys read so far."""

    top: jax.Array  # [B, K, H/K, T, 1]
    total: jax.Array  # the same
    mixed: jax.Array  # [B, K, H/K, T, D]

    @classmethod
    def empty(cls, grouped: jax.Array) -> "_Softmax":
        zeros = jnp.zeros((*grouped.shape[:-1], 1), jnp.float32)
        return cls(zeros + MASKED, zeros, jnp.zeros(grouped.shape, jnp.float32))


def paged(
    q: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    tables: jax.Array,
    lengths: jax.Array,
    siblings: Siblings | None = None,
    window: jax.Array | int | None = None,
) -> jax.Array:
    """Query t of row b in q [B, T, H, D] sees the first lengths[b, t] >= 1 tokens of the pages tables[b].

    `keys` and `values` are [K, pages, page size, D]. With `siblings`, every query sees all that its row shares.
    With a `window` it sees only the last so many of its tokens, and a row's first query must be its earliest.
    """
    rows, tokens, _, size = q.shape
    grouped = jnp.moveaxis(q.reshape(rows, tokens, len(keys), -1, size), 1, 3)  # [B, K, H/K, T, D]
    if siblings is None:
        start, first = _Softmax.empty(grouped), jnp.zeros(rows, jnp.int32)
    else:
        if window is not None:  # once a window has left the start behind, each row needs other pages
            is_whole = lengths.max(axis=1)[siblings.members].max(axis=1) <= window
            siblings = siblings._replace(pages=jnp.where(is_whole, siblings.pages, 0))
        start, first = _read_shared(grouped, keys, values, tables, siblings)
    if window is not None:
        first = jnp.maximum(first, (lengths[:, 0] - window) // keys.shape[2])
    done = _read(start, grouped, keys, values, tables, first, lengths, at_once=rows, window=window)
    return jnp.moveaxis(done.mixed / done.total, 3, 1).reshape(q.shape).astype(q.dtype)


def _read_shared(
    grouped: jax.Array, keys: jax.Array, values: jax.Array, tables: jax.Array, siblings: Siblings
) -> tuple[_Softmax, jax.Array]:
    """Each row's softmax over the pages that it shares, and their number. A set reads as one row with more heads."""
    sets, members = siblings.members.shape
    _, kv_heads, group, tokens, size = grouped.shape
    joined = jnp.moveaxis(grouped[siblings.members], 1, 2).reshape(sets, kv_heads, members * group, tokens, size)
    lengths = siblings.pages[:, None] * keys.shape[2]
    first = jnp.zeros(sets, jnp.int32)
    at_once = -(-sets // 2)  # if the sets are full, half of them are unused
    leaders = tables[siblings.members[:, 0]]
    shared = _read(_Softmax.empty(joined), joined, keys, values, leaders, first, lengths, at_once)

    own_set, member = jnp.divmod(siblings.place, members)

    def by_row(x: jax.Array, otherwise: float) -> jax.Array:
        x = x.reshape(sets, kv_heads, members, group, tokens, -1)
        return x.at[own_set, :, member].get(mode="fill", fill_value=otherwise)

    softmax = _Softmax(by_row(shared.top, MASKED), by_row(shared.total, 0), by_row(shared.mixed, 0))
    return softmax, siblings.pages.at[own_set].get(mode="fill", fill_value=0)


def _read(
    start: _Softmax,
    grouped: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    tables: jax.Array,
    first: jax.Array,
    lengths: jax.Array,
    at_once: int,
    window: jax.Array | int | None = None,
) -> _Softmax:
    """Goes on with each row's tokens from its page `first` [B] up to `lengths`.

    The blocks of all rows form one list, which is read `at_once` at a time. So the cost follows the sum of the
    contexts, and not the longest.
    """
    rows = len(grouped)
    kv_heads, pool, page_size, size = keys.shape
    span = PAGES_PER_BLOCK * page_size
    blocks = -(-jnp.maximum(lengths.max(axis=1) - first * page_size, 0) // span)
    ends = jnp.cumsum(blocks)

    def add_blocks(i: jax.Array, before: _Softmax) -> _Softmax:
        item = i * at_once + jnp.arange(at_once)
        row = jnp.sum(item[:, None] >= ends[:-1], axis=1)
        block = item - (ends - blocks)[row]  # past the end of the list, it is past the last row's length
        page = first[row] + block * PAGES_PER_BLOCK
        pages = tables.at[row[:, None], page[:, None] + jnp.arange(PAGES_PER_BLOCK)].get(mode="clip")
        lines = pages[:, None] + pool * jnp.arange(kv_heads)[:, None]  # in the products' order: nothing is transposed
        k, v = (x.reshape(-1, page_size, size).at[lines].get(mode="clip") for x in (keys, values))
        k, v = (x.reshape(at_once, kv_heads, span, size) for x in (k, v))
        position = (page * page_size)[:, None, None] + jnp.arange(span)
        visible = position < lengths[row, :, None]
        if window is not None:
            visible &= position >= lengths[row, :, None] - window
        scores = contract("bkgtd,bksd->bkgts", grouped[row], k) / math.sqrt(size)
        scores = jnp.where(visible[:, None, None], scores, MASKED)
        top = before.top.at[row].max(scores.max(-1, keepdims=True), indices_are_sorted=True)
        weights = jnp.exp(scores - top[row])
        decay = jnp.exp(before.top - top)
        total = _by_owner(row, weights.sum(-1, keepdims=True), rows)
        mixed = _by_owner(row, contract("bkgts,bksd->bkgtd", weights.astype(v.dtype), v), rows)
        return _Softmax(top, decay * before.total + total, decay * before.mixed + mixed)

    return jax.lax.fori_loop(0, -(-ends[-1] // at_once), add_blocks, start)


def _by_owner(row: jax.Array, parts: jax.Array, rows: int) -> jax.Array:
    """Sums them by row. On an accelerator a scatter adds in no fixed order, and a product does."""
    if on_cpu():
        return jnp.zeros((rows, *parts.shape[1:])).at[row].add(parts)
    return contract("ib,i...->b...", jax.nn.one_hot(row, rows, dtype=jnp.float32), parts)
