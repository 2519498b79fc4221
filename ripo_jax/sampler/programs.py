"""What one replica of the sampler computes. Each function takes the cache and returns it, so it can be donated."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ripo_jax.cluster import sharding
from ripo_jax.models import attention
from ripo_jax.models.backends import Backend
from ripo_jax.models.kv_cache import Cache
from ripo_jax.models.transformer import Transformer
from ripo_jax.sampler.sampling import Sampling


class Pieces(NamedTuple):
    tokens: jax.Array  # [B, page size]
    start: jax.Array  # [B]
    length: jax.Array  # [B]
    tables: jax.Array  # [B, W]


class Slots(NamedTuple):
    token: jax.Array  # [B] each answer's newest token
    position: jax.Array  # [B] where that token stands
    budget: jax.Array  # [B] how many tokens to draw at most; 0 in an empty slot
    sample: jax.Array  # [B]
    tables: jax.Array  # [B, W]


class Drawn(NamedTuple):
    length: jax.Array  # [B] how many of the following are real
    tokens: jax.Array  # [horizon, B]
    logp: jax.Array  # [horizon, B]
    entropy: jax.Array  # [horizon, B]


def prefill(model: Transformer, cache: Cache, pieces: Pieces) -> tuple[Cache, None]:
    offsets = jnp.arange(pieces.tokens.shape[1])
    positions = pieces.start[:, None] + offsets
    attend = attention.paged(pieces.tables, positions, offsets < pieces.length[:, None])
    return model(pieces.tokens, positions, attend, cache, dtype=cache.dtype)[1], None


def copy_pages(_: None, cache: Cache, pairs: jax.Array) -> tuple[Cache, None]:
    """Copies page pairs[i, 0] to page pairs[i, 1]. The list is padded with zeros."""

    def copy(i: jax.Array, cache: Cache) -> Cache:
        return jax.tree.map(lambda x: x.at[:, :, pairs[i, 1]].set(x[:, :, pairs[i, 0]]), cache)

    return jax.lax.fori_loop(0, jnp.count_nonzero(pairs[:, 1]), copy, cache), None


def decode(
    sampling: Sampling,
    horizon: int,
    backend: Backend,
    shared: tuple[Transformer, jax.Array, jax.Array],
    cache: Cache,
    slots: Slots,
) -> tuple[Cache, Drawn]:
    """Draws up to `horizon` tokens a slot, and stops sooner once no replica has more than `floor` live slots.

    `shared` is the model, the step's key and `floor`. A draw's key depends on its sample and position alone.
    """
    model, key, floor = shared
    State = tuple[jax.Array, jax.Array, jax.Array, Cache, Drawn]

    def draw(logits: jax.Array, sample: jax.Array, position: jax.Array) -> tuple[jax.Array, ...]:
        return sampling.draw(logits, jax.random.fold_in(jax.random.fold_in(key, sample), position))

    def step(state: State) -> State:
        i, token, live, cache, drawn = state
        positions = (slots.position + i)[:, None]
        attend = attention.paged(slots.tables, positions, live[:, None], backend)
        hidden, cache = model(token[:, None], positions, attend, cache, dtype=cache.dtype)
        # A replica's devices trade their parts of the vocabulary for whole rows, and each draws for its own.
        logits = sharding.constrain(sampling.distribution.logits(hidden, model.head_matrix())[:, 0], "tokens", None)
        new = jax.vmap(draw)(logits, slots.sample, positions[:, 0])
        drawn = Drawn(drawn.length + live, *(record.at[i].set(x) for record, x in zip(drawn[1:], new, strict=True)))
        live &= ~jnp.isin(new[0], jnp.array(sampling.stop_ids, jnp.int32)) & (i + 1 < slots.budget)
        return i + 1, new[0], live, cache, drawn

    def busy(state: State) -> jax.Array:
        return jax.lax.pmax(state[2].sum(), sharding.RULES["rows"]) > floor

    records = (jnp.zeros((horizon, len(slots.token)), dtype) for dtype in (jnp.int32, jnp.float32, jnp.float32))
    start = (jnp.int32(0), slots.token, slots.budget > 0, cache, Drawn(jnp.zeros_like(slots.token), *records))
    return jax.lax.while_loop(busy, step, start)[3:]
