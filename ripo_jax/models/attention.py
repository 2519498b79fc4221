"""Attention as the transformer calls it: over packed rows for training, and over a paged cache for sampling.

Heads and rows are independent, so each device runs a kernel on its own share of them.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from ripo_jax.cluster import sharding
from ripo_jax.models.backends import XLA, Backend
from ripo_jax.models.kernels.xla import Siblings
from ripo_jax.models.transformer import Attend


class Cache(NamedTuple):
    """The keys and values of the sampler's sequences, in pages."""

    keys: jax.Array  # [K, layers, pages, page size, D], where K is `spread_kv_heads`
    values: jax.Array  # the same


def spread_kv_heads(heads: int, kv_heads: int, devices: int) -> int:
    """The key/value heads that there are once each of the `devices` has those that its query heads need."""
    return kv_heads if heads % devices else math.lcm(kv_heads, devices)


def packed(visible_until: jax.Array, backend: Backend = XLA) -> Attend:
    """Causal attention where the token at index j is seen by those at j <= i < visible_until[b, j].

    A prompt stays visible to the end of the answers that follow it, and an answer only to its own end. So several
    answers can share one prompt, and several prompts one row.
    """

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, cache: None, _: jax.Array) -> tuple[jax.Array, None]:
        k, v = _spread(q, k, v)
        by_head = _spec(q, "rows", None, "heads", None)
        by_row = _spec(visible_until, "rows", None)
        kernel = _per_device(backend.kernel("packed"), (by_head, by_head, by_head, by_row), by_head)
        return kernel(q, k, v, visible_until), cache

    return attend


def paged(
    tables: jax.Array, positions: jax.Array, live: jax.Array, backend: Backend = XLA, siblings: Siblings | None = None
) -> Attend:
    """Stores the new keys and values, then attends to each row's pages up to each token's position.

    `tables` [B, W] lists each row's pages; `positions` and `live` are [B, T]. Tokens that are not live go to page 0,
    which no sequence owns. Rows may be pieces of one sequence, since all are stored before any is read. A row's live
    tokens come first, at consecutive positions. XLA serves where T is more than the back end's `most_queries`.
    """
    positions = jnp.where(live, positions, 0)

    def on_device(q: jax.Array, new: Cache, cache: Cache, where: tuple[Any, ...]) -> tuple[jax.Array, Cache]:
        tables, positions, live, siblings, layer = where
        kv_heads, layers, pages, page_size, size = cache.keys.shape
        # Layers are folded into pages, so that no layer's part of the cache is ever sliced out.
        page = layer * pages + jnp.where(live, jnp.take_along_axis(tables, positions // page_size, axis=1), 0)
        lines = (page[..., None] + jnp.arange(kv_heads) * layers * pages) * page_size + positions[..., None] % page_size
        stored = [old.reshape(-1, size).at[lines].set(x) for old, x in zip(cache, new, strict=True)]
        keys, values = (x.reshape(kv_heads, -1, page_size, size) for x in stored)
        serving = backend if q.shape[1] <= backend.most_queries(q.shape[2] // kv_heads) else XLA
        kernel = (
            functools.partial(XLA.kernel("paged"), siblings=siblings) if serving == XLA else serving.kernel("paged")
        )
        out = kernel(q, keys, values, layer * pages + tables, positions + 1)
        return out, Cache(*(x.reshape(cache.keys.shape) for x in stored))

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, cache: Cache, layer: jax.Array) -> tuple[jax.Array, Cache]:
        by_head = _spec(q, None, None, "heads", None)
        stored = PartitionSpec(by_head[2])
        kernel = _per_device(on_device, (by_head, by_head, stored, PartitionSpec()), (by_head, stored))
        return kernel(q, Cache(*_spread(q, k, v)), cache, (tables, positions, live, siblings, layer))

    return attend


def _spread(q: jax.Array, k: jax.Array, v: jax.Array) -> list[jax.Array]:
    mesh = jax.sharding.get_abstract_mesh()
    devices = 1 if mesh.empty else sharding.ways(mesh, "heads")
    copies = spread_kv_heads(q.shape[2], k.shape[2], devices) // k.shape[2]
    return [jnp.repeat(x, copies, axis=2) for x in (k, v)]


def _spec(x: jax.Array, *axes: str | None) -> PartitionSpec:
    mesh = jax.sharding.get_abstract_mesh()
    return PartitionSpec(*[None] * x.ndim) if mesh.empty else sharding.spec(mesh, axes, x.shape)


def _per_device(function: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or mesh.size == 1:
        return function
    return jax.shard_map(function, in_specs=inputs, out_specs=outputs, axis_names={*mesh.auto_axes}, check_vma=False)
