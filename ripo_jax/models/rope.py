"""Rotary position embeddings: how fast each pair of channels turns, plain or stretched to a longer context."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ripo_jax.core.errors import UserError

_KINDS = ("default", "linear", "llama3", "yarn")


@dataclasses.dataclass(frozen=True)
class Rope:
    """One way to rotate queries and keys."""

    frequencies: tuple[float, ...]  # radians per position, for each pair of channels
    gain: float = 1.0  # queries and keys are both multiplied by it
    context: int = 0  # the tokens that it was stretched to, where that may exceed `max_position_embeddings`


def still(head_dim: int) -> Rope:
    """For a layer that has no position embedding."""
    return Rope((0.0,) * (head_dim // 2))


def read(settings: Mapping[str, Any], head_dim: int, max_positions: int) -> Rope:
    """`settings` are one entry of `rope_parameters` in `config.json`, with its `rope_theta`."""
    settings = {key: value for key, value in settings.items() if value is not None}
    kind = settings.get("rope_type", settings.get("type", None if "factor" in settings else "default"))
    if kind not in _KINDS:
        raise UserError(f"The model's config sets rope_type={kind!r}. Supported: {', '.join(_KINDS)}.")
    plain = settings["rope_theta"] ** -(np.arange(0, head_dim, 2) / head_dim)
    if kind == "default":
        return Rope(tuple(plain))

    factor = settings["factor"]
    if kind == "linear":
        return Rope(tuple(plain / factor))
    if kind == "llama3":
        turns = settings["original_max_position_embeddings"] * plain / (2 * math.pi)
        kept = np.interp(turns, (settings["low_freq_factor"], settings["high_freq_factor"]), (0, 1))
        return Rope(_blended(plain, kept, factor))
    original = settings.get("original_max_position_embeddings", max_positions)
    kept = _kept_by_yarn(settings, head_dim, original)
    return Rope(_blended(plain, kept, factor), _gain_of_yarn(settings), int(original * factor))


def _blended(plain: np.ndarray, kept: np.ndarray, factor: float) -> tuple[float, ...]:
    """Channels that turn often within the original context are kept, and the slowest are divided by `factor`."""
    return tuple(plain * (kept + (1 - kept) / factor))


def _kept_by_yarn(settings: Mapping[str, Any], head_dim: int, original: int) -> np.ndarray:
    """It falls from 1 to 0 between the pairs that turn `beta_fast` and `beta_slow` times in the original context."""

    def pair_with(turns: float) -> float:
        return head_dim / 2 * math.log(original / (2 * math.pi * turns), settings["rope_theta"])

    fast = pair_with(settings.get("beta_fast") or 32)
    slow = pair_with(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        fast = math.floor(fast)
        slow = math.ceil(slow)
    fast = max(fast, 0)
    slow = min(slow, head_dim - 1)
    return 1 - np.clip((np.arange(head_dim // 2) - fast) / (slow - fast or 1e-3), 0, 1)


def _gain_of_yarn(settings: Mapping[str, Any]) -> float:
    growth = 0.1 * math.log(max(settings["factor"], 1))
    if "attention_factor" in settings:
        return settings["attention_factor"]
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return (1 + growth * settings["mscale"]) / (1 + growth * settings["mscale_all_dim"])
    return 1 + growth
