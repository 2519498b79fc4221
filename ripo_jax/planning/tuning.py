"""Settles `attention=auto` on the devices that are present, where a chip has several kernels or settings.

A choice changes no size, and `plan` allows for the most speculation that one can bring.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from ripo_jax.config import Rollout
from ripo_jax.models import backends, fastest
from ripo_jax.models.architecture import Architecture
from ripo_jax.models.backends import Backend, Section
from ripo_jax.models.kv_cache import spread_kv_heads
from ripo_jax.models.trials import PackedTrial, PagedTrial, Trial
from ripo_jax.planning.layout import Layout
from ripo_jax.sampler.sizes import Sizes


def tuned(layout: Layout, devices: Sequence[jax.Device], record: Mapping[str, Any]) -> Layout:
    """Every host calls it. `record` is that of the run to go on from, or empty."""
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
            chosen[section] = _fastest(fitting, _trial(layout, section), devices)
    return Layout(layout.config, layout.arch, layout.machines, layout.objective, chosen) if chosen else layout


def decoding(
    usual: Backend, rollout: Rollout, arch: Architecture, sizes: Sizes, devices: Sequence[jax.Device]
) -> Backend:
    """The kernel for a sampler that belongs to no training run. Every host calls it."""
    candidates = backends.candidates(usual)
    if rollout.attention != "auto" or len(candidates) == 1:
        return usual
    return _fastest(candidates, _paged_trial(rollout, arch, sizes), devices)


def _fastest(candidates: Sequence[Backend], trial: Trial, devices: Sequence[jax.Device]) -> Backend:
    device = next(device for device in devices if device.process_index == jax.process_index())
    software = f"{device.device_kind}, jax {jax.__version__}, {device.client.platform_version}"
    with jax.default_device(device):
        return fastest.choose(candidates, trial, software)


def _earlier_choice(record: Mapping[str, Any], section: Section, chip: str) -> str | None:
    """Kernels round differently, so a run keeps its own for as long as it stays on one kind of chip."""
    sizes = record.get("sizes")
    if not sizes or sizes.get("chip", chip) != chip or record["config"][section].get("attention", "auto") != "auto":
        return None
    return sizes.get("attention", {}).get(section)


def _trial(layout: Layout, section: Section) -> Trial:
    if section == "rollout":
        return _paged_trial(layout.config.rollout, layout.arch, layout.sizes)
    lengths = layout.packer.lengths
    usual = next(length for length in lengths if length >= layout.packer.row_tokens)
    heads = _heads(layout.arch, layout.shape[2])
    return PackedTrial(*heads, tuple(sorted({usual, lengths[-1]})), layout.sizes.max_tokens)


def _paged_trial(rollout: Rollout, arch: Architecture, sizes: Sizes) -> Trial:
    heads = _heads(arch, sizes.tensor)
    return PagedTrial(*heads, sizes.slots, sizes.page_size, sizes.table_width, proposes=rollout.speculate != 0)


def _heads(arch: Architecture, tensor: int) -> tuple[int, int, int]:
    """One device's query heads and key/value heads, and their size."""
    parts = 1 if arch.heads % tensor else tensor
    return arch.heads // parts, spread_kv_heads(arch.heads, arch.kv_heads, tensor) // parts, arch.head_dim


def _fits(layout: Layout, backend: Backend) -> bool:
    """Splash's fused backward pass keeps a whole gradient of the queries for each block of keys."""
    settings = dict(backend.settings)
    if not settings.get("fused"):
        return True
    heads, _, size = _heads(layout.arch, layout.shape[2])
    token = heads * size * layout.dtype.itemsize
    return all(n // math.gcd(n, settings["block"]) * n * token <= layout.spare_bytes(n) for n in layout.packer.lengths)
