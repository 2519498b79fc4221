"""Flash attention over packed rows on Hopper GPUs, in Mosaic GPU.

It reads `visible_until` itself, so a group shares its prompt, and it visits only the blocks in which some query sees
some key. A thread block has two warpgroups that each own 64 tokens, and a third that streams the other side past them.
The gradient takes two kernels, one for queries and one for keys and values, so it needs no atomics and is repeatable.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ripo_jax.models.kernels import mosaic
from ripo_jax.models.kernels.mosaic import ROWS, Ref, Ring, Softmax, by_column, by_row, product

_OWNERS = 2
BLOCK = _OWNERS * ROWS  # a row's length must be a multiple of this
_SLOTS = 2


def packed(
    q: jax.Array, k: jax.Array, v: jax.Array, visible_until: jax.Array, window: jax.Array | int | None = None
) -> jax.Array:
    """A `window` is only for rows in which no prompt is shared. There it just ends a token's visibility sooner."""
    if window is not None:
        visible_until = jnp.minimum(visible_until, jnp.arange(q.shape[1]) + window)
    return _attend(q, k, v, visible_until)


@jax.custom_vjp
def _attend(q: jax.Array, k: jax.Array, v: jax.Array, until: jax.Array) -> jax.Array:
    return _forward(q, k, v, until)[0]


def _forward(q: jax.Array, k: jax.Array, v: jax.Array, until: jax.Array) -> tuple[jax.Array, Any]:
    rows, length, heads, size = q.shape

    def attention_forward(q: Ref, k: Ref, v: Ref, until: Ref, order: Ref, counts: Ref, *refs: Ref) -> None:
        out, normaliser, q_tiles, normaliser_tiles, ready, *streamed = refs
        keys = _Keys(k, v, until, order, counts, heads, *streamed)

        def compute(own: jax.Array) -> None:
            b = keys.b
            h = keys.h
            tokens = pl.ds(keys.start + own * ROWS, ROWS)
            q_tile = q_tiles.at[own]
            _load(ready.at[own], (q.at[b, tokens, h], q_tile))

            def step(i: jax.Array, slot: jax.Array, state: Softmax) -> Softmax:
                return state.add(keys.scores(q_tile, own, i, slot), keys.value_tiles.at[slot])

            mixed, normaliser_tiles[own] = keys.ring.read(step, Softmax.empty(size)).result()
            q_tile[...] = mixed.astype(q_tile.dtype)
            mosaic.store((q_tile, out.at[b, tokens, h]), (normaliser_tiles.at[own], normaliser.at[b, h, tokens]))

        _roles(compute, keys.stream)

    out_type = (jax.ShapeDtypeStruct(q.shape, q.dtype), jax.ShapeDtypeStruct((rows, heads, length), jnp.float32))
    scratch = (mosaic.tiles(_OWNERS, ROWS, size), _vectors(_OWNERS), _ready(1), *_Keys.scratch(BLOCK, size))
    results = _launch(attention_forward, q, out_type, scratch)(q, k, v, until, *_key_blocks(until, BLOCK))
    # Without the barrier XLA runs the kernel a second time, to write its results straight to where they are kept.
    out, normaliser = (checkpoint_name(x, "kept") for x in jax.lax.optimization_barrier(results))
    return out, (q, k, v, until, out, normaliser)


def _backward(saved: Any, d_out: jax.Array) -> tuple[Any, ...]:
    q, k, v, until, out, normaliser = saved
    # With weights p, the scores' cotangent is p · (d_p − Σ p·d_p), and that sum is also Σ out·d_out.
    centre = jnp.swapaxes((out.astype(jnp.float32) * d_out).sum(-1), 1, 2)
    inputs = (q, k, v, until, d_out, normaliser, centre)
    return _query_gradient(*inputs), *_key_value_gradient(*inputs), None


_attend.defvjp(_forward, _backward)


