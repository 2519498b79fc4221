"""Decides which answers are decoded and which pages of the cache they use. It never touches a device.

An answer's newest token is not in the cache: it is the input of its next decode step. So a group shares its prompt
but for the last token, and every token of an answer, the first too, comes from a decode step.
"""

import collections
from typing import NamedTuple

from ripo_jax.sampler.drafts import Draft, SharedPrompt
from ripo_jax.sampler.pages import Pages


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
    is prefilled again when there is room. An answer that waits for a tool is parked: it gives up its slot, and keeps
    its pages unless a running answer needs them.
    """

    def __init__(
        self, queue: collections.deque[list[Draft]], slots: int, pages: int, page_size: int, horizon: int
    ) -> None:
        self.running: list[Draft] = []
        self.pauses = 0
        self.horizon = horizon  # the most tokens that a dispatch adds to an answer; it may change before a `plan`
        self._queue = queue
        self._waiting: collections.deque[Draft] = collections.deque()
        self.parked: set[Draft] = set()
        self._resting: dict[Draft, int] = {}  # those with pages but no slot, and the positions that the pages hold
        self._cached: list[SharedPrompt] = []
        self._pages = Pages(pages, page_size)
        self._slots = slots
        self._page_size = page_size

    @property
    def backlog(self) -> bool:
        """Whether any answer is waiting for a slot."""
        return bool(self._waiting or self._queue)

    @property
    def context(self) -> int:
        """The tokens that the running answers attend to."""
        return sum(draft.position + 1 for draft in self.running)

    def plan(self) -> Plan:
        """Fills the slots, and gives every running answer pages for its next `budget` tokens."""
        self._grow()
        self._release_prompts()
        # A spare page for each answer that can still grow keeps a newcomer from being paused at once.
        plan = Plan([], [])
        spare = sum(map(self._may_grow, self.running))
        while self.backlog and len(self.running) < self._slots:
            if not self._waiting:
                self._waiting.extend(self._queue.popleft())
            if self._admit(self._waiting[0], plan, spare):
                self.running.append(self._waiting.popleft())
                spare += self._may_grow(self.running[-1])
            elif self.running or self.parked:
                break
            elif self._resting:  # they all wait for each other's pages
                self._evict(next(draft for draft in reversed(self._waiting) if draft in self._resting))
            else:
                raise ValueError("The cache cannot hold even one answer.")
        return plan

    def budget(self, draft: Draft) -> int:
        """How many tokens the next dispatch may add to it."""
        return min(self.horizon, draft.limit - len(draft.tokens))

    def release(self, draft: Draft) -> None:
        """Takes back its slot and pages."""
        (self.parked if draft in self.parked else self.running).remove(draft)
        self._free_pages(draft)

    def park(self, draft: Draft) -> None:
        self.running.remove(draft)
        self.parked.add(draft)
        self._resting[draft] = draft.position

    def resume(self, draft: Draft) -> None:
        """A parked answer, which has grown by a reply, is next in line."""
        self.parked.remove(draft)
        self._waiting.appendleft(draft)

    def _free_pages(self, draft: Draft) -> None:
        self._resting.pop(draft, None)
        self._pages.give_back(draft.own)
        draft.shared = []
        draft.own = []

    def _evict(self, draft: Draft) -> None:
        self._free_pages(draft)
        self._release_prompts()
        self.pauses += 1

    def _pages_wanted(self, draft: Draft) -> int:
        return pages_for(draft.position + self.budget(draft), self._page_size)

    def _grow(self) -> None:
        index = 0
        while index < len(self.running):
            draft = self.running[index]
            missing = self._pages_wanted(draft) - len(draft.pages)
            if missing <= self._pages.free:
                draft.own += self._pages.take(max(missing, 0))
                index += 1
            elif self._resting:
                self._evict(next(reversed(self._resting)))
            else:
                self._waiting.appendleft(self.running.pop())
                self._evict(self._waiting[0])

    def _release_prompts(self) -> None:
        """Frees the prompts that neither an answer with pages nor the first in line without any needs."""
        first = next((draft for draft in self._waiting if draft not in self._resting), None)
        needed = {draft.prompt for draft in (*self.running, *self._resting, first) if draft}
        for prompt in self._cached:
            if prompt not in needed:
                self._pages.give_back(prompt.pages or [])
                prompt.pages = None
        self._cached = [prompt for prompt in self._cached if prompt in needed]

    def _may_grow(self, draft: Draft) -> bool:
        return self.budget(draft) < draft.limit - len(draft.tokens)

    def _admit(self, draft: Draft, plan: Plan, spare: int) -> bool:
        prompt = draft.prompt
        prefix = draft.prompt.tokens[:-1]
        full, partial = divmod(len(prefix), self._page_size)
        found = self._pages.find(prefix) if prompt.pages is None else prompt.pages
        for_prompt = pages_for(len(prefix), self._page_size) - len(found)
        for_answer = max(self._pages_wanted(draft) - full - len(draft.own), 0)
        if for_prompt + for_answer + spare > self._pages.free - self._pages.idle_among(found):
            return False
        if prompt.pages is None:
            self._pages.share(found)
            prompt.pages = found + self._pages.take(for_prompt)
            self._pages.note(prefix, prompt.pages)
            self._cached.append(prompt)
            plan.pieces.extend(self._pieces(prefix, len(found) * self._page_size, prompt.pages))
        draft.shared = prompt.pages[:full]
        draft.own = draft.own + self._pages.take(for_answer)
        if draft.tokens:
            cached = self._resting.pop(draft, full * self._page_size)
            plan.pieces.extend(self._pieces(prompt.tokens + draft.tokens[:-1], cached, draft.pages))
        elif partial:
            plan.copies.append((prompt.pages[full], draft.own[0]))
        return True

    def _pieces(self, tokens: list[int], start: int, pages: list[int]) -> list[Piece]:
        size = self._page_size
        return [Piece(tokens[i : i + size], i, pages) for i in range(start, len(tokens), size)]
