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
from ripo_jax.models.trials import PackedTrial, PagedTrial, Pass, Trial
from ripo_jax.planning.layout import Layout
from ripo_jax.sampler import speculation
from ripo_jax.sampler.sizes import Sizes
from ripo_jax.version import __version__


def tuned(layout: Layout, devices: Sequence[jax.Device], record: Mapping[str, Any]) -> Layout:
    """Every host calls it. `record` is that of the run to go on from, or empty."""
    chosen: dict[Section, Backend] = {}
    for section, usual in layout.kernels.items():
        candidates = backends.candidates(usual)
        if getattr(layout.config, section).attention != "auto" or len(candidates) == 1:
            continue
        if section == "rollout" and layout.config.is_supervised:  # an evaluation chooses its own, if there is one
            continue
        if section == "train":
            candidates = [backend for backend in candidates if _fits(layout, backend)]
        else:
            candidates = _serving(candidates, layout.config.rollout, layout.arch)
        earlier = _earlier_choice(record, section, layout)
        kept = next((backend for backend in candidates if backend.label == earlier), None)
        chosen[section] = kept or _fastest(candidates, _trial(layout, section), devices)
    if not chosen:
        return layout
    return Layout(layout.config, layout.arch, layout.machines, layout.objective, chosen, layout.rule)


def decoding(
    usual: Backend, rollout: Rollout, arch: Architecture, sizes: Sizes, devices: Sequence[jax.Device]
) -> Backend:
    """The kernel for a sampler that belongs to no training run. Every host calls it."""
    candidates = backends.candidates(usual)
    if rollout.attention != "auto" or len(candidates) == 1:
        return usual
    return _fastest(_serving(candidates, rollout, arch), _paged_trial(rollout, arch, sizes), devices)


def _fastest(candidates: Sequence[Backend], trial: Trial, devices: Sequence[jax.Device]) -> Backend:
    device = next(device for device in devices if device.process_index == jax.process_index())
    software = f"{device.device_kind}, ripo_jax {__version__}, jax {jax.__version__}, {device.client.platform_version}"
    with jax.default_device(device):
        return fastest.choose(candidates, trial, software)


def _earlier_choice(record: Mapping[str, Any], section: Section, layout: Layout) -> str | None:
    """Kernels round differently, so a run keeps the one that it tuned, while the chip and the question are the same."""
    sizes = record.get("sizes", {})
    if sizes.get("chip") != layout.machines.chip.name:
        return None
    before = record["config"][section]
    has_other_proposals = section == "rollout" and before["speculate"] != layout.config.rollout.speculate
    return None if before["attention"] != "auto" or has_other_proposals else sizes["attention"][section]


def _proposals(rollout: Rollout) -> tuple[int, ...]:
    return speculation.AUTO if rollout.speculate == "auto" else (rollout.speculate,)


def _serving(candidates: Sequence[Backend], rollout: Rollout, arch: Architecture) -> list[Backend]:
    """Those that can check the fewest proposals that the sampler may make."""
    return [one for one in candidates if one.most_queries(arch.heads // arch.kv_heads) > min(_proposals(rollout))]


def _trial(layout: Layout, section: Section) -> Trial:
    if section == "rollout":
        return _paged_trial(layout.config.rollout, layout.arch, layout.sizes)
    lengths = layout.packer.lengths
    usual = next(length for length in lengths if length >= layout.packer.row_tokens)
    heads = _heads(layout.arch, layout.shape[2])
    return PackedTrial(
        *heads, tuple(sorted({usual, lengths[-1]})), layout.sizes.max_tokens, bool(layout.attention_shape.window)
    )


def _paged_trial(rollout: Rollout, arch: Architecture, sizes: Sizes) -> Trial:
    heads = _heads(arch, sizes.tensor)
    passes = tuple(Pass(1 + n, speculation.Acceptance().tokens_per_pass(n)) for n in _proposals(rollout))
    return PagedTrial(*heads, sizes.slots, sizes.page_size, sizes.table_width, passes)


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