def _query_gradient(q: jax.Array, k: jax.Array, v: jax.Array, until: jax.Array, *rest: jax.Array) -> jax.Array:
    heads, size = q.shape[2:]

    def attention_dq(q: Ref, k: Ref, v: Ref, until: Ref, order: Ref, counts: Ref, *refs: Ref) -> None:
        d_out, normaliser, centre, d_q, q_tiles, d_out_tiles, normaliser_tiles, centre_tiles, ready, *streamed = refs
        keys = _Keys(k, v, until, order, counts, heads, *streamed)

        def compute(own: jax.Array) -> None:
            b = keys.b
            h = keys.h
            tokens = pl.ds(keys.start + own * ROWS, ROWS)
            q_tile = q_tiles.at[own]
            d_out_tile = d_out_tiles.at[own]
            _load(
                ready.at[own],
                (q.at[b, tokens, h], q_tile),
                (d_out.at[b, tokens, h], d_out_tile),
                (normaliser.at[b, h, tokens], normaliser_tiles.at[own]),
                (centre.at[b, h, tokens], centre_tiles.at[own]),
            )
            norm = normaliser_tiles[own]
            mean = centre_tiles[own]

            def accumulate(total: Ref) -> jax.Array:
                def step(i: jax.Array, slot: jax.Array, _: None) -> None:
                    scores = keys.scores(q_tile, own, i, slot)
                    weights = jnp.exp2(scores - by_row(norm, scores))
                    d_scores = weights * (product(d_out_tile, keys.value_tiles.at[slot].T) - by_row(mean, scores))
                    plgpu.wgmma(total, d_scores.astype(q_tile.dtype), keys.key_tiles.at[slot])
                    plgpu.wgmma_wait(0)

                keys.ring.read(step, None)
                return total[...]

            total = pl.run_scoped(accumulate, plgpu.ACC((ROWS, size), jnp.float32))
            q_tile[...] = (total * (1 / math.sqrt(size))).astype(q_tile.dtype)
            mosaic.store((q_tile, d_q.at[b, tokens, h]))

        _roles(compute, keys.stream)

    owned = (*[mosaic.tiles(_OWNERS, ROWS, size)] * 2, *[_vectors(_OWNERS)] * 2, _ready(4))
    kernel = _launch(attention_dq, q, jax.ShapeDtypeStruct(q.shape, q.dtype), (*owned, *_Keys.scratch(ROWS, size)))
    return kernel(q, k, v, until, *_key_blocks(until, ROWS), *rest)


def _key_value_gradient(q: jax.Array, k: jax.Array, v: jax.Array, until: jax.Array, *rest: jax.Array) -> Any:
    """Here the keys stay and the queries of all their heads stream past, so every matrix is transposed."""
    group = q.shape[2] // k.shape[2]
    size = q.shape[3]

    def attention_dkv(q: Ref, k: Ref, v: Ref, until: Ref, ends: Ref, *refs: Ref) -> None:
        d_out, normaliser, centre, d_k, d_v, key_tiles, value_tiles, until_tiles, ready, *streamed = refs
        q_tiles, d_out_tiles, normaliser_tiles, centre_tiles, filled, emptied = streamed
        b, block, head = map(jax.lax.axis_index, _GRID)
        ring = Ring(filled, emptied, group * jax.lax.div(ends[b, block] - block * BLOCK + ROWS - 1, ROWS))

        def first_query(i: jax.Array) -> jax.Array:
            return block * BLOCK + jax.lax.div(i, group) * ROWS

        def copies(i: jax.Array, slot: jax.Array) -> list[tuple[Ref, Ref]]:
            tokens = pl.ds(first_query(i), ROWS)
            h = head * group + jax.lax.rem(i, group)
            return [
                (q.at[b, tokens, h], q_tiles.at[slot]),
                (d_out.at[b, tokens, h], d_out_tiles.at[slot]),
                (normaliser.at[b, h, tokens], normaliser_tiles.at[slot]),
                (centre.at[b, h, tokens], centre_tiles.at[slot]),
            ]

        def compute(own: jax.Array) -> None:
            start = block * BLOCK + own * ROWS
            tokens = pl.ds(start, ROWS)
            key_tile = key_tiles.at[own]
            value_tile = value_tiles.at[own]
            _load(
                ready.at[own],
                (k.at[b, tokens, head], key_tile),
                (v.at[b, tokens, head], value_tile),
                (until.at[b, tokens], until_tiles.at[own]),
            )
            limits = until_tiles[own]

            def accumulate(for_keys: Ref, for_values: Ref) -> None:
                def step(i: jax.Array, slot: jax.Array, _: None) -> None:
                    scores = product(key_tile, q_tiles.at[slot].T) * mosaic.base2_scale(size)
                    key = mosaic.index(scores, 0)
                    query = mosaic.index(scores, 1)
                    causal = key + (start - first_query(i)) <= query
                    visible = causal & (query < by_row(limits - first_query(i), scores))
                    scores = jnp.where(visible, scores, mosaic.MASKED)
                    weights = jnp.exp2(scores - by_column(normaliser_tiles[slot], scores))
                    plgpu.wgmma(for_values, weights.astype(key_tile.dtype), d_out_tiles.at[slot])
                    d_weights = product(value_tile, d_out_tiles.at[slot].T)
                    d_scores = weights * (d_weights - by_column(centre_tiles[slot], scores))
                    plgpu.wgmma(for_keys, d_scores.astype(key_tile.dtype), q_tiles.at[slot])
                    plgpu.wgmma_wait(0)

                ring.read(step, None)
                key_tile[...] = (for_keys[...] * (1 / math.sqrt(size))).astype(key_tile.dtype)
                value_tile[...] = for_values[...].astype(value_tile.dtype)

            pl.run_scoped(accumulate, *[plgpu.ACC((ROWS, size), jnp.float32)] * 2)
            mosaic.store((key_tile, d_k.at[b, tokens, head]), (value_tile, d_v.at[b, tokens, head]))

        _roles(compute, lambda: ring.write(copies))

    slots = 2 * _SLOTS
    owned = (*[mosaic.tiles(_OWNERS, ROWS, size)] * 2, plgpu.SMEM((_OWNERS, ROWS), jnp.int32), _ready(3))
    streamed = (*[mosaic.tiles(slots, ROWS, size)] * 2, *[_vectors(slots)] * 2, *Ring.barriers(slots, 4, _OWNERS))
    kernel = _launch(attention_dkv, k, [jax.ShapeDtypeStruct(k.shape, k.dtype)] * 2, (*owned, *streamed))
    return kernel(q, k, v, until, until.reshape(len(q), -1, BLOCK).max(-1), *rest)


