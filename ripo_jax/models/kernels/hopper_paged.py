"""Paged attention for decoding on Hopper GPUs, in Mosaic GPU.

A thread block reads one part of one row's pages for one key/value head. So the time is that of reading the live
contexts once, and a few long ones still spread over the whole chip. The parts are merged afterwards.
All of a row's queries share that read: they and their heads are the 64 rows of one tensor-core product.
"""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ripo_jax.models.kernels import mosaic
from ripo_jax.models.kernels.mosaic import ROWS, Ref, Softmax

_SLOTS = 2
_FEWEST_PAGES = 4  # in a part; fewer would not repay starting a thread block
_BLOCKS = 2048  # enough that none of them is a large share of the work


def paged(q: jax.Array, keys: jax.Array, values: jax.Array, tables: jax.Array, lengths: jax.Array) -> jax.Array:
    rows, queries, heads, size = q.shape
    kv_heads, _, page_size, _ = keys.shape
    group = heads // kv_heads
    stacked = queries * group  # rows of the tile, query by query
    height = 8 * pl.cdiv(stacked, 8)  # copies move 8 rows at a time
    # With several queries, each row of the tile has a length of its own.
    own_lengths = [_padded(jnp.repeat(lengths, group, axis=1), 1, ROWS)] if queries > 1 else []
    longest = lengths.max(axis=1)
    parts = min(max(_BLOCKS // (rows * kv_heads), 1), 32, pl.cdiv(tables.shape[1], _FEWEST_PAGES))
    pages = -(-longest // page_size)
    share = jnp.maximum(-(-pages // parts), _FEWEST_PAGES)

    def paged_attention(q: Ref, keys: Ref, values: Ref, tables: Ref, longest: Ref, share: Ref, *refs: Ref) -> None:
        if queries > 1:
            lengths = refs[0]
            lengths_tile = refs[-1]
            refs = refs[1:-1]
        out, normaliser, q_tile, key_tiles, value_tiles, normaliser_tile, q_ready, filled = refs
        b, part, k = (jax.lax.axis_index(name) for name in ("row", "part", "head"))
        first = part * share[b]
        remaining = longest[b] - first * page_size
        count = jnp.minimum(jax.lax.div(remaining + page_size - 1, page_size), share[b])

        def fetch(i: jax.Array | int, slot: jax.Array | int) -> None:
            @pl.when(i < count)
            def _() -> None:
                page = tables[b, first + i]
                plgpu.copy_gmem_to_smem(keys.at[k, page], key_tiles.at[slot], filled.at[slot])
                plgpu.copy_gmem_to_smem(values.at[k, page], value_tiles.at[slot], filled.at[slot])

        def add_page(i: jax.Array, state: Softmax) -> Softmax:
            slot = jax.lax.rem(i, _SLOTS)
            plgpu.barrier_wait(filled.at[slot])
            scores = mosaic.product(q_tile, key_tiles.at[slot].T) * mosaic.base2_scale(size)
            key = mosaic.index(scores, 1)
            if queries > 1:
                seen = mosaic.by_row(lengths_tile[...] - (first + i) * page_size, scores)
            else:
                seen = remaining - i * page_size
            scores = jnp.where(key < seen, scores, mosaic.MASKED)
            state = state.add(scores, value_tiles.at[slot])
            fetch(i + _SLOTS, slot)
            return state

        @pl.when(remaining > 0)
        def _() -> None:
            # The tile's other rows hold whatever was there. They never mix with these, and are not stored.
            used = q_tile.at[pl.ds(0, height)]
            plgpu.copy_gmem_to_smem(q.at[b, k], used, q_ready)
            if queries > 1:
                plgpu.copy_gmem_to_smem(lengths.at[b], lengths_tile, q_ready)
            for slot in range(_SLOTS):
                fetch(slot, slot)
            plgpu.barrier_wait(q_ready)
            mixed, normaliser_tile[...] = jax.lax.fori_loop(0, count, add_page, Softmax.empty(size)).result()
            q_tile[...] = mixed.astype(q_tile.dtype)
            mosaic.store((used, out.at[b, part, k]), (normaliser_tile, normaliser.at[b, part, k]))

    grid = (rows, parts, kv_heads)
    by_head = q.reshape(rows, queries, kv_heads, group, size).swapaxes(1, 2).reshape(rows, kv_heads, stacked, size)
    mixed, normaliser = plgpu.kernel(
        paged_attention,
        out_type=(jax.ShapeDtypeStruct((*grid, height, size), q.dtype), jax.ShapeDtypeStruct((*grid, ROWS), "float32")),
        scratch_types=(
            mosaic.tiles(ROWS, size),
            mosaic.tiles(_SLOTS, page_size, size),
            mosaic.tiles(_SLOTS, page_size, size),
            plgpu.SMEM((ROWS,), jnp.float32),
            plgpu.Barrier(num_arrivals=1 + len(own_lengths)),
            plgpu.Barrier(num_arrivals=2, num_barriers=_SLOTS),
            *[plgpu.SMEM((ROWS,), jnp.int32) for _ in own_lengths],
        ),
        grid=grid,
        grid_names=("row", "part", "head"),
        compiler_params=mosaic.PARAMS,
    )(_padded(by_head, 2, height), keys, values, tables, longest, share, *own_lengths)

    if parts == 1:
        merged = mixed[:, 0, :, :stacked]
    else:
        # A part that starts past a query's end was either never written, or holds an average of masked values.
        starts = jnp.arange(parts) * share[:, None] * page_size
        seen = (starts[..., None] < jnp.repeat(lengths, group, axis=1)[:, None])[:, :, None, :, None]
        normaliser = jnp.where(seen, normaliser[..., :stacked, None], mosaic.MASKED)
        weights = jnp.exp2(normaliser - normaliser.max(axis=1, keepdims=True))
        merged = (weights * jnp.where(seen, mixed[..., :stacked, :], 0)).sum(axis=1) / weights.sum(axis=1)
    return merged.reshape(rows, kv_heads, queries, group, size).swapaxes(1, 2).reshape(q.shape).astype(q.dtype)


def _padded(x: jax.Array, axis: int, length: int) -> jax.Array:
    return jnp.pad(x, [(0, length - n if i == axis else 0) for i, n in enumerate(x.shape)])
