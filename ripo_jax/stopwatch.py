"""Where a step's time goes."""

import collections
import contextlib
import time
from collections.abc import Iterator


class Stopwatch:
    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._phases: dict[str, float] = collections.defaultdict(float)

    @contextlib.contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._phases[f"seconds_{phase}"] += time.perf_counter() - start

    def metrics(self) -> dict[str, float]:
        return {"seconds": time.perf_counter() - self._start, **self._phases}
