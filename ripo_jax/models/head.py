"""From hidden states to the next token's distribution. The sampler and the trainer both go through here."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from ripo_jax.cluster.sharding import constrain
from ripo_jax.models.products import contract, linear

IMPOSSIBLE = -1e30  # A finite stand-in for log 0, so that p·log p is 0.


@dataclasses.dataclass(frozen=True)
class Distribution:
    """The next token's distribution: softmax(logits / temperature) over the ids below `vocab`.

    A head's spare rows belong to no token.
    """

    vocab: int
    temperature: float = 1.0

    def logits(self, hidden: jax.Array, matrix: jax.Array) -> jax.Array:
        """Float32 [B, T, V], for hidden [B, T, E] and matrix [V, E]."""
        logits = constrain(linear(hidden, matrix, jnp.float32), "rows", None, "vocab") / self.temperature
        return jnp.where(jnp.arange(len(matrix)) < self.vocab, logits, IMPOSSIBLE)


def normaliser_and_entropy(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """log Σ exp(logits) and the entropy in nats, over the last axis."""
    top = logits.max(-1)
    shifted = logits - top[..., None]
    weights = jnp.exp(shifted)
    total = weights.sum(-1)
    return top + jnp.log(total), jnp.log(total) - (weights * shifted).sum(-1) / total


def over_blocks(normalisers: jax.Array, entropies: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The same for the whole, from those of its blocks: the entropy of the choice of block adds to theirs."""
    normaliser, between = normaliser_and_entropy(normalisers)
    return normaliser, between + jnp.sum(jax.nn.softmax(normalisers) * entropies, axis=-1)


def logits_gradient(logits: jax.Array, targets: jax.Array, *by_token: jax.Array) -> jax.Array:
    """`by_token` is the entropy, the normaliser, and the cotangents of the target's log-prob and of the entropy."""
    entropy, normaliser, d_logp, d_entropy = (x[..., None] for x in by_token)
    logp = logits - normaliser
    p = jnp.exp(logp)
    return d_logp * (_is_target(targets, p) - p) - d_entropy * (p * (logp + entropy))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def score(
    distribution: Distribution, chunk: int, hidden: jax.Array, matrix: jax.Array, targets: jax.Array, count: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The log-probability of `targets` [B, T] and the entropy there, for hidden [B, T, E] and matrix [V, E].

    Only `chunk` positions' logits exist at a time, forwards and backwards; it must divide T. Chunks that start at or
    after position `count` are not computed, and give 0.
    """
    return _forward(distribution, chunk, hidden, matrix, targets, count)[0]


def _forward(
    distribution: Distribution, chunk: int, hidden: jax.Array, matrix: jax.Array, targets: jax.Array, count: jax.Array
) -> tuple[tuple[jax.Array, jax.Array], Any]:
    gathered = _gathered(matrix, hidden)

    def one_chunk(i: jax.Array, out: jax.Array) -> jax.Array:
        logits = distribution.logits(_take(hidden, i, chunk), gathered)
        normaliser, entropy = normaliser_and_entropy(logits)
        logp = jnp.where(_is_target(_take(targets, i, chunk), logits), logits, 0).sum(-1) - normaliser
        return jax.lax.dynamic_update_slice_in_dim(out, jnp.stack([logp, entropy, normaliser]), i * chunk, axis=2)

    out = constrain(jnp.zeros((3, *targets.shape), jnp.float32), None, "rows", None)
    logp, entropy, normaliser = jax.lax.fori_loop(0, -(-count // chunk), one_chunk, out)
    return (logp, entropy), (hidden, matrix, targets, count, entropy, normaliser)


def _backward(distribution: Distribution, chunk: int, saved: Any, cotangents: tuple[jax.Array, jax.Array]) -> Any:
    hidden, matrix, targets, count, entropy, normaliser = saved
    gathered = _gathered(matrix, hidden)

    def one_chunk(i: jax.Array, grads: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        h = _take(hidden, i, chunk)
        rest = (_take(x, i, chunk) for x in (targets, entropy, normaliser, *cotangents))
        d_logits = logits_gradient(distribution.logits(h, gathered), *rest)
        d_logits = (d_logits / distribution.temperature).astype(h.dtype)
        d_hidden = contract("btv,ve->bte", d_logits, gathered, h.dtype)
        return (
            jax.lax.dynamic_update_slice_in_dim(grads[0], d_hidden, i * chunk, axis=1),
            grads[1] + contract("btv,bte->bve", d_logits, h),
        )

    # Each row has a device to itself and sums its own gradient, so devices exchange it once and not once a chunk.
    by_row = constrain(jnp.zeros((len(hidden), *matrix.shape), jnp.float32), "rows", "vocab", None)
    d_hidden, by_row = jax.lax.fori_loop(0, -(-count // chunk), one_chunk, (jnp.zeros_like(hidden), by_row))
    return d_hidden, by_row.sum(0).astype(matrix.dtype), None, None


score.defvjp(_forward, _backward)


def _gathered(matrix: jax.Array, hidden: jax.Array) -> jax.Array:
    return constrain(matrix.astype(hidden.dtype), "vocab", None)


def _take(x: jax.Array, i: jax.Array, chunk: int) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(x, i * chunk, chunk, axis=1)


def _is_target(targets: jax.Array, logits: jax.Array) -> jax.Array:
    """A comparison and not a gather, so that it works on a sharded vocabulary."""
    return targets[..., None] == jnp.arange(logits.shape[-1])
