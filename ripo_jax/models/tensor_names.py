"""Other ways in which checkpoints name and join their tensors, turned into the one that `weights.table` lists."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
# How a name begins beside a vision tower, in published files and in transformers' memory, and how it begins without.
_PREFIXES = {"language_model.": "", "model.language_model.": "model."}
_JOINED = re.compile(r"(.+\.experts)\.(gate_up_proj|down_proj)")
_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


@dataclasses.dataclass(frozen=True)
class _OfExpert:
    """Some rows of one expert's matrix within a tensor of all experts, read in parts as a safetensors slice is."""

    joined: Any
    expert: int
    rows: range

    def get_shape(self) -> list[int]:
        return [len(self.rows), self.joined.get_shape()[2]]

    def get_dtype(self) -> str:
        return self.joined.get_dtype()

    def __getitem__(self, index: slice | tuple[slice, slice]) -> np.ndarray:
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        own = self.rows[rows]
        return self.joined[self.expert : self.expert + 1, own.start : own.stop, columns][0]


def in_text_model(name: str) -> str | None:
    """A tensor's name in the language model alone, or None if it belongs to a vision tower."""
    if _VISION.match(name):
        return None
    return next((new + name.removeprefix(old) for old, new in _PREFIXES.items() if name.startswith(old)), name)


def usual(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The language model's tensors, with one for each matrix of each expert. All are lazy views."""
    found: dict[str, Any] = {}
    for key, tensor in tensors.items():
        name = in_text_model(key)
        if name is None:
            continue
        joined = _JOINED.fullmatch(name)
        if joined and len(tensor.get_shape()) == 3:
            found |= _by_expert(tensor, joined[1], _PARTS[joined[2]])
        else:
            found[name] = tensor
    return found


def _by_expert(tensor: Any, module: str, parts: tuple[str, ...]) -> dict[str, _OfExpert]:
    experts, rows, _ = tensor.get_shape()
    size = rows // len(parts)
    return {
        f"{module}.{expert}.{part}.weight": _OfExpert(tensor, expert, range(i * size, (i + 1) * size))
        for expert in range(experts)
        for i, part in enumerate(parts)
    }
