"""Turns the sampler's drafts into episodes, and with a tool lets each have several turns. It never touches a device."""

import concurrent.futures
import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from ripo_jax import config
from ripo_jax.core.episodes import Episode
from ripo_jax.core.problem import Problem
from ripo_jax.environments.tool import Reply, Tool
from ripo_jax.models.tokenizer import Tokenizer
from ripo_jax.sampler.drafts import Draft
from ripo_jax.sampler.ending import Ending, Fate

_PATIENCE_S = 0.1  # after this the hosts compare notes, and look for a request to stop


def wait_a_moment(calls: Iterable[concurrent.futures.Future[Reply]]) -> None:
    concurrent.futures.wait(calls, _PATIENCE_S, concurrent.futures.FIRST_COMPLETED)


@dataclasses.dataclass
class _Notes:
    """What an episode in progress has beside the sampler's draft. The fields are those of `Episode`."""

    problem: Problem
    inserted: list[int] = dataclasses.field(default_factory=list)  # the places of the tokens that a tool wrote
    turns: tuple[int, ...] = ()
    failed_calls: int = 0
    carried: int = 0


class OneTurn(Ending):
    """Episodes that end where the model first stops."""

    def __init__(self, stop_ids: Sequence[int]) -> None:
        super().__init__(stop_ids)
        self._notes: dict[Draft, _Notes] = {}
        self.pending: dict[Draft, concurrent.futures.Future[Reply]] = {}  # calls of the tool that are under way
        self.failures: list[str] = []  # the causes of those that failed

    def begin(self, draft: Draft, problem: Problem, earlier: Episode | None = None) -> None:
        """Takes on a blank draft. It goes on from an `earlier` step's part of the episode, if there is one."""
        if earlier is None:
            self._notes[draft] = _Notes(problem)
            return
        draft.append(earlier.tokens.tolist(), earlier.logp.tolist(), earlier.entropy.tolist())
        inserted = np.flatnonzero(~earlier.mask).tolist()
        self._notes[draft] = _Notes(problem, inserted, earlier.turns, earlier.failed_calls, earlier.carried)

    def episode(self, draft: Draft) -> Episode:
        notes = self._notes[draft]
        episode = draft.episode()
        episode.mask[notes.inserted] = False
        return dataclasses.replace(episode, turns=notes.turns, failed_calls=notes.failed_calls, carried=notes.carried)


class WithTool(OneTurn):
    """Episodes in which a tool replies to the model's turns.

    The device knows only stop tokens. So it may draw a few tokens past a turn's end, and they are dropped here.
    """

    def __init__(self, tool: Tool, limits: config.ToolUse, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer.stop_ids)
        self._tool = tool
        self._limits = limits
        self._tokenizer = tokenizer
        self._reach = max(len(stop.encode()) for stop in tool.stops) + 1  # tokens, of a byte or more each

    def advance(self, draft: Draft, new: int) -> Fate:
        notes = self._notes[draft]
        start = notes.turns[-1] if notes.turns else 0
        last = min(start + (self._limits.turn_tokens or draft.limit), draft.limit)
        stop = self._first_stop(draft.tokens, start, len(draft.tokens) - new, min(len(draft.tokens), last))
        draft.cut(stop or last)
        draft.finished = draft.tokens[-1] in self._stop_ids
        if not (stop or draft.finished or len(draft.tokens) == last):
            return "running"
        turn = self._tokenizer.decode(draft.tokens[start : len(draft.tokens) - draft.finished])
        if not self._tool.wants_reply(turn):
            draft.finished |= bool(stop)
        elif len(notes.turns) < self._limits.max_calls and len(draft.tokens) < draft.limit:
            self.pending[draft] = self._call(turn, notes.problem)
            return "parked"
        return "ended"

    def unparked(self, wait: bool) -> list[tuple[Draft, Fate]]:
        """Appends the replies that have come."""
        if wait:
            wait_a_moment(self.pending.values())
        come = [draft for draft, future in self.pending.items() if future.done()]
        return [(draft, self._insert(draft, self.pending.pop(draft).result())) for draft in come]

    def _call(self, turn: str, problem: Problem) -> concurrent.futures.Future[Reply]:
        return self._tool.reply(turn, problem)

    def _first_stop(self, tokens: list[int], start: int, old: int, end: int) -> int | None:
        """The fewest tokens, more than `old`, with which the turn from `start` holds a stop."""

        def has_stop(length: int) -> bool:
            text = self._tokenizer.decode(tokens[max(start, old - self._reach) : length])
            return any(stop in text for stop in self._tool.stops)

        return next(filter(has_stop, range(old + 1, end + 1))) if has_stop(end) else None

    def _insert(self, draft: Draft, reply: Reply) -> Fate:
        """A reply that leaves no room to answer it is left out, and the answer ends."""
        notes = self._notes[draft]
        if reply.failure:
            self.failures.append(reply.failure)
            notes.failed_calls += 1
        tokens = self._encode(reply)
        end = len(draft.tokens) + len(tokens)
        if end >= draft.limit:
            return "ended"
        notes.inserted += range(len(draft.tokens), end)
        notes.turns += (end,)
        draft.append(tokens, logp=[0.0] * len(tokens), entropy=[0.0] * len(tokens))
        draft.finished = False
        return "running"

    def _encode(self, reply: Reply) -> list[int]:
        limit = self._limits.reply_tokens
        tokenizer = self._tokenizer
        # A huge reply is cut before it is encoded. Half a surrogate pair, as JSON may hold, cannot be encoded at all.
        text = reply.text[: 64 * limit].encode(errors="replace").decode()
        return tokenizer.encode(reply.before) + tokenizer.encode_plain(text)[:limit] + tokenizer.encode(reply.after)
