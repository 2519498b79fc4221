"""Checksums of a checkpoint's arrays. orbax keeps none, and reads a part that is missing as zeros."""

import math
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_ON_THE_HOST = ("objective", "carried")  # the other items are sharded, and hold numbers of up to 32 bits
_STEP = 0x9E3779B1  # from one place to the next


def of_item(item: str, tree: Any) -> dict[str, int]:
    """For each array, by its path. Every host calls it, unless the arrays are NumPy's."""
    one = _crc if item in _ON_THE_HOST else _of_numbers
    sums = {
        jax.tree_util.keystr(path, simple=True, separator="/"): one(x) for path, x in jax.tree.leaves_with_path(tree)
    }
    return {name: int(value) for name, value in jax.device_get(sums).items()}


def _crc(x: Any) -> int:
    return zlib.crc32(np.asarray(x).tobytes())


def _of_numbers(x: Any) -> Any:
    """A stack in this process's memory is summed a layer at a time, since summing takes two more copies."""
    if not isinstance(x, np.ndarray) or x.ndim < 3:
        return _mixed_sum(x)
    offsets = (np.uint32(i * x[0].size * _STEP % 2**32) for i in range(len(x)))
    return sum(int(_mixed_sum(layer, offset)) for layer, offset in zip(x, offsets, strict=True)) % 2**32


@jax.jit
def _mixed_sum(x: jax.Array, offset: Any = 0) -> jax.Array:
    """Σ hash(bits, place) mod 2³². A sum is the same on any mesh, and each device reads only its own part."""
    h = x.view(f"uint{8 * x.dtype.itemsize}").astype(jnp.uint32) + offset
    for axis in range(x.ndim):
        step = math.prod(x.shape[axis + 1 :]) * _STEP % 2**32
        h += jax.lax.broadcasted_iota(jnp.uint32, x.shape, axis) * np.uint32(step)
    for factor in (0x85EBCA6B, 0xC2B2AE35):
        h = (h ^ (h >> 16)) * np.uint32(factor)
    return jnp.sum(h ^ (h >> 16), dtype=jnp.uint32)
