"""The keys and values of the sampler's sequences, in pages, laid out as the decoding kernel reads them.

In both layouts the first axis is cut between a replica's devices, the second is of layers and the third of pages. A
kernel gets a device's whole part as its pool, with the layers folded into the pages, so nothing is ever sliced out.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ripo_jax.models.backends import Backend


class SplitCache(NamedTuple):
    """Each head's keys in one array, and its values in another."""

    keys: jax.Array  # [K, layers, pages, page size, D], where K is `spread_kv_heads`
    values: jax.Array  # the same

    @property
    def dtype(self) -> jnp.dtype:
        return self.keys.dtype

    def pool(self) -> tuple[jax.Array, ...]:
        """Two of [K, layers × pages, page size, D]."""
        return tuple(x.reshape(len(x), -1, *x.shape[3:]) for x in self)

    def stored(self, places: jax.Array, k: jax.Array, v: jax.Array) -> "SplitCache":
        """With k and v [B, T, K, D] at `places` [B, T], which count the tokens of the pool."""
        kv_heads, layers, pages, page_size, size = shape = self.keys.shape
        lines = places[..., None] + jnp.arange(kv_heads) * (layers * pages * page_size)
        pairs = zip(self, (k, v), strict=True)
        return SplitCache(*(old.reshape(-1, size).at[lines].set(new).reshape(shape) for old, new in pairs))


class InterleavedCache(NamedTuple):
    """For each token, the first head's key and value, then the second's, and so on."""

    both: jax.Array  # [devices, layers, pages, page size, 2K / devices, D]

    @property
    def dtype(self) -> jnp.dtype:
        return self.both.dtype

    def pool(self) -> tuple[jax.Array, ...]:
        """One of [layers × pages, page size, 2K, D]."""
        return (self.both.reshape(-1, *self.both.shape[3:]),)

    def stored(self, places: jax.Array, k: jax.Array, v: jax.Array) -> "InterleavedCache":
        token = self.both.shape[4:]
        new = jnp.stack([k, v], axis=3).reshape(*places.shape, *token)
        return InterleavedCache(self.both.reshape(-1, *token).at[places].set(new).reshape(self.both.shape))


Cache = SplitCache | InterleavedCache


def spread_kv_heads(heads: int, kv_heads: int, devices: int) -> int:
    """The key/value heads that there are once each of the `devices` has those that its query heads need."""
    return kv_heads if heads % devices else math.lcm(kv_heads, devices)


def abstract(
    backend: Backend, pages: tuple[int, int, int], kv_heads: int, size: int, dtype: DTypeLike, devices: int = 1
) -> Cache:
    """The shapes of a replica's cache. `pages` is the layers, the pages of each, and the tokens of a page."""

    def array(*shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype)

    if not backend.interleaved:
        return SplitCache(array(kv_heads, *pages, size), array(kv_heads, *pages, size))
    parts = 1 if kv_heads % devices else devices
    return InterleavedCache(array(parts, *pages, 2 * kv_heads // parts, size))
