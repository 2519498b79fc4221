"""Several processes that run one command: keeping in step whatever befalls one of them."""

import contextlib
import functools
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from ripo_jax.core import watchdog
from ripo_jax.core.errors import Stopped, UserError

P = ParamSpec("P")
T = TypeVar("T")

_ROUND_BYTES = 2**24  # from each host. They pass through the devices, and a mixture's routes may take gigabytes.


def is_leader() -> bool:
    return jax.process_index() == 0


def share() -> slice:
    """This host's part of a list."""
    return slice(jax.process_index(), None, jax.process_count())


def gather(work: Callable[[], T]) -> list[T]:
    """Each host does its `work`, and gets the results of all.

    If one raises a `UserError` or `Stopped`, all do, even those that are in another `gather` within this one. Any
    other exception ends the process, and JAX then ends the others.
    """
    if jax.process_count() == 1:
        return [work()]
    outcome: tuple[Any, Exception | None]
    try:
        outcome = (work(), None)
    except (UserError, Stopped) as error:
        if hasattr(error, "on_every_host"):
            raise
        outcome = (None, error)
    messages = [pickle.loads(data) for data in _exchange(pickle.dumps((watchdog.count(), outcome)))]
    watchdog.hear([count for count, _ in messages])
    outcomes = [outcome for _, outcome in messages]
    for host, (_, failure) in enumerate(outcomes):
        if failure:
            if host != 0 and isinstance(failure, UserError):
                failure = UserError(f"On host {host}: {failure}")
            vars(failure)["on_every_host"] = True
            raise failure
    return [result for result, _ in outcomes]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """A block that each host runs alone. A `UserError` on one is raised on all."""
    try:
        yield
    except UserError as error:
        gather(functools.partial(_raise, error))
    else:
        gather(lambda: None)


def _raise(error: Exception) -> None:
    raise error


def agree(own: Mapping[str, Any]) -> None:
    """Refuses hosts that see different things."""
    views = gather(lambda: own)
    for host, view in enumerate(views):
        differing = [key for key in {**views[0], **view} if view.get(key) != views[0].get(key)]
        if differing:
            raise UserError(
                f"Hosts 0 and {host} differ in {', '.join(differing)}. All need the same command and files."
            )


def on_leader(function: Callable[P, T]) -> Callable[P, T]:
    """Every host calls the function, the first alone runs it, and all get what it returns or raises."""

    @functools.wraps(function)
    def shared(*args: P.args, **kwargs: P.kwargs) -> T:
        return gather(lambda: function(*args, **kwargs) if is_leader() else None)[0]  # type: ignore[return-value]

    return shared


def _exchange(data: bytes) -> list[bytearray]:
    """Every host's data.

    Each sends its length first. Short messages take one round, and all sizes are powers of 2, so that few are compiled.
    """
    message = len(data).to_bytes(8) + data

    def one_round(start: int, width: int) -> np.ndarray:
        return multihost_utils.process_allgather(np.frombuffer(message[start : start + width].ljust(width), np.uint8))

    first = one_round(0, 256)
    ends = [8 + int.from_bytes(row[:8].tobytes()) for row in first]
    found = [bytearray(row[8:end]) for row, end in zip(first, ends, strict=True)]
    width = min(max(1 << max(ends).bit_length(), 2**16), _ROUND_BYTES)
    for start in range(256, max(ends), width):
        for so_far, row, end in zip(found, one_round(start, width), ends, strict=True):
            so_far.extend(row[: max(end - start, 0)].data)
    return found
