"""What an attention kernel is put through on one device before a run relies on it: a check, and some work to time."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from ripo_jax.models import attention, comparisons, costs, kv_cache
from ripo_jax.models.backends import Backend

_CALLS = 8  # of a decoding kernel in one program, so that the dispatch does not count
_POOL_PAGES = 2048  # rows share them, which saves memory and no reading


class Work(NamedTuple):
    """One way to use a kernel."""

    run: Callable[[], object]  # returns when the device is done
    tokens: float  # that it stands for


class Pass(NamedTuple):
    """A kind of pass that the sampler may make."""

    queries: int  # in a row
    tokens: float  # that a row usually gains


class Trial(Protocol):
    """The same for all the kernels that are compared. Its `repr` has all the shapes."""

    def errors(self, backend: Backend) -> list[float]:
        """Against plain attention, in the unit of `comparisons.TOLERANCE`."""

    def ways(self, backend: Backend) -> list[Work]:
        """A kernel is as fast as the fastest of these."""


@dataclasses.dataclass(frozen=True)
class PackedTrial:
    """Values and gradients, on rows of long-tailed answers. The heads are those of one device."""

    heads: int
    kv_heads: int
    size: int
    row_lengths: tuple[int, ...]
    longest: int  # of a prompt with its answer
    has_windows: bool = False

    def errors(self, backend: Backend) -> list[float]:
        # Plain attention holds all the scores, and the kernels treat each head alone. So a few heads will do.
        kv_heads = min(self.kv_heads, 2)
        shape = (self.heads // self.kv_heads * kv_heads, kv_heads, self.size)
        windows = [None, comparisons.WINDOW] if self.has_windows else [None]
        return [error for n in windows for error in comparisons.packed_errors(backend, *shape, window=n).values()]

    def ways(self, backend: Backend) -> list[Work]:
        @jax.jit
        def with_gradients(q: jax.Array, k: jax.Array, v: jax.Array, until: jax.Array) -> tuple[jax.Array, ...]:
            out, pull_back = jax.vjp(lambda *qkv: backend.kernel("packed")(*qkv, until), q, k, v)
            return pull_back(out)

        rows = [row for length in self.row_lengths for row in self._rows(length)]
        tokens = sum(until.size for *_, until in rows)
        return [Work(lambda: jax.block_until_ready([with_gradients(*row) for row in rows]), tokens)]

    def _rows(self, length: int) -> list[tuple[jax.Array, ...]]:
        """Four, since a row has too few answers to be typical."""
        qkv = [jnp.ones((1, length, n, self.size), jnp.bfloat16) for n in (self.heads, self.kv_heads, self.kv_heads)]
        ends = np.cumsum(_lengths((4, length), min(self.longest, length)), axis=1)
        untils = [np.minimum(row[np.searchsorted(row, np.arange(length), side="right")], length) for row in ends]
        return [(*qkv, jnp.asarray(until[None], jnp.int32)) for until in untils]


@dataclasses.dataclass(frozen=True)
class PagedTrial:
    """Storing and attending, for a full batch of long-tailed contexts. The heads are those of one device."""

    heads: int
    kv_heads: int
    size: int
    rows: int
    page_size: int
    table_width: int
    passes: tuple[Pass, ...]

    def errors(self, backend: Backend) -> list[float]:
        """On a few long contexts and on a full batch of short ones, since a kernel may share those out differently."""
        compare = functools.partial(comparisons.paged_errors, heads=self.heads, kv_heads=self.kv_heads, size=self.size)
        full_batch = np.resize([200, 1, 64, 65, 256], self.rows).tolist()
        found = [compare(backend, queries=one.queries) for one in self._served(backend)]
        found += [compare(backend, queries=one.queries, lengths=full_batch) for one in self._served(backend)]
        if backend.interleaved:  # then prefill takes this kernel too, at its default settings
            found.append(compare(dataclasses.replace(backend, settings=()), queries=self.page_size))
        return [errors["output"] for errors in found]

    def ways(self, backend: Backend) -> list[Work]:
        like = kv_cache.abstract(backend, (1, _POOL_PAGES, self.page_size), self.kv_heads, self.size, jnp.bfloat16)
        cache = jax.tree.map(jnp.zeros_like, like)
        tables = jnp.asarray(np.random.default_rng(0).integers(_POOL_PAGES, size=(self.rows, self.table_width)))
        longest = self.table_width * self.page_size - max(one.queries for one in self.passes)
        starts = jnp.asarray(_lengths((self.rows, 1), longest))

        def passes(cache: kv_cache.Cache, q: jax.Array, tables: jax.Array, starts: jax.Array) -> kv_cache.Cache:
            positions = starts + jnp.arange(q.shape[1])
            attend = attention.paged(tables, positions, positions > 0, backend)

            def one(_: jax.Array, state: tuple[jax.Array, kv_cache.Cache]) -> tuple[jax.Array, kv_cache.Cache]:
                q, cache = state
                new = q[:, :, : self.kv_heads]
                return attend(q, new, new, cache, jnp.int32(0), None)

            return jax.lax.fori_loop(0, _CALLS, one, (q, cache))[1]

        program = jax.jit(passes, donate_argnums=0)

        def way(queries: int, tokens: float) -> Work:
            q = jnp.ones((self.rows, queries, self.heads, self.size), jnp.bfloat16)

            def run() -> None:
                nonlocal cache
                cache = jax.block_until_ready(program(cache, q, tables, starts))

            return Work(run, _CALLS * self.rows * tokens)

        return [way(*one) for one in self._served(backend)]

    def _served(self, backend: Backend) -> list[Pass]:
        return [one for one in self.passes if one.queries <= backend.most_queries(self.heads // self.kv_heads)]


def _lengths(shape: tuple[int, ...], limit: int) -> np.ndarray:
    """With the median that `plan` assumes."""
    return costs.long_tailed(shape, limit / 4, limit)