class _Keys:
    """The keys and values that one block of one head's queries sees, as they stream past."""

    def __init__(self, k: Ref, v: Ref, until: Ref, order: Ref, counts: Ref, heads: int, *scratch: Ref) -> None:
        self.key_tiles, self.value_tiles, self._until_tiles, filled, emptied = scratch
        self._k = k
        self._v = v
        self._until = until
        self._order = order
        self.b, block, self.h = map(jax.lax.axis_index, _GRID)
        self._block = counts.shape[1] - 1 - block  # late queries see the most, so they start first
        self.start = self._block * BLOCK
        self._width = self.key_tiles.shape[1]
        self._head = jax.lax.div(self.h, heads // k.shape[2])
        self.ring = Ring(filled, emptied, counts[self.b, self._block])

    @staticmethod
    def scratch(width: int, size: int) -> tuple[Any, ...]:
        slots = _SLOTS * BLOCK // width
        tiles = mosaic.tiles(slots, width, size)
        return tiles, tiles, plgpu.SMEM((slots, width), jnp.int32), *Ring.barriers(slots, 3, _OWNERS)

    def _first_key(self, i: jax.Array) -> jax.Array:
        return self._order[self.b, self._block, i] * self._width

    def stream(self) -> None:
        def copies(i: jax.Array, slot: jax.Array) -> list[tuple[Ref, Ref]]:
            tokens = pl.ds(self._first_key(i), self._width)
            return [
                (self._k.at[self.b, tokens, self._head], self.key_tiles.at[slot]),
                (self._v.at[self.b, tokens, self._head], self.value_tiles.at[slot]),
                (self._until.at[self.b, tokens], self._until_tiles.at[slot]),
            ]

        self.ring.write(copies)

    def scores(self, q_tile: Ref, own: jax.Array, i: jax.Array, slot: jax.Array) -> jax.Array:
        start = self.start + own * ROWS
        first_key = self._first_key(i)
        scores = product(q_tile, self.key_tiles.at[slot].T) * mosaic.base2_scale(q_tile.shape[1])
        query = mosaic.index(scores, 0) + start
        key = mosaic.index(scores, 1)
        visible = (key <= query - first_key) & (query < by_column(self._until_tiles[slot], scores))
        return jnp.where(visible, scores, mosaic.MASKED)


def _key_blocks(until: jax.Array, width: int) -> tuple[jax.Array, jax.Array]:
    """For each block of queries, the blocks of `width` keys that it sees, and how many those are."""
    rows, length = until.shape
    first_query = jnp.arange(0, length, BLOCK)[:, None]
    first_key = jnp.arange(0, length, width)
    seen = (first_key < first_query + BLOCK) & (first_query < until.reshape(rows, 1, -1, width).max(-1))
    return jnp.argsort(~seen, stable=True).astype(jnp.int32), seen.sum(-1, dtype=jnp.int32)


_GRID = ("row", "block", "head")


def _launch(body: Callable[..., None], owned: jax.Array, out_type: Any, scratch: tuple[Any, ...]) -> Any:
    rows, length, heads, _ = owned.shape
    return plgpu.kernel(
        body,
        out_type=out_type,
        scratch_types=scratch,
        grid=(rows, length // BLOCK, heads),
        grid_names=_GRID,
        num_threads=_OWNERS + 1,
        thread_name="warpgroup",
        compiler_params=mosaic.PARAMS,
    )


def _roles(compute: Callable[[jax.Array], None], stream: Callable[[], None]) -> None:
    own = jax.lax.axis_index("warpgroup")

    @pl.when(own < _OWNERS)
    def _() -> None:
        plgpu.set_max_registers(232, action="increase")
        compute(own)

    @pl.when(own == _OWNERS)
    def _() -> None:
        plgpu.set_max_registers(40, action="decrease")
        stream()


def _load(ready: Ref, *copies: tuple[Ref, Ref]) -> None:
    for source, destination in copies:
        plgpu.copy_gmem_to_smem(source, destination, ready)
    plgpu.barrier_wait(ready)


def _vectors(count: int) -> Any:
    return plgpu.SMEM((count, ROWS), jnp.float32)


def _ready(copies: int) -> Any:
    return plgpu.Barrier(num_arrivals=copies, num_barriers=_OWNERS)
