"""Each attention back end against plain float32 attention with a written-out mask, on whatever device is in use."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ripo_jax.models.backends import Backend
from ripo_jax.models.kernels.xla import PAGES_PER_BLOCK

TOLERANCE = 0.01  # of ‖error‖ / ‖exact‖; rounding to bfloat16 alone gives about 0.003
WINDOW = 300  # for a model that has one. Its own may be longer than the sequences here.
_PAGE_SIZE = 64


def packed_errors(
    backend: Backend,
    heads: int,
    kv_heads: int,
    size: int,
    length: int = 4096,
    dtype: DTypeLike = jnp.bfloat16,
    window: int | None = None,
) -> dict[str, float]:
    """On a row of two groups with answers of uneven lengths, and then some padding."""
    groups = [(length // 7, [length // 4, 3, length // 5]), (5, [length // 10])]
    runs = groups if backend.shares_prompts else [(p, [n]) for p, answers in groups for n in answers]
    until = np.arange(1, length + 1, dtype=np.int32)
    mask = np.eye(length, dtype=bool)
    end = 0
    for prompt_length, answers in runs:
        prompt = slice(end, end + prompt_length)
        end = prompt.stop
        for n in answers:
            answer = slice(end, end + n)
            end = answer.stop
            until[answer] = end
            mask[answer, answer] = True
        until[prompt] = end
        mask[prompt.start : end, prompt] = True
    mask = np.tril(mask)
    kernel = backend.kernel("packed")
    if window:
        mask &= np.cumsum(mask[:, ::-1], axis=1)[:, ::-1] <= window
        kernel = functools.partial(kernel, window=window)
    q, k, v, cotangent = _normal(dtype, *[(1, length, n, size) for n in (heads, kv_heads, kv_heads, heads)])

    @jax.jit
    def fast(q: jax.Array, k: jax.Array, v: jax.Array, until: jax.Array, cotangent: jax.Array) -> list[jax.Array]:
        out, pull_back = jax.vjp(lambda *qkv: kernel(*qkv, until), q, k, v)
        return [out, *pull_back(cotangent)]

    @jax.jit
    def plain(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array, cotangent: jax.Array) -> list[jax.Array]:
        with jax.default_matmul_precision("highest"):
            out, pull_back = jax.vjp(functools.partial(jax.nn.dot_product_attention, mask=mask), *_float32(q, k, v))
            return [out, *pull_back(*_float32(cotangent))]

    errors = map(_error, fast(q, k, v, until[None], cotangent), plain(q, k, v, mask, cotangent))
    return dict(zip(("output", "dq", "dk", "dv"), errors, strict=True))


def paged_errors(
    backend: Backend,
    heads: int,
    kv_heads: int,
    size: int,
    lengths: Sequence[int] = (3000, 1, 64, 65, 700, 4096, 257),
    dtype: DTypeLike = jnp.bfloat16,
    queries: int = 1,
    window: int | None = None,
) -> dict[str, float]:
    """The worst query, among contexts of these lengths in shuffled pages.

    A row's queries are its last tokens. Every other row has one too few, as when a proposal is short.
    """
    rows = len(lengths)
    width = PAGES_PER_BLOCK * -(-max(lengths) // (PAGES_PER_BLOCK * _PAGE_SIZE))
    q, k, v = _normal(dtype, (rows, queries, heads, size), *[(rows, width * _PAGE_SIZE, kv_heads, size)] * 2)
    order = np.random.default_rng(0).permutation(rows * width)
    pages = [x.reshape(-1, _PAGE_SIZE, kv_heads, size)[order] for x in (k, v)]
    if backend.interleaved:
        pool = [np.stack(pages, axis=3).reshape(-1, _PAGE_SIZE, 2 * kv_heads, size)]
    else:
        pool = [np.moveaxis(x, 2, 0) for x in pages]
    tables = np.argsort(order).reshape(rows, width).astype(np.int32)
    counts = np.clip(queries - np.arange(rows) % 2, 1, lengths)[:, None]
    live = np.arange(queries) < counts
    seen = np.where(live, np.array(lengths)[:, None] - counts + 1 + np.arange(queries), 1).astype(np.int32)
    kernel = backend.kernel("paged")
    mask = np.arange(k.shape[1]) < seen[:, None, :, None]
    if window:
        mask &= np.arange(k.shape[1]) >= seen[:, None, :, None] - window
        kernel = functools.partial(kernel, window=window)
    fast = np.asarray(jax.jit(kernel)(q, *pool, tables, seen))
    with jax.default_matmul_precision("highest"):
        plain = np.asarray(jax.jit(jax.nn.dot_product_attention)(*_float32(q, k, v), mask=mask))
    # The other queries' values are never used, but a NaN would reach the cache.
    return {"output": float(np.max([*map(_error, fast[live], plain[live])])) if np.isfinite(fast).all() else np.inf}


def _normal(dtype: DTypeLike, *shapes: tuple[int, ...]) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]


def _float32(*arrays: jax.Array | np.ndarray) -> list[jax.Array]:
    return [jnp.asarray(x, jnp.float32) for x in arrays]


def _error(actual: jax.Array | np.ndarray, exact: jax.Array | np.ndarray) -> float:
    return float(np.linalg.norm(np.asarray(actual, np.float32) - np.asarray(exact)) / np.linalg.norm(exact))
