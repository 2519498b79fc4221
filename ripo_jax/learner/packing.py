"""Packs answers into micro-batches of a few fixed shapes. It never touches a device.

A row holds runs of one prompt followed by some of its answers. An answer's last token predicts nothing and is left
out; its first is predicted from the prompt's last position, which its group shares if the attention back end can
express that.
"""

import collections
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ripo_jax.core.episodes import Group, Routes
from ripo_jax.models.backends import XLA, Backend
from ripo_jax.models.experts import OWN_CHOICE


class MicroBatch(NamedTuple):
    """The input of one pass. All are [rows, T], a row to a device. Three of them list its scored tokens."""

    tokens: np.ndarray
    positions: np.ndarray
    visible_until: np.ndarray  # see `attention.packed`
    source: np.ndarray  # the index in the row whose hidden state predicts the target
    targets: np.ndarray
    destination: np.ndarray  # its flat index in the mini-batch's [Q, G, T], or −1 for padding
    routes: np.ndarray | None = None  # [rows, T, L, A] the experts that each input must visit, or `OWN_CHOICE`

    @classmethod
    def of(cls, make: Callable[[], Any]) -> "MicroBatch":
        """One without routes, whose arrays `make` gives."""
        return cls(*(make() for name in cls._fields if name != "routes"))


@dataclasses.dataclass
class _Row:
    number: int
    members: dict[int, list[int]] = dataclasses.field(default_factory=dict)  # group -> its answers here
    inputs: int = 0
    targets: int = 0
    count: int = 0  # of answers

    @property
    def answers(self) -> list[tuple[int, int]]:
        return [(q, g) for q, members in self.members.items() for g in members]


