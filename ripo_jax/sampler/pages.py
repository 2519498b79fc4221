"""The pages of one replica's cache: which are free, who shares them, and what text they hold."""

import collections
import itertools
from collections.abc import Iterable, Sequence

Text = tuple[int, tuple[int, ...]]  # the serial number of the page before, and a page's tokens


class Pages:
    """A full page of a prompt serves every prompt that begins alike. Once free, it does so until it is taken."""

    def __init__(self, count: int, size: int) -> None:
        self._size = size
        self._blank = list(range(count - 1, 0, -1))  # page 0 takes the writes of empty slots
        self._idle: dict[int, None] = {}  # free, but with a known text; the longest unused comes first
        self._users: collections.Counter[int] = collections.Counter()
        self._by_text: dict[Text, int] = {}
        self._texts: dict[int, Text] = {}
        self._serials: dict[int, int] = {}  # unlike a page's own number, one is never used again
        self._next_serial = itertools.count(1)

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def take(self, count: int) -> list[int]:
        pages = [self._blank.pop() if self._blank else self._forget(next(iter(self._idle))) for _ in range(count)]
        self._users.update(pages)
        return pages

    def give_back(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # so that a prompt's first pages are the last to be forgotten
            self._users[page] -= 1
            if self._users[page]:
                continue
            if page in self._texts:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def find(self, tokens: list[int]) -> list[int]:
        """The pages that already hold the beginning of these tokens."""
        pages: list[int] = []
        while (page := self._by_text.get(self._text(tokens, pages, len(pages)))) is not None:
            pages.append(page)
        return pages

    def idle_among(self, pages: Iterable[int]) -> int:
        return sum(page in self._idle for page in pages)

    def share(self, pages: Iterable[int]) -> None:
        """Adds a user to pages that `find` gave."""
        for page in pages:
            self._idle.pop(page, None)
            self._users[page] += 1

    def note(self, tokens: list[int], pages: list[int]) -> None:
        """These pages hold these tokens, or will before anything reads them."""
        for index, page in enumerate(pages[: len(tokens) // self._size]):
            if page not in self._texts:
                self._texts[page] = self._text(tokens, pages, index)
                self._by_text[self._texts[page]] = page
                self._serials[page] = next(self._next_serial)

    def _text(self, tokens: list[int], pages: list[int], index: int) -> Text:
        before = self._serials[pages[index - 1]] if index else 0
        return before, tuple(tokens[index * self._size : (index + 1) * self._size])

    def _forget(self, page: int) -> int:
        del self._idle[page], self._by_text[self._texts.pop(page)], self._serials[page]
        return page
