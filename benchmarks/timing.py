"""Times work, and tells compiling from running."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

Span = tuple[float, float]


def in_turn(works: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, list[float]]:
    """The seconds of each in every round. They alternate, so that a slow spell of the machine meets them all."""
    seconds: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(rounds):
        for name, work in works.items():
            start = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - start)
    return seconds


def on_compiling(note: Callable[[Span], None]) -> None:
    """From now on, calls `note` whenever JAX has traced, lowered or compiled a program, or loaded it from its cache."""

    def listen(event: str, start_time: float, end_time: float, **_: str | int) -> None:
        if event.startswith("/jax/core/compile/"):
            note((start_time, end_time))

    jax.monitoring.register_event_time_span_listener(listen)


def covered(spans: Iterable[Span]) -> float:
    """The seconds that lie in any span. Traces nest, so a sum would be too large."""
    total = 0.0
    reached = -math.inf
    for start, end in sorted(spans):
        total = total + max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def after_warm_up(
    warm_up: Callable[[], Any], works: Mapping[str, Callable[[], Any]], repeats: int
) -> dict[str, dict[str, Any]]:
    """Each work's `seconds`, and the time spent `compiling` for all. A round that compiles is done again, once."""
    spans: list[Span] = []
    on_compiling(spans.append)
    warm_up()
    rounds = []
    for _ in range(repeats):
        before = len(spans)
        seconds = in_turn(works, 1)
        rounds.append(seconds if len(spans) == before else in_turn(works, 1))
    return {name: {"seconds": [row[name][0] for row in rounds], "compiling": covered(spans)} for name in works}
