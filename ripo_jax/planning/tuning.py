"""Settles `attention=auto` on the devices that are present, where a chip has several kernels or settings.

A choice changes no size, so `plan` holds without it.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from ripo_jax.models import backends, fastest
from ripo_jax.models.backends import Backend, Section
from ripo_jax.models.kernels.xla import PAGES_PER_BLOCK
from ripo_jax.models.kv_cache import spread_kv_heads
from ripo_jax.models.trials import PackedTrial, PagedTrial, Trial
from ripo_jax.planning.layout import Layout
from ripo_jax.sampler.scheduler import pages_for


def tuned(layout: Layout, devices: Sequence[jax.Device], record: Mapping[str, Any]) -> Layout:
    """Every host calls it. `record` is that of the run to go on from, or empty."""
    device = next(device for device in devices if device.process_index == jax.process_index())
    software = f"{layout.machines.chip.name}, jax {jax.__version__}, {device.client.platform_version}"
    chosen: dict[Section, Backend] = {}
    for section, usual in layout.kernels.items():
        candidates = backends.candidates(usual)
        if getattr(layout.config, section).attention != "auto" or len(candidates) == 1:
            continue
        earlier = _earlier_choice(record, section, layout.machines.chip.name)
        if kept := [backend for backend in (*candidates, backends.XLA) if backend.label == earlier]:
            chosen[section] = kept[0]
        else:
            fitting = [backend for backend in candidates if _fits(layout, backend)]
            with jax.default_device(device):
                chosen[section] = fastest.choose(fitting, _trial(layout, section), software)
    return Layout(layout.config, layout.arch, layout.machines, layout.objective, chosen) if chosen else layout


def _earlier_choice(record: Mapping[str, Any], section: Section, chip: str) -> str | None:
    """Kernels round differently, so a run keeps its own for as long as it stays on one kind of chip."""
    sizes = record.get("sizes")
    if not sizes or sizes.get("chip", chip) != chip or record["config"][section].get("attention", "auto") != "auto":
        return None
    return sizes.get("attention", {}).get(section)


def _trial(layout: Layout, section: Section) -> Trial:
    sizes = layout.sizes
    if section == "train":
        lengths = layout.packer.lengths
        usual = next(length for length in lengths if length >= layout.packer.row_tokens)
        return PackedTrial(*_heads(layout, layout.shape[2]), tuple(sorted({usual, lengths[-1]})), sizes.max_tokens)
    width = PAGES_PER_BLOCK * pages_for(sizes.max_tokens, PAGES_PER_BLOCK * sizes.page_size)
    return PagedTrial(*_heads(layout, sizes.tensor), sizes.slots, sizes.page_size, width, proposes=True)


def _heads(layout: Layout, tensor: int) -> tuple[int, int, int]:
    """One device's query heads and key/value heads, and their size."""
    arch = layout.arch
    parts = 1 if arch.heads % tensor else tensor
    return arch.heads // parts, spread_kv_heads(arch.heads, arch.kv_heads, tensor) // parts, arch.head_dim


def _fits(layout: Layout, backend: Backend) -> bool:
    """Splash's fused backward pass keeps a whole gradient of the queries for each block of keys."""
    settings = dict(backend.settings)
    if not settings.get("fused"):
        return True
    heads, _, size = _heads(layout, layout.shape[2])
    token = heads * size * layout.dtype.itemsize
    return all(n // math.gcd(n, settings["block"]) * n * token <= layout.spare_bytes(n) for n in layout.packer.lengths)
