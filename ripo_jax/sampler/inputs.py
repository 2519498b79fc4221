"""The arrays that the sampler's programs take, from what the schedulers have planned.

Each array has a first axis for the replicas. A host fills in its own, and `sharding.put` takes only those.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ripo_jax.models.kernels.xla import PAGES_PER_BLOCK, Siblings
from ripo_jax.sampler import lookup, programs
from ripo_jax.sampler.drafts import Draft, SharedPrompt
from ripo_jax.sampler.scheduler import Piece, Scheduler
from ripo_jax.sampler.sizes import Sizes


@dataclasses.dataclass(frozen=True)
class Inputs:
    """Makes batches of `rows` rows for each replica, and pads them with zeros."""

    replicas: int
    sizes: Sizes

    def pieces(self, rows: int, by_replica: Mapping[int, Sequence[Piece]]) -> programs.Pieces:
        tokens, start, length, tables = self._zeros(rows, (self.sizes.page_size,), (), (), (self.sizes.table_width,))
        for r, pieces in by_replica.items():
            for b, piece in enumerate(pieces):
                tokens[r, b, : len(piece.tokens)] = piece.tokens
                tables[r, b, : len(piece.pages)] = piece.pages
                start[r, b] = piece.start
                length[r, b] = len(piece.tokens)
        return programs.Pieces(tokens, start, length, tables)

    def copies(self, rows: int, by_replica: Mapping[int, Sequence[tuple[int, int]]]) -> np.ndarray:
        (pairs,) = self._zeros(rows, (2,))
        for r, copies in by_replica.items():
            pairs[r, : len(copies)] = np.reshape(copies, (-1, 2))
        return pairs

    def stretches(self, rows: int, by_replica: Mapping[int, Sequence[lookup.Stretch]]) -> lookup.Stretches:
        group, text, length = self._zeros(rows, (), (lookup.REACH + lookup.STRETCH,), ())
        for r, stretches in by_replica.items():
            for b, stretch in enumerate(stretches):
                group[r, b] = stretch.group
                text[r, b, : len(stretch.text)] = stretch.text
                length[r, b] = len(stretch.text) - lookup.REACH
        return lookup.Stretches(group, text, length)

    def slots(self, rows: int, schedulers: Mapping[int, Scheduler], shares_reads: bool) -> programs.Slots:
        recent, tables = self._zeros(rows, (lookup.REACH,), (self.sizes.table_width,))
        position, budget, sample, group = self._zeros(rows, (), (), (), ())
        for r, scheduler in schedulers.items():
            for b, draft in enumerate(scheduler.running):
                recent[r, b] = draft.last(lookup.REACH)
                position[r, b] = draft.position
                budget[r, b] = scheduler.budget(draft)
                sample[r, b] = draft.sample
                group[r, b] = draft.prompt.label
                tables[r, b, : len(draft.pages)] = draft.pages
        siblings = self._siblings(rows, schedulers) if shares_reads else None
        return programs.Slots(recent, position, budget, sample, group, tables, siblings)

    def has_long_prompts(self, groups: Sequence[Sequence[Draft]]) -> bool:
        """Whether most of these groups could share the read of a block. Looking for shared ones costs time too."""
        span = PAGES_PER_BLOCK * self.sizes.page_size
        return 2 * sum(len(group) > 1 and len(group[0].prompt.tokens) > span for group in groups) > len(groups)

    def _siblings(self, rows: int, schedulers: Mapping[int, Scheduler]) -> Siblings:
        size = self.sizes.siblings
        count = -(-2 * rows // size)  # enough if they are half full; the rows of further sets read by themselves
        members, pages = self._zeros(count, (size,), ())
        place: Any = np.full((self.replicas, rows), count * size, np.int32)
        for r, scheduler in schedulers.items():
            for n, own in enumerate(sibling_sets(scheduler.running, size)[:count]):
                members[r, n, : len(own)] = own
                pages[r, n] = _shared_blocks(scheduler.running[own[0]]) * PAGES_PER_BLOCK
                place[r, own] = n * size + np.arange(len(own))
        return Siblings(members, pages, place)

    def _zeros(self, rows: int, *shapes: tuple[int, ...]) -> list[Any]:
        return [np.zeros((self.replicas, rows, *shape), np.int32) for shape in shapes]


def sibling_sets(running: Sequence[Draft], size: int) -> list[list[int]]:
    """Up to `size` rows at a time with one prompt. The sets that save the most reading come first."""
    by_prompt: dict[SharedPrompt, list[int]] = {}
    for b, draft in enumerate(running):
        if _shared_blocks(draft):
            by_prompt.setdefault(draft.prompt, []).append(b)
    sets = [rows[i : i + size] for rows in by_prompt.values() for i in range(0, len(rows) - 1, size)]
    return sorted(sets, key=lambda rows: (len(rows) - 1) * _shared_blocks(running[rows[0]]), reverse=True)


def _shared_blocks(draft: Draft) -> int:
    """A block is read whole, so sharing a part of one costs more than it saves."""
    return len(draft.shared) // PAGES_PER_BLOCK
