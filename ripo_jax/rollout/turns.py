"""Where an answer ends, and with a tool where each of its turns does. It never touches a device."""

import concurrent.futures
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

from ripo_jax import config
from ripo_jax.core.problem import Problem
from ripo_jax.environments.tool import Reply, Tool
from ripo_jax.models.tokenizer import Tokenizer
from ripo_jax.sampler.drafts import Draft

Status = Literal["running", "parked", "ended"]
_PATIENCE_S = 0.1  # after this the hosts compare notes, and look for a request to stop


def wait_a_moment(calls: Iterable[concurrent.futures.Future[Reply]]) -> None:
    concurrent.futures.wait(calls, _PATIENCE_S, concurrent.futures.FIRST_COMPLETED)


class OneTurn:
    def __init__(self, stop_ids: Sequence[int]) -> None:
        self._stop_ids = stop_ids
        self.pending: dict[Draft, concurrent.futures.Future[Reply]] = {}
        self.failures: list[str] = []

    def advance(self, draft: Draft, new: int) -> Status:
        """What becomes of an answer whose last `new` tokens have just been drawn."""
        draft.finished = draft.tokens[-1] in self._stop_ids
        return "ended" if draft.finished or len(draft.tokens) == draft.limit else "running"

    def replies(self, wait: bool) -> list[tuple[Draft, Status]]:
        """Appends the replies that have come. With `wait`, gives the first a moment to come."""
        return []


class WithTool(OneTurn):
    """The device knows only stop tokens. So it may draw a few tokens past a turn's end, and they are dropped here."""

    def __init__(
        self, tool: Tool, limits: config.ToolUse, tokenizer: Tokenizer, problem_of: Callable[[Draft], Problem]
    ) -> None:
        super().__init__(tokenizer.stop_ids)
        self._tool = tool
        self._limits = limits
        self._tokenizer = tokenizer
        self._problem_of = problem_of
        self._reach = max(len(stop.encode()) for stop in tool.stops) + 1  # tokens, of a byte or more each

    def advance(self, draft: Draft, new: int) -> Status:
        start = draft.turns[-1] if draft.turns else 0
        last = min(start + (self._limits.turn_tokens or draft.limit), draft.limit)
        stop = self._first_stop(draft.tokens, start, len(draft.tokens) - new, min(len(draft.tokens), last))
        draft.cut(stop or last)
        draft.finished = draft.tokens[-1] in self._stop_ids
        if not (stop or draft.finished or len(draft.tokens) == last):
            return "running"
        turn = self._tokenizer.decode(draft.tokens[start : len(draft.tokens) - draft.finished])
        if not self._tool.wants_reply(turn):
            draft.finished |= bool(stop)
        elif len(draft.turns) < self._limits.max_calls and len(draft.tokens) < draft.limit:
            self.pending[draft] = self._call(turn, self._problem_of(draft))
            return "parked"
        return "ended"

    def replies(self, wait: bool) -> list[tuple[Draft, Status]]:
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

    def _insert(self, draft: Draft, reply: Reply) -> Status:
        """A reply that leaves no room to answer it is left out, and the answer ends."""
        if reply.failure:
            self.failures.append(reply.failure)
            draft.failed_calls += 1
        limit = self._limits.reply_tokens
        tokenizer = self._tokenizer
        # A huge reply is cut before it is encoded. Half a surrogate pair, as JSON may hold, cannot be encoded at all.
        text = reply.text[: 64 * limit].encode(errors="replace").decode()
        tokens = tokenizer.encode(reply.before) + tokenizer.encode_plain(text)[:limit] + tokenizer.encode(reply.after)
        if len(draft.tokens) + len(tokens) >= draft.limit:
            return "ended"
        draft.append(tokens, [0.0] * len(tokens), [0.0] * len(tokens), [False] * len(tokens))
        draft.turns = (*draft.turns, len(draft.tokens))
        draft.finished = False
        return "running"
