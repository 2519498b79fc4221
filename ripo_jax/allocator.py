"""Has the C library keep the memory that a CPU run frees. Faulting it in again can take a fifth of a step."""

import ctypes
import importlib.util
import os
import platform

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """It affects the whole process, so only the command line calls it. No other thread may have started."""
    accelerated = any(map(importlib.util.find_spec, ("libtpu", "jax_plugins")))
    if platform.libc_ver()[0] == "glibc" and (os.environ.get("JAX_PLATFORMS") == "cpu" or not accelerated):
        for option, value in {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1, _ARENA_MAX: 1}.items():
            ctypes.CDLL(None).mallopt(option, value)
