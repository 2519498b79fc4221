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

_GROWTH = 1.1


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
    """Hands the heap's gaps back to the system, once the process is a tenth larger than one step needs.

    Small blocks split the memory that is kept, so large arrays find no room in it and the heap grows with the steps.
    """

    def __init__(self) -> None:
        self._active = _cpu_with_glibc()
        self._needed = 0  # bytes; measured by the first step, and by each that follows a trim

    def after_step(self) -> None:
        if not self._active:
            return
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
        self._needed = self._needed or resident
        if resident > _GROWTH * self._needed:
            ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))
            self._needed = 0


def _cpu_with_glibc() -> bool:
    accelerated = any(map(importlib.util.find_spec, ("libtpu", "jax_plugins")))
    return platform.libc_ver()[0] == "glibc" and (os.environ.get("JAX_PLATFORMS") == "cpu" or not accelerated)
