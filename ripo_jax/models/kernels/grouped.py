"""The grouped product of a mixture of experts: sorted rows, each multiplied by its own expert's matrix.

On a TPU that is `lax.ragged_dot`. On a CPU or a GPU, XLA makes that a dense product of every row with every expert. So
there each expert's rows are padded to whole blocks, and a loop goes through the blocks, a wave of them at a time.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ripo_jax.models import products
from ripo_jax.models.products import contract

_BY_ROWS = jax.lax.RaggedDotDimensionNumbers(
    (([1], [2]), ([], [])), lhs_ragged_dimensions=[0], rhs_group_dimensions=[0]
)


class Blocks(NamedTuple):
    """How the loop is cut."""

    rows: int  # of one block
    wave: int  # blocks at a time


def product(x: jax.Array, matrices: jax.Array, sizes: jax.Array, share: float = 1.0) -> jax.Array:
    """The first sizes[0] rows of x [R, in] times matrices[0].T, and so on. `matrices` is [X, out, in].

    Rows beyond the last group give zeros. The groups usually fill this `share` of the rows.
    """
    if products.on_tpu():
        return ragged(x, matrices, sizes)
    usual = share * len(x) / len(matrices)
    if products.on_cpu():  # half a block is padding, and each block reads its matrix anew
        return in_blocks(Blocks(_power_of_2(usual / 2, 4, 128), wave=1), x, matrices, sizes)
    return in_blocks(Blocks(_power_of_2(usual, 32, 512), wave=min(len(matrices), 32)), x, matrices, sizes)


def ragged(x: jax.Array, matrices: jax.Array, sizes: jax.Array) -> jax.Array:
    # A TPU leaves the rows beyond the last group unwritten, in the result and in the gradient.
    is_used = jnp.arange(len(x))[:, None] < sizes.sum()
    y = jax.lax.ragged_dot_general(jnp.where(is_used, x, 0), matrices, sizes, _BY_ROWS, products.precision(x), x.dtype)
    return jnp.where(is_used, y, 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def in_blocks(blocks: Blocks, x: jax.Array, matrices: jax.Array, sizes: jax.Array) -> jax.Array:
    return _multiplied(blocks, "wbi,woi->wbo", x, matrices, sizes, width=matrices.shape[1])


def _forward(blocks: Blocks, x: jax.Array, matrices: jax.Array, sizes: jax.Array) -> tuple[jax.Array, tuple]:
    return in_blocks(blocks, x, matrices, sizes), (x, matrices, sizes)


def _backward(blocks: Blocks, saved: tuple, d_y: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    """Two loops, so that the second is dropped where the matrices are frozen."""
    x, matrices, sizes = saved
    d_x = _multiplied(blocks, "wbo,woi->wbi", d_y, matrices, sizes, width=x.shape[1])

    def add_wave(i: jax.Array, total: jax.Array) -> jax.Array:
        group, rows = _wave(blocks, sizes, i, len(x))
        new = contract("wob,wbi->woi", _taken(d_y, rows).swapaxes(1, 2), _taken(x, rows))
        if blocks.wave > 1:  # an expert's blocks all write their sum, since a GPU's scatter adds in no fixed order
            new = contract("vw,woi->voi", (group[:, None] == group).astype(jnp.float32), new)
        return total.at[group].set(total[group] + new)

    d_matrices = jax.lax.fori_loop(0, _waves(blocks, sizes), add_wave, jnp.zeros(matrices.shape, jnp.float32))
    return d_x, d_matrices.astype(matrices.dtype), None


in_blocks.defvjp(_forward, _backward)


def _multiplied(
    blocks: Blocks, spec: str, x: jax.Array, matrices: jax.Array, sizes: jax.Array, width: int
) -> jax.Array:
    def write_wave(i: jax.Array, y: jax.Array) -> jax.Array:
        group, rows = _wave(blocks, sizes, i, len(x))
        return y.at[rows].set(contract(spec, _taken(x, rows), matrices[group], x.dtype), mode="drop")

    return jax.lax.fori_loop(0, _waves(blocks, sizes), write_wave, jnp.zeros((len(x), width), x.dtype))


def _waves(blocks: Blocks, sizes: jax.Array) -> jax.Array:
    return -(-jnp.sum(-(-sizes // blocks.rows)) // blocks.wave)


def _wave(blocks: Blocks, sizes: jax.Array, i: jax.Array, nowhere: int) -> tuple[jax.Array, jax.Array]:
    """The group [W] of each block in wave i, and its rows [W, B]. Padding has the row `nowhere`."""
    counts = -(-sizes // blocks.rows)
    ends = jnp.cumsum(counts)
    block = i * blocks.wave + jnp.arange(blocks.wave)
    group = jnp.sum(block[:, None] >= ends[:-1], axis=1)  # blocks after the last are padding of the last group
    offsets = (block - (ends - counts)[group])[:, None] * blocks.rows + jnp.arange(blocks.rows)
    starts = jnp.cumsum(sizes) - sizes
    return group, jnp.where(offsets < sizes[group, None], starts[group, None] + offsets, nowhere)


def _taken(x: jax.Array, rows: jax.Array) -> jax.Array:
    return x.at[rows].get(mode="fill", fill_value=0)


def _power_of_2(near: float, least: int, most: int) -> int:
    return min(max(1 << int(near).bit_length() >> 1, least), most)
