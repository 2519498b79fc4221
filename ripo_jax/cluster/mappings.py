"""Keeps compiled programs from using up a process's memory mappings. Linux allows 65,530, and XLA crashes beyond."""

import gc
from pathlib import Path

import jax

from ripo_jax.cluster import hosts

_MAPS = Path("/proc/self/maps")
_PLENTY = 30_000


def make_room() -> None:
    """Forgets all programs if any host has many. Every host calls it, since GPU hosts must compile together."""
    if any(hosts.gather(lambda: _MAPS.exists() and _MAPS.read_bytes().count(b"\n") > _PLENTY)):
        jax.clear_caches()
        gc.collect()
