"""Runs the schedulers' plans on the devices."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from ripo_jax import sharding
from ripo_jax.episodes import Answer
from ripo_jax.models import weights
from ripo_jax.models.architecture import Architecture
from ripo_jax.models.attention import PAGES_PER_BLOCK, Cache
from ripo_jax.models.transformer import Transformer
from ripo_jax.rollout import programs
from ripo_jax.rollout.sampling import Sampling
from ripo_jax.rollout.scheduler import Draft, Piece, Prompt, Scheduler, pages_for
from ripo_jax.rollout.sizes import Sizes


class Sampler:
    """Generates answers on the trainer's devices, regrouped as replicas that each have their own cache."""

    def __init__(self, arch: Architecture, mesh: Mesh, dtype: DTypeLike, sampling: Sampling, sizes: Sizes) -> None:
        self._sampling, self._sizes = sampling, sizes
        self._mesh = mesh = sharding.sampler_mesh(mesh, sizes.tensor)
        self._replicas = sharding.ways(mesh, "rows")
        self._table_width = PAGES_PER_BLOCK * pages_for(sizes.max_tokens, PAGES_PER_BLOCK * sizes.page_size)
        self.counts: collections.Counter[str] = collections.Counter()  # the work of the last `generate`

        shape = (self._replicas, arch.layers, sizes.pages, sizes.page_size, arch.kv_heads, arch.head_dim)
        placed = sharding.named(mesh, ("rows", None, None, None, "heads", None), shape)
        self._new_cache = jax.jit(lambda: Cache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)), out_shardings=placed)
        self._copy_weights = jax.jit(
            functools.partial(optax.tree.cast, dtype=dtype), out_shardings=weights.shardings(arch, mesh)
        )
        self._prefill = _per_replica(programs.prefill, placed)
        self._copy_pages = _per_replica(programs.copy_pages, placed)
        self._decode = _per_replica(functools.partial(programs.decode, sampling, sizes.horizon), placed)

    def generate(
        self,
        model: Transformer,
        prompts: Sequence[Sequence[int]],
        group_size: int,
        max_new_tokens: int,
        key: jax.Array,
        on_answer: Callable[[int, Answer], None] = lambda sample, answer: None,
    ) -> list[list[Answer]]:
        """`group_size` answers to each prompt. `on_answer` sees each as it ends, numbered in the order returned.

        The copy of the weights and the cache last only as long as this call.
        """
        sizes = self._sizes
        queue: collections.deque[list[Draft]] = collections.deque()
        for q, tokens in enumerate(prompts):
            if not 0 < len(tokens) <= sizes.max_tokens - max_new_tokens:
                raise ValueError(f"Prompt {q} has {len(tokens)} tokens, not 1 to {sizes.max_tokens - max_new_tokens}.")
            prompt = Prompt([int(token) for token in tokens])
            queue.append([Draft(prompt, q * group_size + g, max_new_tokens) for g in range(group_size)])
        schedulers = [
            Scheduler(queue, sizes.slots, sizes.pages, sizes.page_size, sizes.horizon) for _ in range(self._replicas)
        ]
        answers: dict[int, Answer] = {}
        self.counts.clear()
        model, key = self._copy_weights(model), jax.device_put(key, sharding.replicated(self._mesh))
        with jax.set_mesh(self._mesh):
            cache = self._new_cache()
            while any(scheduler.running or scheduler.backlog for scheduler in schedulers):
                plans = [scheduler.plan() for scheduler in schedulers]
                cache = self._run_prefill(model, cache, [plan.pieces for plan in plans])
                cache = self._run_copies(cache, [plan.copies for plan in plans])
                cache, drawn = self._run_decode(model, cache, key, schedulers)
                for replica, scheduler in enumerate(schedulers):
                    for sample, answer in self._record(scheduler, programs.Drawn(*(x[replica] for x in drawn))):
                        answers[sample] = answer
                        on_answer(sample, answer)
        self.counts["pauses"] = sum(scheduler.pauses for scheduler in schedulers)
        return [[answers[q * group_size + g] for g in range(group_size)] for q in range(len(prompts))]

    def _run_prefill(self, model: Transformer, cache: Cache, pieces: list[list[Piece]]) -> Cache:
        sizes, most = self._sizes, max(map(len, pieces))
        for first in range(0, most, sizes.prefill_rows):
            rows = _smallest(sizes.prefill_batches, min(most - first, sizes.prefill_rows))
            tokens, start, length, tables = self._blank(rows, (sizes.page_size,), (), (), (self._table_width,))
            for r, replica in enumerate(pieces):
                for b, piece in enumerate(replica[first : first + rows]):
                    tokens[r, b, : len(piece.tokens)] = piece.tokens
                    tables[r, b, : len(piece.pages)] = piece.pages
                    start[r, b], length[r, b] = piece.start, len(piece.tokens)
            cache, _ = self._prefill(model, cache, programs.Pieces(tokens, start, length, tables))
            self.counts["prefill_tokens"] += int(length.sum())
        return cache

    def _run_copies(self, cache: Cache, copies: list[list[tuple[int, int]]]) -> Cache:
        if not any(copies):
            return cache
        (pairs,) = self._blank(self._sizes.slots, (2,))
        for r, replica in enumerate(copies):
            pairs[r, : len(replica)] = np.reshape(replica, (-1, 2))
        return self._copy_pages(None, cache, pairs)[0]

    def _run_decode(
        self, model: Transformer, cache: Cache, key: jax.Array, schedulers: list[Scheduler]
    ) -> tuple[Cache, programs.Drawn]:
        batches, most = self._sizes.decode_batches, max(len(scheduler.running) for scheduler in schedulers)
        rows = _smallest(batches, most)
        token, position, budget, sample, tables = self._blank(rows, (), (), (), (), (self._table_width,))
        for r, scheduler in enumerate(schedulers):
            for b, draft in enumerate(scheduler.running):
                token[r, b] = (draft.tokens or draft.prompt.tokens)[-1]
                position[r, b], budget[r, b], sample[r, b] = draft.position, scheduler.budget(draft), draft.sample
                tables[r, b, : len(draft.pages)] = draft.pages
        # Come back early when there are slots enough to refill, or when a smaller batch would do.
        if any(scheduler.backlog for scheduler in schedulers):
            floor = most - max(most // 8, 1)
        else:
            floor = max((size for size in batches if size < rows), default=0)
        slots = programs.Slots(token, position, budget, sample, tables)
        cache, drawn = self._decode((model, key, np.int32(floor)), cache, slots)
        drawn = jax.device_get(drawn)
        self.counts["decode_steps"] += int(drawn.length.max())
        return cache, drawn

    def _record(self, scheduler: Scheduler, drawn: programs.Drawn) -> list[tuple[int, Answer]]:
        """Appends what one replica drew to its answers, and returns those that ended."""
        ended = []
        for b, draft in enumerate(list(scheduler.running)):
            new = (slice(drawn.length[b]), b)
            draft.tokens += drawn.tokens[new].tolist()
            draft.logp += drawn.logp[new].tolist()
            draft.entropy += drawn.entropy[new].tolist()
            finished = draft.tokens[-1] in self._sampling.stop_ids
            if finished or len(draft.tokens) == draft.limit:
                scheduler.release(draft)
                tokens, (logp, entropy) = np.array(draft.tokens, np.int32), np.array([draft.logp, draft.entropy], "f")
                ended.append((draft.sample, Answer(tokens, logp, entropy, np.ones(len(tokens), bool), finished)))
        return ended

    def _blank(self, rows: int, *shapes: tuple[int, ...]) -> list[Any]:
        return [np.zeros((self._replicas, rows, *shape), np.int32) for shape in shapes]


def _smallest(sizes: list[int], needed: int) -> int:
    return next(size for size in sizes if size >= needed)


def _per_replica(program: Callable[[Any, Cache, Any], tuple[Cache, Any]], cache: NamedSharding) -> Callable[..., Any]:
    """Jits `program(shared, cache, inputs)` so that each replica runs it on its own slice of the last two."""

    def on_slice(shared: Any, *own: Any) -> Any:
        return jax.tree.map(lambda x: x[None], program(shared, *jax.tree.map(lambda x: x[0], own)))

    on_slice.__name__ = getattr(program, "func", program).__name__  # for profiles and compilation logs
    rows = PartitionSpec(sharding.RULES["rows"])
    mapped = jax.shard_map(
        on_slice,
        mesh=cache.mesh,
        in_specs=(PartitionSpec(), rows, rows),
        out_specs=rows,
        axis_names=frozenset(sharding.RULES["rows"]),  # the tensor axis is left to the compiler
        check_vma=False,
    )
    return jax.jit(mapped, donate_argnums=1, out_shardings=(cache, None))
