"""Proposes an answer's next tokens from the text that its replica has seen in this rollout.

A hash table on the device maps the last few tokens to the one that last followed them. So a proposal takes the same
time at any context. Entries may collide or be overwritten: a wrong proposal costs time, and never changes an answer.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ripo_jax.sampler.drafts import Draft

REACH = 8  # the most tokens that a match spans
STRETCH = 128  # tokens that the host sends in one row

# What is matched, best first: so many tokens, and whether only in the answer's own group and prompt.
_MATCHES = ((8, True), (4, True), (3, True), (2, True), (3, False), (1, True), (2, False))
_TOKEN = np.uint32(2**18 - 1)  # these bits of an entry are the token, and the others are from the match's hash
_MOST_ENTRIES = 2**23


class Stretch(NamedTuple):
    """A row of `Stretches`, on the host."""

    group: int
    text: list[int]


class Stretches(NamedTuple):
    group: jax.Array  # [B] any number that tells groups apart
    text: jax.Array  # [B, REACH + T] what came before, and then the new tokens
    length: jax.Array  # [B] how many of those are real


def entries(cache_tokens: int) -> int:
    """The table's size: a power of 2, with room for the text in a full cache."""
    return min(1 << (len(_MATCHES) * cache_tokens).bit_length(), _MOST_ENTRIES)


def propose(table: jax.Array, group: jax.Array, recent: jax.Array, count: int) -> jax.Array:
    """The `count` tokens [B, count] that are expected after each row's `recent` ones [B, REACH]."""

    def extend(recent: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        hashes = _hashes(group, recent)
        found = table[hashes % len(table)]
        best = jnp.argmax((found & ~_TOKEN) == (hashes & ~_TOKEN), axis=1, keepdims=True)
        token = (jnp.take_along_axis(found, best, axis=1) & _TOKEN).astype(jnp.int32)
        return jnp.concatenate([recent[:, 1:], token], axis=1), token[:, 0]

    return jax.lax.scan(extend, recent, length=count, unroll=True)[1].T


def remember(table: jax.Array, new: Stretches) -> jax.Array:
    """The table, with each new token entered under the tokens before it."""
    offsets = np.arange(new.text.shape[1] - REACH)
    hashes = _hashes(new.group[:, None], new.text[:, offsets[:, None] + np.arange(REACH)])
    is_real = (offsets < new.length[:, None])[..., None]
    places = jnp.where(is_real, hashes % len(table), len(table))
    values = (hashes & ~_TOKEN) | (new.text[:, REACH:, None].astype(jnp.uint32) & _TOKEN)
    # Which of several writes to one place stays is undefined on a GPU. Their largest is not, so a resume is exact.
    return table.at[places].set(0, mode="drop").at[places].max(values, mode="drop")


def unseen(groups: Iterable[list[Draft]]) -> Iterator[Stretch]:
    """What the table lacks of these groups. It marks their text as seen."""
    for drafts in groups:
        prompt = drafts[0].prompt
        if not prompt.is_seen:
            yield from _stretches(prompt.label, [0] * REACH + prompt.tokens)
            prompt.is_seen = True
        for draft in drafts:
            yield from _stretches(prompt.label, draft.last(REACH + len(draft.tokens) - draft.seen))
            draft.seen = len(draft.tokens)


def _stretches(group: int, text: list[int]) -> list[Stretch]:
    return [Stretch(group, text[start : start + REACH + STRETCH]) for start in range(0, len(text) - REACH, STRETCH)]


def _hashes(group: jax.Array, recent: jax.Array) -> jax.Array:
    """One for each of `_MATCHES`, on a last axis that takes the place of the `REACH` tokens."""
    lengths, in_group = map(np.array, zip(*_MATCHES, strict=True))
    distance = np.arange(REACH, 0, -1, dtype=np.uint32)
    parts = _scrambled(recent.astype(jnp.uint32) * (REACH + 1) + distance)
    sums = jnp.where(distance <= lengths[:, None], parts[..., None, :], 0).sum(-1, dtype=jnp.uint32)
    return _scrambled(sums + jnp.where(in_group, _scrambled(~group.astype(jnp.uint32))[..., None], 0))


def _scrambled(x: jax.Array) -> jax.Array:
    """Each bit of the result depends on every bit of x."""
    for _ in range(2):
        x = (x ^ (x >> 16)) * np.uint32(0x9E3779B1)  # about 2³² over the golden ratio
    return x ^ (x >> 16)
