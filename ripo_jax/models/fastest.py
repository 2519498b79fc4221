"""Picks the fastest of some attention kernels that is right, and keeps that choice in the user's cache.

Every host makes the same calls, and gets the same result.
"""

import functools
import hashlib
import json
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ripo_jax import storage
from ripo_jax.cluster import hosts
from ripo_jax.core import watchdog
from ripo_jax.models.backends import XLA, Backend
from ripo_jax.models.comparisons import TOLERANCE
from ripo_jax.models.trials import Trial, Work
from ripo_jax.storage import cache

_log = logging.getLogger(__name__)
Clock = Callable[[], float]

_REPEATS = 5
_TIE = 1.03  # times within this factor count as equal, and the earlier candidate wins


def choose(candidates: Sequence[Backend], trial: Trial, device: str, clock: Clock = time.perf_counter) -> Backend:
    """`device` names its kind and its software. If no candidate passes, XLA serves and nothing is kept."""
    by_label = {backend.label: backend for backend in candidates}
    key = {"device": device, "trial": repr(trial), "candidates": list(by_label)}
    file = cache.home() / "kernels" / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:16]}.json"
    if (stored := _read(file)) in by_label:
        return by_label[stored]

    # A step waits for its slowest host, and a kernel that fails on one is of no use.
    seconds = {one.label: max(hosts.gather(functools.partial(_try, one, trial, clock))) for one in candidates}
    passed = {label: value for label, value in seconds.items() if value < math.inf}
    if not passed:
        _log.warning("None of these attention kernels works here: %s. XLA's is used, which is slow.", [*by_label])
        return XLA
    choice = next(label for label, value in passed.items() if value <= _TIE * min(passed.values()))
    _write(file, key | {"seconds_per_token": passed, "choice": choice})
    return by_label[choice]


def _try(backend: Backend, trial: Trial, clock: Clock) -> float:
    """The seconds for a token, or infinity for a kernel that fails."""
    _log.info("Trying the attention kernel %s. If that hangs, see Tuning in docs/configuration.md.", backend.label)
    try:
        if wrong := [error for error in trial.errors(backend) if not error < TOLERANCE]:
            _log.warning("Leaving out %s, which differs from plain attention by %.1e.", backend.label, wrong[0])
            return math.inf
        return min(_seconds(work, clock) / work.tokens for work in trial.ways(backend))
    except Exception as error:  # tracing, Pallas and the compiler share no narrower class
        _log.info("Leaving out %s: %s", backend.label, str(error).strip().partition("\n")[0][:300] or repr(error))
        return math.inf
    finally:
        watchdog.progress()


def _seconds(work: Work, clock: Clock) -> float:
    """The least of some runs, so the first, which compiles, does not count."""
    times = []
    for _ in range(1 + _REPEATS):
        start = clock()
        work.run()
        times.append(clock() - start)
    return min(times)


@hosts.on_leader
def _read(file: Path) -> str:
    try:
        return str(json.loads(file.read_text())["choice"])
    except (OSError, ValueError, LookupError, TypeError):
        return ""


@hosts.on_leader
def _write(file: Path, result: Mapping[str, object]) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        storage.replace(storage.path(file), json.dumps(result, indent=2))
    except OSError as error:
        _log.warning("Cannot write %s, so the next run will try the kernels again: %s.", file, error.strerror or error)
