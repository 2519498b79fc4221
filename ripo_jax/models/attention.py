"""Attention as the transformer calls it: over packed rows for training, and over a paged cache for sampling.

Heads and rows are independent, so each device runs a kernel on its own share of them.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from ripo_jax.cluster import sharding
from ripo_jax.models.backends import TPU_RAGGED, XLA, Backend
from ripo_jax.models.kernels.xla import Siblings
from ripo_jax.models.kv_cache import Cache, InterleavedCache, spread_kv_heads
from ripo_jax.models.transformer import Attend, Window

_ENDLESS = 2**30


def packed(visible_until: jax.Array, backend: Backend = XLA) -> Attend:
    """Causal attention where the token at index j is seen by those at j <= i < visible_until[b, j].

    A prompt stays visible to the end of the answers that follow it, and an answer only to its own end. So several
    answers can share one prompt, and several prompts one row. In a windowed layer a token sees only the last of those.
    """

    def attend(
        q: jax.Array, k: jax.Array, v: jax.Array, cache: None, _: jax.Array, window: Window | None
    ) -> tuple[jax.Array, None]:
        by_head = sharding.current_spec(q.shape, "rows", None, "heads", None)
        by_row = sharding.current_spec(visible_until.shape, "rows", None)
        inputs = (q, *_spread(q, k, v), visible_until)
        specs = (by_head, by_head, by_head, by_row)
        kernel = backend.kernel("packed")

        def with_settings(**settings: int) -> jax.Array:
            return sharding.per_device(functools.partial(kernel, **settings), specs, by_head)(*inputs)

        if window is None or window.size >= q.shape[1]:
            return with_settings(), cache
        if backend.windows == "compiled":
            return jax.lax.cond(window.applies, lambda: with_settings(window=window.size), with_settings), cache
        if backend.windows == "no" or (backend.windows == "unshared" and backend.shares_prompts):
            raise ValueError(f"{backend.name} cannot keep a window in these rows.")
        windowed = sharding.per_device(lambda n, *x: kernel(*x, window=n), (PartitionSpec(), *specs), by_head)
        return windowed(_limit(window), *inputs), cache

    return attend


def paged(
    tables: jax.Array, positions: jax.Array, live: jax.Array, backend: Backend = XLA, siblings: Siblings | None = None
) -> Attend:
    """Stores the new keys and values, then attends to each row's pages up to each token's position.

    `tables` [B, W] lists each row's pages; `positions` and `live` are [B, T]. Tokens that are not live go to page 0,
    which no sequence owns. Rows may be pieces of one sequence, since all are stored before any is read. A row's live
    tokens come first, at consecutive positions.
    """
    positions = jnp.where(live, positions, 0)

    def on_device(qkv: Sequence[jax.Array], cache: Cache, where: Sequence[Any]) -> tuple[jax.Array, Cache]:
        q, k, v = qkv
        tables, positions, live, siblings, layer, limit = where
        pages, page_size = cache[0].shape[2:4]
        page = layer * pages + jnp.where(live, jnp.take_along_axis(tables, positions // page_size, axis=1), 0)
        cache = cache.stored(page * page_size + positions % page_size, k, v)
        serving = _serving(backend, cache, queries=q.shape[1], group=q.shape[2] // k.shape[2])
        kernel = serving.kernel("paged")
        if serving == XLA:
            kernel = functools.partial(kernel, siblings=siblings, window=limit)
        elif limit is not None:
            raise ValueError(f"{serving.name} cannot keep a window.")
        return kernel(q, *cache.pool(), layer * pages + tables, positions + 1), cache

    def attend(
        q: jax.Array, k: jax.Array, v: jax.Array, cache: Cache, layer: jax.Array, window: Window | None
    ) -> tuple[jax.Array, Cache]:
        by_head = sharding.current_spec(q.shape, None, None, "heads", None)
        stored = PartitionSpec(by_head[2])
        kernel = sharding.per_device(on_device, (by_head, stored, PartitionSpec()), (by_head, stored))
        limit = None if window is None else _limit(window)
        return kernel((q, *_spread(q, k, v)), cache, (tables, positions, live, siblings, layer, limit))

    return attend


def _serving(backend: Backend, cache: Cache, queries: int, group: int) -> Backend:
    """The given back end if it can, and else one that takes any number of queries on this layout."""
    if isinstance(cache, InterleavedCache):
        return backend if backend.interleaved else TPU_RAGGED
    return backend if queries <= backend.most_queries(group) else XLA


def _spread(q: jax.Array, k: jax.Array, v: jax.Array) -> list[jax.Array]:
    copies = spread_kv_heads(q.shape[2], k.shape[2], sharding.current_ways("heads")) // k.shape[2]
    return [jnp.repeat(x, copies, axis=2) for x in (k, v)]


def _limit(window: Window) -> jax.Array:
    """The window's size as a value, which in a full layer is more than any context."""
    return jnp.where(window.applies, window.size, _ENDLESS)
