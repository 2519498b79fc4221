"""Runs the schedulers' plans on the devices."""

import collections
import operator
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
from ripo_jax.models.kv_cache import Cache, spread_kv_heads
from ripo_jax.models.transformer import Transformer
from ripo_jax.sampler import drafts, lookup, programs, replicas
from ripo_jax.sampler.drafts import Draft, SharedPrompt
from ripo_jax.sampler.ending import Ending, Fate
from ripo_jax.sampler.inputs import Inputs
from ripo_jax.sampler.programs import ReplicaState
from ripo_jax.sampler.routes import Recorder
from ripo_jax.sampler.sampling import Sampling
from ripo_jax.sampler.scheduler import Plan, Scheduler
from ripo_jax.sampler.sizes import Sizes
from ripo_jax.sampler.speculation import PLAIN, Acceptance, Speculation

_GPU_OPTIONS = {
    "xla_disable_hlo_passes": "rematerialization",  # it counts the cache twice, and then repeats work to save memory
    "xla_gpu_dot_merger_threshold_mb": 0,  # merging products would join their weights anew for every token
    "xla_gpu_enable_triton_gemm": False,  # with few rows cuBLAS is faster, and needs no tuning
}
_STRETCHES = 64  # of text that one dispatch enters in a replica's table

Stream = Generator[list[Draft], None, None]  # after each dispatch, the answers that it ended

_replicas = reused(replicas.Replicas)


