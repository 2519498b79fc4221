"""Runs the schedulers' plans on the devices."""

import collections
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from ripo_jax.cluster import hosts, sharding
from ripo_jax.core import watchdog
from ripo_jax.core.episodes import Episode
from ripo_jax.core.reuse import reused
from ripo_jax.models import backends, kv_cache
from ripo_jax.models.architecture import Architecture
from ripo_jax.models.kernels.xla import PAGES_PER_BLOCK
from ripo_jax.models.kv_cache import Cache, spread_kv_heads
from ripo_jax.models.transformer import Transformer
from ripo_jax.sampler import drafts, programs
from ripo_jax.sampler.drafts import Draft
from ripo_jax.sampler.ending import Ending, Fate
from ripo_jax.sampler.replicas import Replicas
from ripo_jax.sampler.sampling import Sampling
from ripo_jax.sampler.scheduler import Plan, Scheduler, pages_for
from ripo_jax.sampler.sizes import Sizes

_GPU_OPTIONS = {
    "xla_disable_hlo_passes": "rematerialization",  # it counts the cache twice, and then repeats work to save memory
    "xla_gpu_dot_merger_threshold_mb": 0,  # merging products would join their weights anew for every token
    "xla_gpu_enable_triton_gemm": False,  # with few rows cuBLAS is faster, and needs no tuning
}


Stream = Generator[list[Draft], None, None]  # after each dispatch, the answers that it ended

_replicas = reused(Replicas)


class _Demand(NamedTuple):
    """The most that any replica needs of the next dispatch."""

    pieces: int
    copies: int
    running: int
    backlog: bool
    parked: int


