"""Lets a second `Trainer` in a process use the programs that the first compiled."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

P = ParamSpec("P")
T = TypeVar("T")

_KEPT = 64  # of each kind


def reused(build: Callable[P, T]) -> Callable[P, T]:
    """Equal arguments get the same result, and so its compiled programs. That result must hold no arrays or state."""
    return cast(Callable[P, T], functools.lru_cache(_KEPT)(build))