class _Demand(NamedTuple):
    """The most that any replica needs of the next dispatch."""

    pieces: int
    copies: int
    running: int
    backlog: bool
    parked: int
    context: int  # the running answers' tokens, with their prompts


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
        speculation: Speculation = PLAIN,
        keeps_routes: bool = False,
    ) -> None:
        """With `keeps_routes`, the answers of a mixture of experts say which ones their tokens visited."""
        arch = arch.within(sizes.max_tokens)
        self._keeps_routes = keeps_routes and bool(arch.experts)
        self._sampling = sampling
        self._speculation = speculation
        self._can_share_reads = attention == backends.XLA and sizes.siblings > 1
        self.sizes = sizes
        self.replicas = _replicas(arch, mesh, dtype, sizes.tensor, sizes.unrolled, sizes.spread)
        self._mesh = self.replicas.mesh
        self.slots = len(self.replicas) * sizes.slots
        self._inputs = Inputs(len(self.replicas), sizes)
        # Of the last rollout: this host's pauses and prefill, and all hosts' decoding.
        self.counts: collections.Counter[str] = collections.Counter()

        kv_heads = spread_kv_heads(arch.heads, arch.kv_heads, sizes.tensor)
        pages = (arch.layers, sizes.pages, sizes.page_size)
        like = kv_cache.abstract(attention, pages, kv_heads, arch.head_dim, dtype, sizes.tensor)
        placed = sharding.named(self._mesh, ("rows", "heads"), (len(self.replicas), len(like[0])))
        self._by_replica = sharding.named(self._mesh, ("rows",), (len(self.replicas),))
        self._new_cache = _zeros_maker(len(self.replicas), like, placed)
        self._prefill = _per_replica(placed, programs.prefill, self._keeps_routes)
        self._copy_pages = _per_replica(placed, programs.copy_pages)
        table = jax.ShapeDtypeStruct((lookup.entries(sizes.pages * sizes.page_size),), jnp.uint32)
        self._new_table = _zeros_maker(len(self.replicas), table, self._by_replica)
        self._remember = _per_replica(self._by_replica, programs.remember)
        states = ReplicaState(placed, self._by_replica)  # type: ignore[arg-type]
        self._decode = {
            n: _per_replica(states, programs.decode, sampling, sizes.passes, n, attention, self._keeps_routes)
            for n in speculation.options
        }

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
        self.counts.clear()  # also if the stream is never read
        return self._stream(model, lists, key, ending)

    def _stream(self, model: Transformer, lists: list[list[Draft]], key: jax.Array, ending: Ending) -> Stream:
        sizes = self.sizes
        own = self.replicas.own
        queue = collections.deque(lists)
        for draft in (draft for group in lists for draft in group):
            if not 0 < len(draft.prompt.tokens) <= (room := sizes.max_tokens - draft.limit):
                raise ValueError(f"A prompt has {len(draft.prompt.tokens)} tokens, not 1 to {room}.")
        schedulers = {r: Scheduler(queue, sizes.slots, sizes.pages, sizes.page_size, sizes.passes) for r in own}
        recorders = {r: Recorder(sizes.page_size) for r in own if self._keeps_routes}
        shares_reads = self._can_share_reads and any(hosts.gather(lambda: self._inputs.has_long_prompts(lists)))
        model = self.replicas.copy(model)
        key = sharding.put(key, sharding.replicated(self._mesh))
        cache = self._new_cache()
        table = None
        by_prompt = {group[0].prompt: group for group in lists}
        acceptance = Acceptance()
        while True:
            plans = {r: scheduler.plan() for r, scheduler in schedulers.items()}
            demand = _agree(schedulers, plans)
            ended = []
            if not (demand.running or demand.parked):
                return
            if demand.running:
                rows, floor = sizes.decode_batch(demand.running, demand.backlog)
                proposals = self._speculation.proposals(rows, demand.context, acceptance)
                with jax.set_mesh(self._mesh):
                    cache = self._run_prefill(model, cache, plans, demand, recorders)
                    if proposals:
                        table = self._run_remember(table, schedulers, by_prompt)
                    shared = (model, key, np.int32(floor))
                    slots = self._inputs.slots(rows, schedulers, shares_reads)
                    (cache, table), drawn = self._run_decode(shared, ReplicaState(cache, table), slots, proposals)
                acceptance.count(np.asarray(drawn.kept), proposals)
                for r, scheduler in schedulers.items():
                    own_drawn = jax.tree.map(operator.itemgetter(r), drawn)
                    ended += _settle(scheduler, _record(scheduler, own_drawn, ending, recorders.get(r)))
                    scheduler.horizon = sizes.passes * (1 + proposals)
            unparked = ending.unparked(wait=not demand.running)
            for scheduler in schedulers.values():
                ended += _settle(scheduler, [(draft, fate) for draft, fate in unparked if draft in scheduler.parked])
            self.counts["pauses"] = sum(scheduler.pauses for scheduler in schedulers.values())
            yield ended

    def trace(self) -> dict[str, jax.stages.Traced]:
        """The programs at their largest shapes, for compiling without weights."""
        sizes = self.sizes
        inputs = self._inputs
        model = self.replicas.abstract
        cache = self._new_cache.eval_shape()
        with jax.set_mesh(self._mesh):
            shared = (model, jax.eval_shape(jax.random.key, 0), np.int32(0))
            traced = {"prefill": self._prefill.trace(model, cache, inputs.pieces(sizes.prefill_rows, {}))}
            if 0 in self._decode:
                slots = inputs.slots(sizes.slots, {}, self._can_share_reads)
                traced["decode"] = self._decode[0].trace(shared, ReplicaState(cache, None), slots)
            rows, proposals = self._speculation.widest(sizes)
            if proposals:
                state = ReplicaState(cache, self._new_table.eval_shape())
                slots = inputs.slots(rows, {}, self._can_share_reads)
                traced["speculate"] = self._decode[proposals].trace(shared, state, slots)
                traced["remember"] = self._remember.trace(None, state.table, inputs.stretches(_STRETCHES, {}))
            return traced

    def _run_prefill(
        self, model: Transformer, cache: Cache, plans: dict[int, Plan], demand: _Demand, recorders: dict[int, Recorder]
    ) -> Cache:
        sizes = self.sizes
        for first in range(0, demand.pieces, sizes.prefill_rows):
            rows = next(n for n in sizes.prefill_batches if n >= min(demand.pieces - first, sizes.prefill_rows))
            pieces = {r: plan.pieces[first : first + rows] for r, plan in plans.items()}
            batch = self._inputs.pieces(rows, pieces)
            cache, routes = self._prefill(model, cache, self._put(batch))
            for r, recorder in recorders.items():
                recorder.prefilled(pieces[r], np.asarray(routes)[r])
            self.counts["prefill_tokens"] += int(batch.length.sum())
        if demand.copies:
            pairs = self._inputs.copies(sizes.slots, {r: plan.copies for r, plan in plans.items()})
            cache, _ = self._copy_pages(None, cache, self._put(pairs))
        return cache

    def _run_remember(
        self, table: jax.Array | None, schedulers: dict[int, Scheduler], by_prompt: dict[SharedPrompt, list[Draft]]
    ) -> jax.Array:
        """Enters the text that the device has not: prompts, tools' replies, and what was drawn without proposals."""
        table = self._new_table() if table is None else table
        unseen = {}
        for r, scheduler in schedulers.items():
            prompts = dict.fromkeys(draft.prompt for draft in scheduler.running)
            unseen[r] = list(lookup.unseen(by_prompt[prompt] for prompt in prompts))
        most = max(hosts.gather(lambda: max(map(len, unseen.values()))))
        for first in range(0, most, _STRETCHES):
            batch = self._inputs.stretches(
                _STRETCHES, {r: own[first : first + _STRETCHES] for r, own in unseen.items()}
            )
            table, _ = self._remember(None, table, self._put(batch))
        return table

    def _run_decode(
        self, shared: tuple[Any, ...], state: ReplicaState, slots: programs.Slots, proposals: int
    ) -> tuple[ReplicaState, programs.Drawn]:
        """A program without proposals does not get the table, so it is the same whether there is one or not."""
        given = state if proposals else ReplicaState(state.cache, None)
        (cache, table), drawn = self._decode[proposals](shared, given, self._put(slots))
        drawn = jax.device_get(drawn)
        self.counts["decode_steps"] += int(drawn.kept.any(axis=(0, 2)).sum())
        self.counts["answer_passes"] += int(np.count_nonzero(drawn.kept))
        self.counts["drawn_tokens"] += int(drawn.kept.sum())
        watchdog.progress()
        return ReplicaState(cache, table if proposals else state.table), drawn

    def _put(self, inputs: Any) -> Any:
        return sharding.put(inputs, self._by_replica)


