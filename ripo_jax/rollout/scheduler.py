"""Decides which answers are decoded and which pages of the cache they use. It never touches a device.

An answer's newest token is not in the cache: it is the input of its next decode step. So a group shares its prompt
but for the last token, and every token of an answer, the first too, comes from a decode step.
"""

import collections
import dataclasses
from typing import NamedTuple


@dataclasses.dataclass(eq=False)
class Prompt:
    tokens: list[int]
    pages: list[int] | None = None  # hold tokens[:-1]; None while they are not cached


@dataclasses.dataclass(eq=False)
class Draft:
    """An answer in progress."""

    prompt: Prompt
    sample: int  # it decides the random draws
    limit: int
    number: int = 0  # its place among the answers that were asked for
    tokens: list[int] = dataclasses.field(default_factory=list)
    logp: list[float] = dataclasses.field(default_factory=list)
    entropy: list[float] = dataclasses.field(default_factory=list)
    shared: list[int] = dataclasses.field(default_factory=list)  # the prompt's full pages
    own: list[int] = dataclasses.field(default_factory=list)

    @property
    def position(self) -> int:
        """Where its newest token stands."""
        return len(self.prompt.tokens) + len(self.tokens) - 1

    @property
    def pages(self) -> list[int]:
        return self.shared + self.own


class Piece(NamedTuple):
    """Up to a page of tokens to prefill."""

    tokens: list[int]
    start: int
    pages: list[int]


class Plan(NamedTuple):
    """What must reach the cache before the running answers are decoded."""

    pieces: list[Piece]  # first, and in this order
    copies: list[tuple[int, int]]  # (from, to): a prompt's last, partly filled page, once for each answer


def pages_for(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)


def fewest_pages(max_tokens: int, page_size: int) -> int:
    """Room for one sequence alone: its pages, the original of its prompt's last page, and page 0."""
    return pages_for(max_tokens, page_size) + 2


class Scheduler:
    """Continuous batching for one replica of the model. Replicas take whole groups from one shared `queue`.

    Older answers come first. When pages run out the youngest is paused: it gives up its pages, keeps its tokens, and
    is prefilled again when there is room.
    """

    def __init__(
        self, queue: collections.deque[list[Draft]], slots: int, pages: int, page_size: int, horizon: int
    ) -> None:
        self.running: list[Draft] = []
        self.pauses = 0
        self._queue = queue
        self._waiting: collections.deque[Draft] = collections.deque()
        self._cached: list[Prompt] = []
        self._free = list(range(pages - 1, 0, -1))  # page 0 takes the writes of empty slots
        self._slots, self._page_size, self._horizon = slots, page_size, horizon

    @property
    def backlog(self) -> bool:
        """Whether any answer is waiting for a slot."""
        return bool(self._waiting or self._queue)

    def plan(self) -> Plan:
        """Fills the slots, and gives every running answer pages for its next `budget` tokens."""
        self._grow()
        self._release_prompts()
        plan = Plan([], [])
        while self.backlog and len(self.running) < self._slots:
            if not self._waiting:
                self._waiting.extend(self._queue.popleft())
            if not self._admit(self._waiting[0], plan):
                break
            self.running.append(self._waiting.popleft())
        if self._waiting and not self.running:
            raise ValueError("The cache cannot hold even one answer.")
        return plan

    def budget(self, draft: Draft) -> int:
        """How many tokens the next dispatch may add to it."""
        return min(self._horizon, draft.limit - len(draft.tokens))

    def release(self, draft: Draft) -> None:
        """Takes back its slot and pages."""
        self.running.remove(draft)
        self._free += draft.own
        draft.shared, draft.own = [], []

    def _pages_wanted(self, draft: Draft) -> int:
        return pages_for(draft.position + self.budget(draft), self._page_size)

    def _take(self, count: int) -> list[int]:
        return [self._free.pop() for _ in range(count)]

    def _grow(self) -> None:
        index = 0
        while index < len(self.running):
            draft = self.running[index]
            missing = self._pages_wanted(draft) - len(draft.pages)
            if missing <= len(self._free):
                draft.own += self._take(missing)
                index += 1
            else:
                self._waiting.appendleft(self.running[-1])
                self.release(self.running[-1])
                self._release_prompts()
                self.pauses += 1

    def _release_prompts(self) -> None:
        """Frees the prompts that neither a running answer nor the next in line needs."""
        needed = {draft.prompt for draft in self.running}
        if self._waiting:
            needed.add(self._waiting[0].prompt)
        for prompt in self._cached:
            if prompt not in needed:
                self._free += prompt.pages or []
                prompt.pages = None
        self._cached = [prompt for prompt in self._cached if prompt in needed]

    def _admit(self, draft: Draft, plan: Plan) -> bool:
        prompt, prefix = draft.prompt, draft.prompt.tokens[:-1]
        full, partial = divmod(len(prefix), self._page_size)
        for_prompt = pages_for(len(prefix), self._page_size) if prompt.pages is None else 0
        for_answer = self._pages_wanted(draft) - full
        # A spare page for each answer that can still grow keeps a newcomer from being paused at once.
        spare = sum(self.budget(other) < other.limit - len(other.tokens) for other in self.running)
        if for_prompt + for_answer + spare > len(self._free):
            return False
        if prompt.pages is None:
            prompt.pages = self._take(for_prompt)
            self._cached.append(prompt)
            plan.pieces.extend(self._pieces(prefix, 0, prompt.pages))
        draft.shared, draft.own = prompt.pages[:full], self._take(for_answer)
        if draft.tokens:
            plan.pieces.extend(self._pieces(prompt.tokens + draft.tokens[:-1], full, draft.pages))
        elif partial:
            plan.copies.append((prompt.pages[full], draft.own[0]))
        return True

    def _pieces(self, tokens: list[int], first_page: int, pages: list[int]) -> list[Piece]:
        size = self._page_size
        return [Piece(tokens[i : i + size], i, pages) for i in range(first_page * size, len(tokens), size)]
