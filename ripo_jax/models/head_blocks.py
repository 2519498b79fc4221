"""`head.score` for a CPU, a block of the vocabulary at a time, with a program call for each block.

The logits are kept and not computed twice, and each block of the matrix's gradient is added in place.
"""

import functools

import jax
import jax.numpy as jnp

from ripo_jax.models import head
from ripo_jax.models.products import contract, linear

_BLOCK = 2048
_KEPT_LOGITS = 2**27  # at most; those of later blocks are computed again
Sums = tuple[jax.Array, jax.Array | None]


class Scoring:
    """One pass through the head, which gives `logp` and `entropy` [T] for float32 hidden [T, E].

    With `keep`, the gradient will be asked for.
    """

    def __init__(
        self, distribution: head.Distribution, hidden: jax.Array, matrix: jax.Array, targets: jax.Array, keep: bool
    ) -> None:
        self._distribution = distribution
        self._inputs = (hidden, matrix, targets)
        self._logits: dict[int, jax.Array] = {}  # under each block's first id
        parts = []
        for first in range(0, distribution.vocab, _BLOCK):
            logits, part = self._compute(first)
            parts.append(part.block_until_ready())  # or all blocks' logits might be allocated at once
            if keep and len(hidden) * (first + _BLOCK) <= _KEPT_LOGITS:
                self._logits[first] = logits
        self.logp, self.entropy, self._normaliser = _combine(parts)

    def gradient(self, d_logp: jax.Array, d_entropy: jax.Array, d_matrix: jax.Array | None) -> Sums:
        """That of `hidden`, and `d_matrix`, which it consumes, with the matrix's added."""
        sums = (jnp.zeros_like(self._inputs[0]), d_matrix)
        by_token = (self.entropy, self._normaliser, d_logp, d_entropy)
        for first in range(0, self._distribution.vocab, _BLOCK):
            logits = self._logits.pop(first) if first in self._logits else self._compute(first)[0]
            sums = _block_gradient(self._distribution.temperature, sums, *self._inputs, by_token, logits, first)
            jax.block_until_ready(sums)
        return sums

    def _compute(self, first: int) -> tuple[jax.Array, jax.Array]:
        size = min(_BLOCK, self._distribution.vocab - first)
        return _block(self._distribution.temperature, size, *self._inputs, first)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _block(
    temperature: float, size: int, hidden: jax.Array, matrix: jax.Array, targets: jax.Array, first: jax.Array
) -> tuple[jax.Array, jax.Array]:
    logits = linear(hidden / temperature, jax.lax.dynamic_slice_in_dim(matrix, first, size))
    chosen = jnp.take_along_axis(logits, targets[:, None] - first, 1, "fill", 0, wrap_negative_indices=False)
    return logits, jnp.stack([chosen[:, 0], *head.normaliser_and_entropy(logits)])


@jax.jit
def _combine(parts: list[jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
    chosen, *by_block = jnp.stack(parts, axis=-1)
    normaliser, entropy = head.over_blocks(*by_block)
    return chosen.sum(-1) - normaliser, entropy, normaliser


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _block_gradient(
    temperature: float,
    sums: Sums,
    hidden: jax.Array,
    matrix: jax.Array,
    targets: jax.Array,
    by_token: tuple[jax.Array, ...],
    logits: jax.Array,
    first: jax.Array,
) -> Sums:
    d_hidden, d_matrix = sums
    size = logits.shape[1]
    d_logits = head.logits_gradient(logits, targets - first, *by_token) / temperature
    d_hidden += contract("tv,ve->te", d_logits, jax.lax.dynamic_slice_in_dim(matrix, first, size))
    if d_matrix is not None:
        part = jax.lax.dynamic_slice_in_dim(d_matrix, first, size) + contract("tv,te->ve", d_logits, hidden)
        d_matrix = jax.lax.dynamic_update_slice_in_dim(d_matrix, part, first, 0)
    return d_hidden, d_matrix
