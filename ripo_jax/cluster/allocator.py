"""Has the C library keep the memory that a CPU run frees. Faulting it in again can take a fifth of a step."""

import ctypes
import importlib.util
import mmap
import os
import platform
from pathlib import Path

# The options of `mallopt`, from glibc's malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_MAX = -4
_ARENA_MAX = -8

_GROWTH_AT_PEAK = 1.02
_GROWTH_AFTER_STEP = 1.1


def keep_freed_memory() -> None:
    """Stops glibc from handing freed memory back to the system.

    It affects the whole process, so only the command line calls it. No other thread may have started.
    """
    if _cpu_with_glibc():
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_MAX, 0)  # large blocks come from the heap too
        libc.mallopt(_TRIM_THRESHOLD, -1)  # the heap never shrinks
        libc.mallopt(_ARENA_MAX, 1)  # all threads share it


class Trimmer:
    """Hands the heap's gaps back to the system, once the process is larger than one step needs.

    Aligning an array leaves a few bytes beside it, which glibc gives to small blocks. Those outlive the array and split
    the memory that is kept, so the largest arrays find no room in it and the heap grows with the steps.
    """

    def __init__(self) -> None:
        self._active = _cpu_with_glibc()
        self._has_trimmed = False
        self._needed = 0  # bytes; measured by the first call, and by each that follows a trim

    def at_peak(self) -> None:
        """For when the most arrays are live. Then little of what is free is needed again, so a trim is cheap.

        The first call always trims, since loading and compiling leave gaps.
        """
        self._trim_beyond(_GROWTH_AT_PEAK if self._has_trimmed else 0)

    def after_step(self) -> None:
        """For work whose peak lies within one program. After a trim, the next step faults all its memory in again."""
        self._trim_beyond(_GROWTH_AFTER_STEP)

    def _trim_beyond(self, growth: float) -> None:
        if not self._active:
            return
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
        self._needed = self._needed or resident
        if resident > growth * self._needed:
            ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))
            self._has_trimmed = True
            self._needed = 0


def _cpu_with_glibc() -> bool:
    accelerated = any(map(importlib.util.find_spec, ("libtpu", "jax_plugins")))
    return platform.libc_ver()[0] == "glibc" and (os.environ.get("JAX_PLATFORMS") == "cpu" or not accelerated)
