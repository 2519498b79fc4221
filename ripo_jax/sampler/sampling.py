"""Drawing one token from logits."""

import dataclasses

import jax
import jax.numpy as jnp

from ripo_jax.models import head

_BLOCK = 256


@dataclasses.dataclass(frozen=True)
class Sampling:
    """How tokens are drawn. Temperature 0 is greedy, `top_p` 1 and `top_k` 0 are off.

    Log-probabilities are always those of the whole distribution at this temperature (1 when greedy), whatever top-p
    and top-k remove. The trainer computes the same, so the first ratio is 1.
    """

    vocab: int
    stop_ids: tuple[int, ...]
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0

    @property
    def distribution(self) -> head.Distribution:
        return head.Distribution(self.vocab, self.temperature or 1.0)

    def draw_at(
        self, logits: jax.Array, key: jax.Array, sample: jax.Array, position: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """A draw whose random numbers depend on the rollout's key, the sample and the position alone."""
        return self.draw(logits, jax.random.fold_in(jax.random.fold_in(key, sample), position))

    def draw(self, logits: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """A token, its log-probability and the entropy, for logits [V] that `distribution` gave."""
        token = jnp.argmax(logits) if self.temperature == 0 else _categorical(self.truncate(logits), key)
        # By blocks, since without truncation the draw needs the same sums, and XLA computes them once.
        normaliser, entropy = head.over_blocks(*head.normaliser_and_entropy(_blocks(logits)))
        return token.astype(jnp.int32), logits[token] - normaliser, entropy

    def truncate(self, logits: jax.Array) -> jax.Array:
        """Keeps the `top_k` likeliest tokens, then the fewest that hold `top_p` of what is left. Ties stay."""
        if 0 < self.top_k < len(logits):
            logits = _keep_top(logits, jnp.ones_like(logits), self.top_k)
        if self.top_p < 1:
            logits = _keep_top(logits, jax.nn.softmax(logits), self.top_p)
        return logits


def _keep_top(logits: jax.Array, weights: jax.Array, needed: float) -> jax.Array:
    """Keeps the largest logits until their weights reach `needed`. The cut is found bit by bit, as a sort is slow."""
    bits = jax.lax.bitcast_convert_type(logits, jnp.uint32)
    sign = jnp.uint32(1 << 31)
    ranks = jnp.where(bits >= sign, ~bits, bits | sign)  # integers in the order of the floats

    def try_bit(i: jax.Array, cut: jax.Array) -> jax.Array:
        higher = cut | (sign >> jnp.uint32(i))
        return jnp.where(jnp.where(ranks >= higher, weights, 0).sum() >= needed, higher, cut)

    return jnp.where(ranks >= jax.lax.fori_loop(0, 32, try_bit, jnp.uint32(0)), logits, head.IMPOSSIBLE)


def _blocks(logits: jax.Array) -> jax.Array:
    return jnp.pad(logits, (0, -len(logits) % _BLOCK), constant_values=head.IMPOSSIBLE).reshape(-1, _BLOCK)


def _categorical(logits: jax.Array, key: jax.Array) -> jax.Array:
    """Draws a block of the vocabulary, a sixteenth of that, then a token: exact, with V/256 + 32 random numbers."""
    token = jnp.int32(0)
    parts = _blocks(logits)
    for own in jax.random.split(key, 3):
        part = jax.random.categorical(own, head.normaliser_and_entropy(parts)[0], mode="high")
        token += part * parts.shape[1]
        parts = parts[part].reshape(min(parts.shape[1], 16), -1)
    return token