def _record(
    scheduler: Scheduler, drawn: programs.Drawn, ending: Ending, recorder: Recorder | None
) -> list[tuple[Draft, Fate]]:
    """Appends what one replica drew to its answers."""
    queries = drawn.tokens.shape[-1]
    is_kept = np.arange(queries) < drawn.kept[..., None]
    fates = []
    for b, draft in enumerate(scheduler.running):
        tokens, logp, entropy = (x[:, b][is_kept[:, b]].tolist() for x in (drawn.tokens, drawn.logp, drawn.entropy))
        if recorder:
            recorder.decoded(draft, drawn.routes[:, b][is_kept[:, b]])
        draft.append(tokens, logp, entropy)
        if queries > 1:  # the device has entered them in its table
            draft.seen = len(draft.tokens)
        fates.append((draft, ending.advance(draft, len(tokens))))
    return fates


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
        (len(plans[r].pieces), len(plans[r].copies), len(s.running), s.backlog, len(s.parked), s.context)
        for r, s in schedulers.items()
    ]
    return _Demand(*np.max(hosts.gather(lambda: np.max(own, axis=0).tolist()), axis=0).tolist())


@reused
def _zeros_maker(replicas: int, like: Any, placed: NamedSharding) -> Any:
    """A program that gives each replica zeros in the shapes of `like`."""
    return jax.jit(lambda: jax.tree.map(lambda x: jnp.zeros((replicas, *x.shape), x.dtype), like), out_shardings=placed)


@reused
def _per_replica(placed: Any, program: Callable[..., tuple[Any, Any]], *settings: Any) -> Any:
    """Jits `program(*settings, shared, state, inputs)` so that each replica runs it on its slice of the last two.

    The state is donated, and comes back as `placed` says.
    """
    mesh = jax.tree.leaves(placed)[0].mesh

    def on_slice(shared: Any, *sliced: Any) -> Any:
        own = jax.tree.map(lambda x: x[0], sliced)
        return jax.tree.map(lambda x: x[None], program(*settings, shared, *own))

    def cut(part: Any) -> Any:
        return replicas.by_replica(part) if isinstance(part, Transformer) else PartitionSpec()

    def mapped(shared: Any, state: Any, inputs: Any) -> Any:
        rows = PartitionSpec(sharding.RULES["rows"])
        return jax.shard_map(
            on_slice,
            mesh=mesh,
            in_specs=(jax.tree.map(cut, shared, is_leaf=lambda part: isinstance(part, Transformer)), rows, rows),
            out_specs=rows,
            axis_names=frozenset(sharding.RULES["rows"]),  # the tensor axis is left to the compiler
            check_vma=False,
        )(shared, state, inputs)

    mapped.__name__ = program.__name__  # for profiles and compilation logs
    options = _GPU_OPTIONS if mesh.devices.flat[0].platform == "gpu" else None
    outputs = (placed, sharding.replicated(mesh))
    return jax.jit(mapped, donate_argnums=1, out_shardings=outputs, compiler_options=options)
