"""Where a step's time goes."""

import collections
import contextlib
import threading
import time
from collections.abc import Iterator

import jax

from ripo_jax.core import watchdog


class _Compiling(threading.local):
    """The seconds that this thread has spent tracing, lowering and compiling programs, or loading them from a cache."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._spans: collections.deque[tuple[float, float]] = collections.deque(maxlen=10_000)

    def note(self, start: float, end: float) -> None:
        while self._spans and self._spans[-1][0] >= start:  # traces nest, and the inner ones have ended first
            inner_start, inner_end = self._spans.pop()
            self.seconds -= inner_end - inner_start
        self._spans.append((start, end))
        self.seconds += end - start


def _listen(event: str, start_time: float, end_time: float, **_: str | int) -> None:
    if event.startswith("/jax/core/compile/"):
        _compiling.note(start_time, end_time)
        watchdog.progress()


_compiling = _Compiling()
jax.monitoring.register_event_time_span_listener(_listen)


class Stopwatch:
    """Compiling is a phase of its own, whichever other it falls in."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._compiled_before = _compiling.seconds
        self._phases: dict[str, float] = collections.defaultdict(float)

    @contextlib.contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter() - _compiling.seconds
        yield
        self._phases[f"seconds_{phase}"] += time.perf_counter() - _compiling.seconds - start

    def metrics(self) -> dict[str, float]:
        compiling = _compiling.seconds - self._compiled_before
        return {"seconds": time.perf_counter() - self._start, **self._phases, "seconds_compiling": compiling}
