"""Gathers single queries into batches for a retriever, on a thread of its own."""

import contextlib
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Generic, TypeVar

T = TypeVar("T")

MAX_BATCH = 128


class Batcher(Generic[T]):
    """One batch is under way at a time. The first error goes to every query that waits, and to all later ones."""

    def __init__(self, answer: Callable[[list[str]], list[T]]) -> None:
        self._answer = answer
        self._pending: dict[Future[T], str] = {}  # oldest first, the batch under way included
        self._error: Exception | None = None
        self._changed = threading.Condition()
        threading.Thread(target=self._serve, name="search", daemon=True).start()

    def submit(self, query: str) -> Future[T]:
        future: Future[T] = Future()
        with self._changed:
            if self._error:
                future.set_exception(self._error)
            else:
                self._pending[future] = query
                self._changed.notify()
        return future

    def close(self) -> None:
        """Does not wait for the batch under way."""
        self._fail(RuntimeError("The search tool is closed."))

    def _serve(self) -> None:
        try:
            while batch := self._next_batch():
                for future, result in zip(batch, self._answer(list(batch.values())), strict=True):
                    with self._changed:
                        self._pending.pop(future, None)
                    with contextlib.suppress(InvalidStateError):  # cancelled, or failed by `close`
                        future.set_result(result)
        except Exception as error:
            self._fail(error)

    def _next_batch(self) -> dict[Future[T], str]:
        """Empty once closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._pending or self._error)
            return dict(itertools.islice(self._pending.items(), MAX_BATCH))

    def _fail(self, error: Exception) -> None:
        with self._changed:
            self._error = self._error or error
            pending = self._pending
            self._pending = {}
            self._changed.notify()
        for future in pending:
            with contextlib.suppress(InvalidStateError):
                future.set_exception(error)
