"""What one replica of the sampler computes. Each function takes the cache and returns it, so it can be donated."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ripo_jax.cluster import sharding
from ripo_jax.models import attention
from ripo_jax.models.architecture import Architecture
from ripo_jax.models.backends import Backend
from ripo_jax.models.kernels.xla import Siblings
from ripo_jax.models.kv_cache import Cache
from ripo_jax.models.transformer import Transformer
from ripo_jax.sampler import lookup
from ripo_jax.sampler.sampling import Sampling


class Pieces(NamedTuple):
    tokens: jax.Array  # [B, page size]
    start: jax.Array  # [B]
    length: jax.Array  # [B]
    tables: jax.Array  # [B, W]


class Slots(NamedTuple):
    recent: jax.Array  # [B, lookup.REACH] each answer's last tokens, up to its newest
    position: jax.Array  # [B] where that token stands
    budget: jax.Array  # [B] how many tokens to draw at most; 0 in an empty slot
    sample: jax.Array  # [B]
    group: jax.Array  # [B]
    tables: jax.Array  # [B, W]
    siblings: Siblings | None


class Drawn(NamedTuple):
    kept: jax.Array  # [passes, B] how many of each pass's tokens are real
    tokens: jax.Array  # [passes, B, 1 + proposals]
    logp: jax.Array  # the same
    entropy: jax.Array  # the same
    routes: Any = None  # if they are kept, [passes, B, 1 + proposals, L, A]: of the token that each was drawn after


class ReplicaState(NamedTuple):
    """What a replica keeps from one dispatch to the next."""

    cache: Cache
    table: Any  # that of `lookup`; None where nothing is proposed


class _Progress(NamedTuple):
    passes: jax.Array
    slots: Slots  # as the next pass finds them
    state: ReplicaState
    drawn: Drawn


def prefill(keeps_routes: bool, model: Transformer, cache: Cache, pieces: Pieces) -> tuple[Cache, Any]:
    """With `keeps_routes` it also gives the tokens' routes, [B, page size, L, A]."""
    offsets = jnp.arange(pieces.tokens.shape[1])
    positions = pieces.start[:, None] + offsets
    attend = attention.paged(pieces.tables, positions, offsets < pieces.length[:, None])
    _, cache, routes = model(pieces.tokens, positions, attend, cache, dtype=cache.dtype)
    return cache, _compact(model.arch, routes) if keeps_routes else None


def copy_pages(_: None, cache: Cache, pairs: jax.Array) -> tuple[Cache, None]:
    """Copies page pairs[i, 0] to page pairs[i, 1]. The list is padded with zeros."""

    def copy(i: jax.Array, cache: Cache) -> Cache:
        return jax.tree.map(lambda x: x.at[:, :, pairs[i, 1]].set(x[:, :, pairs[i, 0]]), cache)

    return jax.lax.fori_loop(0, jnp.count_nonzero(pairs[:, 1]), copy, cache), None


def remember(_: None, table: jax.Array, new: lookup.Stretches) -> tuple[jax.Array, None]:
    return lookup.remember(table, new), None


def decode(
    sampling: Sampling,
    passes: int,
    proposals: int,
    backend: Backend,
    keeps_routes: bool,
    shared: tuple[Transformer, jax.Array, jax.Array],
    state: ReplicaState,
    slots: Slots,
) -> tuple[ReplicaState, Drawn]:
    """Runs the model up to `passes` times, and stops sooner once no replica has more than `floor` live slots.

    `shared` is the model, the step's key and `floor`. A pass reads each answer's newest token and the `proposals` that
    may follow it, and draws after each. A draw's key is its position's, so up to the first that differs from its
    proposal the draws are those of plain decoding. They are kept; later passes overwrite what the others cached.
    """
    model, key, floor = shared
    offsets = jnp.arange(1 + proposals)

    def draw(inputs: jax.Array, slots: Slots, cache: Cache) -> tuple[list[Any], Cache]:
        positions = slots.position[:, None] + offsets
        attend = attention.paged(slots.tables, positions, offsets < slots.budget[:, None], backend, slots.siblings)
        hidden, cache, routes = model(inputs, positions, attend, cache, dtype=cache.dtype)
        logits = sampling.distribution.logits(hidden, model.head_matrix())
        # A replica's devices trade their parts of the vocabulary for whole rows, and each draws for its own.
        logits = sharding.constrain(logits.reshape(inputs.size, -1), "tokens", None)
        samples = jnp.repeat(slots.sample, len(offsets))
        new = jax.vmap(sampling.draw_at, (0, None, 0, 0))(logits, key, samples, positions.ravel())
        routes = _compact(model.arch, routes) if keeps_routes else None
        return [*(x.reshape(inputs.shape) for x in new), routes], cache

    def one_pass(before: _Progress) -> _Progress:
        slots = before.slots
        cache, table = before.state
        inputs = slots.recent[:, -1:]
        if proposals:
            inputs = jnp.hstack([inputs, lookup.propose(table, slots.group, slots.recent, proposals)])
        (tokens, logp, entropy, routes), cache = draw(inputs, slots, cache)

        stops = jnp.isin(tokens, jnp.array(sampling.stop_ids, jnp.int32))
        accepted = jnp.cumprod((tokens[:, :-1] == inputs[:, 1:]) & ~stops[:, :-1], axis=1).sum(axis=1)
        kept = jnp.minimum(1 + accepted, slots.budget)
        has_stopped = jnp.any(stops & (offsets < kept[:, None]), axis=1)
        text = jnp.hstack([slots.recent, tokens])
        if proposals:
            table = lookup.remember(table, lookup.Stretches(slots.group, text, kept))
        slots = slots._replace(
            recent=jnp.take_along_axis(text, kept[:, None] + jnp.arange(lookup.REACH), axis=1),
            position=slots.position + kept,
            budget=jnp.where(has_stopped, 0, slots.budget - kept),
        )
        drawn = jax.tree.map(
            lambda x, new: x.at[before.passes].set(new), before.drawn, Drawn(kept, tokens, logp, entropy, routes)
        )
        return _Progress(before.passes + 1, slots, ReplicaState(cache, table), drawn)

    def is_busy(now: _Progress) -> jax.Array:
        live = jnp.count_nonzero(now.slots.budget)
        return (now.passes < passes) & (jax.lax.pmax(live, sharding.RULES["rows"]) > floor)

    shape = (passes, len(slots.budget), len(offsets))
    blank = Drawn(
        jnp.zeros(shape[:2], jnp.int32), *(jnp.zeros(shape, dtype) for dtype in ("int32", "float32", "float32"))
    )
    if keeps_routes and (experts := model.arch.experts):
        blank = blank._replace(routes=_compact(model.arch, jnp.zeros((*shape, model.arch.layers, experts.active))))
    done = jax.lax.while_loop(is_busy, one_pass, _Progress(jnp.int32(0), slots, state, blank))
    return done.state, done.drawn


def _compact(arch: Architecture, routes: Any) -> jax.Array | None:
    """A step keeps them for every token, so up to 256 experts they take a byte each."""
    return routes.astype(np.min_scalar_type(arch.experts.count - 1)) if arch.experts else None
