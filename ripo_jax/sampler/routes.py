"""Keeps the experts that each token visited in the sampler, so that the update can send it to the same ones."""

from collections.abc import Sequence

import numpy as np

from ripo_jax.sampler.drafts import Draft
from ripo_jax.sampler.scheduler import Piece


class Recorder:
    """For one replica. It holds the routes of prefilled tokens by page, so they are shared just as the cache is."""

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._by_page: dict[int, np.ndarray] = {}  # [page size, L, A]

    def prefilled(self, pieces: Sequence[Piece], routes: np.ndarray) -> None:
        """`routes` is [pieces or more, page size, L, A]."""
        for piece, own in zip(pieces, routes, strict=False):
            for page, within, among in self._spans(piece.pages, piece.start, piece.start + len(piece.tokens)):
                self._by_page.setdefault(page, np.zeros_like(own))[within] = own[among]

    def decoded(self, draft: Draft, routes: np.ndarray) -> None:
        """Call it before the draft gets the tokens that were drawn with `routes` [n, L, A]."""
        prompt = draft.prompt
        last = len(prompt.tokens) - 1
        if prompt.routes is None:
            prompt.routes = np.concatenate([routes[:0], *self._read(prompt.pages or [], 0, last)])
        # A tool's reply was prefilled, and so was what an earlier step drew.
        draft.add_routes(np.concatenate([*self._read(draft.pages, last + draft.routed, draft.position), routes]))

    def _read(self, pages: Sequence[int], start: int, stop: int) -> list[np.ndarray]:
        return [self._by_page[page][within] for page, within, _ in self._spans(pages, start, stop)]

    def _spans(self, pages: Sequence[int], start: int, stop: int) -> list[tuple[int, slice, slice]]:
        """The pages of these positions, each with its part of them: as counted in the page, and from `start`."""
        spans = []
        position = start
        while position < stop:
            index, offset = divmod(position, self._page_size)
            count = min(self._page_size - offset, stop - position)
            done = position - start
            spans.append((pages[index], slice(offset, offset + count), slice(done, done + count)))
            position += count
        return spans