class Sampler:
    """Generates answers on the trainer's devices, regrouped as replicas that each have their own cache.

    Each host schedules its own replicas, but every program runs on all devices, so before each dispatch the hosts agree
    on its shapes. Programs on one host's devices alone would need no agreement, but the TPU compiler rejects their
    collectives on a v5e pod.
    """

    def __init__(
        self,
        arch: Architecture,
        mesh: Mesh,
        dtype: DTypeLike,
        sampling: Sampling,
        sizes: Sizes,
        attention: backends.Backend = backends.XLA,
    ) -> None:
        self._sampling = sampling
        self.sizes = sizes
        self.replicas = _replicas(arch, mesh, dtype, sizes.tensor, sizes.unrolled)
        self._mesh = self.replicas.mesh
        self.slots = len(self.replicas) * sizes.slots
        self._table_width = PAGES_PER_BLOCK * pages_for(sizes.max_tokens, PAGES_PER_BLOCK * sizes.page_size)
        self.counts: collections.Counter[str] = collections.Counter()  # this host's work in the last rollout

        kv_heads = spread_kv_heads(arch.heads, arch.kv_heads, sizes.tensor)
        pages = (arch.layers, sizes.pages, sizes.page_size)
        like = kv_cache.abstract(attention, pages, kv_heads, arch.head_dim, dtype, sizes.tensor)
        placed = sharding.named(self._mesh, ("rows", "heads"), (len(self.replicas), len(like[0])))
        self._by_replica = sharding.named(self._mesh, ("rows",), (len(self.replicas),))
        self._new_cache = _cache_maker(len(self.replicas), like, placed)
        self._prefill = _per_replica(placed, programs.prefill)
        self._copy_pages = _per_replica(placed, programs.copy_pages)
        self._decode = _per_replica(placed, programs.decode, sampling, sizes.horizon, attention)

    def generate(
        self,
        model: Transformer,
        prompts: Sequence[Sequence[int]],
        group_size: int,
        max_new_tokens: int | np.ndarray,
        key: jax.Array,
    ) -> list[list[Episode]]:
        """`group_size` answers to each prompt, all drawn by this host. There is one limit, or one for each answer."""
        lists = drafts.blank(prompts, group_size, max_new_tokens, self.sizes.slots)
        stream = self.stream(model, lists, key, Ending(self._sampling.stop_ids))
        answers = {draft.number: draft.episode() for ended in stream for draft in ended}
        return [[answers[q * group_size + g] for g in range(group_size)] for q in range(len(prompts))]

    def stream(self, model: Transformer, lists: list[list[Draft]], key: jax.Array, ending: Ending) -> Stream:
        """Completes this host's drafts in place. After each dispatch it yields those that have ended.

        Every host must read its stream equally far. The copy of the weights and the cache last only as long as it does.
        """
        sizes = self.sizes
        own = self.replicas.own
        queue = collections.deque(lists)
        for draft in (draft for group in lists for draft in group):
            if not 0 < len(draft.prompt.tokens) <= (room := sizes.max_tokens - draft.limit):
                raise ValueError(f"A prompt has {len(draft.prompt.tokens)} tokens, not 1 to {room}.")
        schedulers = {r: Scheduler(queue, sizes.slots, sizes.pages, sizes.page_size, sizes.horizon) for r in own}
        self.counts.clear()
        model = self.replicas.copy(model)
        key = sharding.put(key, sharding.replicated(self._mesh))
        cache = self._new_cache()
        while True:
            plans = {r: scheduler.plan() for r, scheduler in schedulers.items()}
            demand = _agree(schedulers, plans)
            ended = []
            if not (demand.running or demand.parked):
                return
            if demand.running:
                with jax.set_mesh(self._mesh):
                    cache = self._run_prefill(model, cache, plans, demand.pieces)
                    if demand.copies:
                        cache = self._run_copies(cache, plans)
                    cache, drawn = self._run_decode(model, cache, key, schedulers, demand)
                for r, scheduler in schedulers.items():
                    own_drawn = programs.Drawn(*(x[r] for x in drawn))
                    ended += _settle(scheduler, _record(scheduler, own_drawn, ending))
            unparked = ending.unparked(wait=not demand.running)
            for scheduler in schedulers.values():
                ended += _settle(scheduler, [(draft, fate) for draft, fate in unparked if draft in scheduler.parked])
            self.counts["pauses"] = sum(scheduler.pauses for scheduler in schedulers.values())
            yield ended

    def trace(self) -> dict[str, jax.stages.Traced]:
        """Prefill and decode at their largest shapes, for compiling without weights."""
        sizes = self.sizes
        model = self.replicas.abstract
        cache = self._new_cache.eval_shape()
        with jax.set_mesh(self._mesh):
            shared = (model, jax.eval_shape(jax.random.key, 0), np.int32(0))
            return {
                "prefill": self._prefill.trace(model, cache, self._blank_pieces(sizes.prefill_rows)),
                "decode": self._decode.trace(shared, cache, self._blank_slots(sizes.slots)),
            }

    def _run_prefill(self, model: Transformer, cache: Cache, plans: dict[int, Plan], most: int) -> Cache:
        sizes = self.sizes
        for first in range(0, most, sizes.prefill_rows):
            rows = _smallest(sizes.prefill_batches, min(most - first, sizes.prefill_rows))
            tokens, start, length, tables = batch = self._blank_pieces(rows)
            for r, plan in plans.items():
                for b, piece in enumerate(plan.pieces[first : first + rows]):
                    tokens[r, b, : len(piece.tokens)] = piece.tokens
                    tables[r, b, : len(piece.pages)] = piece.pages
                    start[r, b] = piece.start
                    length[r, b] = len(piece.tokens)
            cache, _ = self._prefill(model, cache, sharding.put(batch, self._by_replica))
            self.counts["prefill_tokens"] += int(length.sum())
        return cache

    def _run_copies(self, cache: Cache, plans: dict[int, Plan]) -> Cache:
        (pairs,) = self._blank(self.sizes.slots, (2,))
        for r, plan in plans.items():
            pairs[r, : len(plan.copies)] = np.reshape(plan.copies, (-1, 2))
        return self._copy_pages(None, cache, sharding.put(pairs, self._by_replica))[0]

    def _run_decode(
        self, model: Transformer, cache: Cache, key: jax.Array, schedulers: dict[int, Scheduler], demand: _Demand
    ) -> tuple[Cache, programs.Drawn]:
        batches = self.sizes.decode_batches
        most = demand.running
        rows = _smallest(batches, most)
        token, position, budget, sample, tables = slots = self._blank_slots(rows)
        for r, scheduler in schedulers.items():
            for b, draft in enumerate(scheduler.running):
                token[r, b] = (draft.tokens or draft.prompt.tokens)[-1]
                position[r, b] = draft.position
                budget[r, b] = scheduler.budget(draft)
                sample[r, b] = draft.sample
                tables[r, b, : len(draft.pages)] = draft.pages
        # Come back early when there are slots enough to refill, or when a smaller batch would do.
        if demand.backlog:
            floor = most - max(most // 8, 1)
        else:
            floor = max((size for size in batches if size < rows), default=0)
        cache, drawn = self._decode((model, key, np.int32(floor)), cache, sharding.put(slots, self._by_replica))
        drawn = jax.device_get(drawn)
        self.counts["decode_steps"] += int(drawn.length.max())
        watchdog.progress()
        return cache, drawn

    def _blank_pieces(self, rows: int) -> Any:
        return programs.Pieces(*self._blank(rows, (self.sizes.page_size,), (), (), (self._table_width,)))

    def _blank_slots(self, rows: int) -> Any:
        return programs.Slots(*self._blank(rows, (), (), (), (), (self._table_width,)))

    def _blank(self, rows: int, *shapes: tuple[int, ...]) -> list[Any]:
        return [np.zeros((len(self.replicas), rows, *shape), np.int32) for shape in shapes]


def _record(scheduler: Scheduler, drawn: programs.Drawn, ending: Ending) -> list[tuple[Draft, Fate]]:
    """Appends what one replica drew to its answers."""
    for b, draft in enumerate(scheduler.running):
        tokens, logp, entropy = (x[: drawn.length[b], b].tolist() for x in drawn[1:])
        draft.append(tokens, logp, entropy)
    return [(draft, ending.advance(draft, int(drawn.length[b]))) for b, draft in enumerate(scheduler.running)]


def _settle(scheduler: Scheduler, fates: list[tuple[Draft, Fate]]) -> list[Draft]:
    """Tells the scheduler, and returns the answers that ended."""
    for draft, fate in fates:
        if fate == "ended":
            scheduler.release(draft)
        elif fate == "parked":
            scheduler.park(draft)
        elif draft in scheduler.parked:
            scheduler.resume(draft)
    return [draft for draft, fate in fates if fate == "ended"]


def _agree(schedulers: dict[int, Scheduler], plans: dict[int, Plan]) -> _Demand:
    own = [
        (len(plans[r].pieces), len(plans[r].copies), len(s.running), s.backlog, len(s.parked))
        for r, s in schedulers.items()
    ]
    return _Demand(*np.max(hosts.gather(lambda: np.max(own, axis=0).tolist()), axis=0).tolist())


def _smallest(sizes: list[int], needed: int) -> int:
    return next(size for size in sizes if size >= needed)


@reused
def _cache_maker(replicas: int, like: Cache, placed: NamedSharding) -> Any:
    return jax.jit(lambda: jax.tree.map(lambda x: jnp.zeros((replicas, *x.shape), x.dtype), like), out_shardings=placed)


@reused
def _per_replica(cache: Any, program: Callable[..., tuple[Cache, Any]], *settings: Any) -> Any:
    """Jits `program(*settings, shared, cache, inputs)` so that each replica runs it on its slice of the last two."""

    def on_slice(shared: Any, *sliced: Any) -> Any:
        own = jax.tree.map(lambda x: x[0], sliced)
        return jax.tree.map(lambda x: x[None], program(*settings, shared, *own))

    on_slice.__name__ = program.__name__  # for profiles and compilation logs
    rows = PartitionSpec(sharding.RULES["rows"])
    mapped = jax.shard_map(
        on_slice,
        mesh=cache.mesh,
        in_specs=(PartitionSpec(), rows, rows),
        out_specs=rows,
        axis_names=frozenset(sharding.RULES["rows"]),  # the tensor axis is left to the compiler
        check_vma=False,
    )
    options = _GPU_OPTIONS if cache.mesh.devices.flat[0].platform == "gpu" else None
    placed = (cache, sharding.replicated(cache.mesh))
    return jax.jit(mapped, donate_argnums=1, out_shardings=placed, compiler_options=options)
