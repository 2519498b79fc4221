"""Merges a PEFT LoRA adapter into its base model's tensors, as each is read."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ripo_jax.core.errors import UserError
from ripo_jax.models import tensor_names

FILE = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.weight)?")
_TIED = ("model.embed_tokens.weight", "lm_head.weight")

# PEFT keeps adding variants, each behind a setting. So any other setting that is switched on is refused.
_UNDERSTOOD = {"peft_type", "r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "init_lora_weights"}
_WITHOUT_EFFECT = {
    *("base_model_name_or_path", "revision", "task_type", "auto_mapping", "inference_mode", "peft_version"),
    *("target_modules", "exclude_modules", "modules_to_save", "layers_to_transform", "layers_pattern", "bias"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "eva_config", "ensure_weight_tying", "runtime_config"),
    "unsloth_fixed",
}
_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")  # PiSSA and its kin train on an altered base


@dataclasses.dataclass(frozen=True)
class _Merged:
    """`base + left @ right`, read in parts as a safetensors slice is."""

    base: Any
    left: np.ndarray
    right: np.ndarray

    def get_shape(self) -> list[int]:
        return self.base.get_shape()

    def get_dtype(self) -> str:
        return self.base.get_dtype()

    def __getitem__(self, index: slice | tuple[slice, slice]) -> np.ndarray:
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        return self.base[index].astype(np.float32) + self.left[rows] @ self.right[:, columns]


def check(settings: Mapping[str, Any], model: str) -> None:
    unsupported = [] if settings.get("peft_type") == "LORA" else ["peft_type"]
    unsupported += [key for key, value in settings.items() if value and key not in _UNDERSTOOD | _WITHOUT_EFFECT]
    if settings.get("init_lora_weights") not in _KEEP_THE_BASE:
        unsupported.append("init_lora_weights")
    if unsupported:
        key = unsupported[0]
        raise refusal(model, f"it has {key}={settings.get(key)}, and only plain LoRA and rsLoRA are supported")


def refusal(model: str, cause: str) -> UserError:
    return UserError(
        f"The adapter in {model} cannot be applied: {cause}.\n"
        "Merge it with PEFT's merge_and_unload(), save that model, and give its folder as model.path."
    )


def merged(
    base: Mapping[str, Any], adapter: Mapping[str, Any], settings: Mapping[str, Any], tied: bool, model: str
) -> dict[str, Any]:
    """All are lazy views of tensors, by name. The adapter may also hold whole tensors, which replace the base's."""
    if not adapter:
        raise refusal(model, "its file holds no tensors")
    tensors = dict(base)
    factors: dict[tuple[str, bool], dict[str, np.ndarray]] = {}
    for key, tensor in adapter.items():
        in_peft = key.removeprefix(_PREFIX).replace(".base_layer.", ".")
        name = tensor_names.in_text_model(in_peft)
        if name is None:
            continue
        if factor := _FACTOR.fullmatch(in_peft):
            module, embedding, letter = factor.groups()
            factors.setdefault((module, bool(embedding)), {})[letter] = tensor[:].astype(np.float32)
        elif name in base or name in _TIED:
            tensors[name] = tensor
        else:
            raise refusal(model, f"the model has no place for its {key}")
    for (module, is_embedding), pair in factors.items():
        name = f"{tensor_names.in_text_model(module)}.weight"
        if tied and name in _TIED:
            raise refusal(model, f"it adapts {module}, and this model's embedding and head are one matrix")
        if name not in tensors or len(pair) < 2:
            raise refusal(model, f"the model has no {name}, or the adapter has only one of its two factors")
        left, right = (pair["A"].T, pair["B"].T) if is_embedding else (pair["B"], pair["A"])
        if [*left.shape[:1], *right.shape[1:]] != tensors[name].get_shape() or left.shape[1:] != right.shape[:1]:
            raise refusal(model, f"its factors for {module} do not fit this model's shape")
        tensors[name] = _Merged(tensors[name], _scale(settings, module, len(right)) * left, right)
    if tied and _has_parted(tensors, base):
        raise refusal(model, "it gives the embedding and the head different weights, and in this model they are one")
    return tensors


def _scale(settings: Mapping[str, Any], module: str, rank: int) -> float:
    """A key of `alpha_pattern` is a regular expression for the end of a module's name."""
    patterns = settings.get("alpha_pattern") or {}
    own = [alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module)]
    alpha = own[0] if own else settings.get("lora_alpha", 8)
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def _has_parted(tensors: Mapping[str, Any], base: Mapping[str, Any]) -> bool:
    if all(tensors.get(name) is base.get(name) for name in _TIED):
        return False
    embedding, head = (tensors.get(name, base[_TIED[0]])[:].astype(np.float32) for name in _TIED)
    return not np.array_equal(embedding, head)