@dataclasses.dataclass(frozen=True)
class Packer:
    """Lays episodes out in rows."""

    rows: int  # per micro-batch
    row_tokens: int  # the usual row length; longer ones are used only when a single answer needs it
    max_prompt_tokens: int
    max_new_tokens: int
    attention: Backend = XLA
    snug: bool = False  # where compiling is cheap and no row waits for another: many lengths, and groups kept whole

    @functools.cached_property
    def lengths(self) -> list[int]:
        """Every row length that `pack` can give."""
        longest = self.max_prompt_tokens + self.max_new_tokens
        grain = self.attention.grain
        parts = 12 if self.snug else 4
        usual = {grain * math.ceil(self.row_tokens * n / parts / grain) for n in range(1, parts + 1)}
        long = {grain * math.ceil(longest * eighths / 8 / grain) for eighths in range(1, 9)}
        return sorted(usual | {length for length in long if length > max(usual)})

    def pack(self, groups: Sequence[Group], wanted: np.ndarray, replay: bool = False) -> list[MicroBatch]:
        """The answers that `wanted` [Q, G] marks. Each micro-batch is as short as it can be while spread evenly.

        With `replay` they have the sampler's routes, if any episode does.
        """
        example = next(filter(None, map(_first_routes, groups)), None) if replay else None
        need = {
            (q, g): len(groups[q].prompt) + len(groups[q].episodes[g].tokens) for q, g in np.argwhere(wanted).tolist()
        }
        batches = []
        while need:
            length = self._length_for(max(need.values()))
            rows = self._fill(groups, list(need), length)
            # Long rows are kept only for the answers that need them, with whatever fills the room beside those.
            urgent = [any(self._length_for(need[a]) == length for a in row.answers) for row in rows]
            rows = [row for _, row in sorted(zip(urgent, rows, strict=True), key=lambda pair: not pair[0])]
            for first in range(0, sum(urgent), self.rows):
                chosen = rows[first : first + self.rows]
                batches.append(self._arrays(groups, *self._shortest(groups, chosen, length), example))
                for answer in (answer for row in chosen for answer in row.answers):
                    del need[answer]
        return batches

    def _length_for(self, tokens: int) -> int:
        return next(length for length in self.lengths if length >= max(tokens, self.row_tokens))

    def _shortest(self, groups: Sequence[Group], rows: list[_Row], length: int) -> tuple[list[_Row], int]:
        for shorter in (n for n in self.lengths if n < length):
            spread = self._fill(groups, [answer for row in rows for answer in row.answers], shorter)
            if len(spread) <= self.rows and all(max(row.inputs, row.targets) <= shorter for row in spread):
                return spread, shorter
        return rows, length

    def _arrays(self, groups: Sequence[Group], rows: list[_Row], length: int, example: Routes | None) -> MicroBatch:
        out = MicroBatch.of(lambda: np.zeros((self.rows, length), np.int32))
        if example:
            out = out._replace(routes=np.full((self.rows, length, *example.answer.shape[1:]), OWN_CHOICE, np.int16))
        out.visible_until[:] = np.arange(length) + 1  # padding sees only itself
        out.destination[:] = -1
        for r, row in enumerate(rows):
            self._write_row(groups, row, jax.tree.map(operator.itemgetter(r), out))
        return out

    def _write_row(self, groups: Sequence[Group], row: _Row, out: MicroBatch) -> None:
        """Fills `out`, which holds one row of each array."""
        runs = list(row.members.items()) if self.attention.shares_prompts else [(q, [g]) for q, g in row.answers]
        end = 0  # of the inputs so far
        scored = 0  # targets so far
        for q, members in runs:
            group = groups[q]
            prompt = slice(end, end + len(group.prompt))
            out.tokens[prompt] = group.prompt
            out.positions[prompt] = np.arange(len(group.prompt))
            first = _first_routes(group)
            if out.routes is not None and first:
                out.routes[prompt] = np.concatenate([first.prompt, first.answer[:1]])
            end = prompt.stop
            for g in members:
                episode = group.episodes[g]
                inputs = np.arange(end, end + len(episode.tokens) - 1)
                end += len(inputs)
                out.tokens[inputs] = episode.tokens[:-1]
                out.positions[inputs] = len(group.prompt) + np.arange(len(inputs))
                out.visible_until[inputs] = end
                if out.routes is not None and first and episode.routes:
                    known = episode.routes.answer[1 : len(episode.tokens)]
                    out.routes[inputs[: len(known)]] = known

                sampled = np.flatnonzero(episode.mask)
                targets = slice(scored, scored + len(sampled))
                scored = targets.stop
                out.source[targets] = np.append(prompt.stop - 1, inputs)[sampled]
                out.targets[targets] = episode.tokens[sampled]
                out.destination[targets] = (q * len(group.episodes) + g) * self.max_new_tokens + sampled
            out.visible_until[prompt] = end

    def _fill(self, groups: Sequence[Group], answers: list[tuple[int, int]], length: int) -> list[_Row]:
        """First fit, group by group and longest first. A row that already has the answer's prompt is tried first."""
        size = {(q, g): len(groups[q].episodes[g].tokens) for q, g in answers}
        longest = {q: size[q, g] for q, g in sorted(answers, key=size.__getitem__)}
        unplaced: collections.Counter[int] = collections.Counter()  # inputs, by group
        for q, g in answers:
            unplaced[q] += size[q, g] - 1
        rows: list[_Row] = []
        holding: dict[int, list[_Row]] = collections.defaultdict(list)  # a group's prompt
        room = np.zeros(len(answers), int)  # the inputs that each row can still take, so that few need be tried
        for q, g in sorted(answers, key=lambda a: (-longest[a[0]], a[0], -size[a])):
            n = size[q, g]
            prompt = len(groups[q].prompt)
            unplaced[q] -= n - 1
            roomy = np.flatnonzero(room[: len(rows)] >= prompt + n - 1 + self.snug * unplaced[q])
            for row in itertools.chain(holding[q], (rows[r] for r in roomy), [_Row(len(rows))]):
                inputs = row.inputs + n - 1 + (0 if q in row.members and self.attention.shares_prompts else prompt)
                reserved = unplaced[q] if self.snug and q not in row.members else 0
                if max(inputs + reserved, row.targets + n) <= length and not self._full(row):
                    break
            if not row.members:
                rows.append(row)
            if q not in row.members:
                holding[q].append(row)
            row.members.setdefault(q, []).append(g)
            row.inputs = inputs
            row.targets = row.targets + n
            row.count = row.count + 1
            room[row.number] = 0 if self._full(row) else length - inputs
        return rows

    def _full(self, row: _Row) -> bool:
        return row.count == self.attention.answers_per_row


def _first_routes(group: Group) -> Routes | None:
    """A prompt goes one way for all its answers, whether or not they share it in a row. A changed one has none."""
    first = next((episode.routes for episode in group.episodes if episode.routes), None)
    return first if first and len(first.prompt) == len(group.prompt) - 1 else None
