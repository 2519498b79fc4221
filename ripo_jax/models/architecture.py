"""The shape of a model, read from its Hugging Face config."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ripo_jax.core.errors import UserError

_FAMILIES = ("llama", "qwen2", "qwen3")

# Settings that would change the computation, with the values that this transformer implements.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu",),
    "mlp_bias": (False,),
    "use_sliding_window": (False,),
    "use_mrope": (False,),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "quantization_config": (),
}


@dataclasses.dataclass(frozen=True)
class Llama3Scaling:
    """Llama 3's settings for stretching RoPE to a longer context, under their names in `config.json`."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A model's sizes and features: all that the transformer needs besides the weights."""

    vocab: int
    embed: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    norm_eps: float
    rope_theta: float
    rope_scaling: Llama3Scaling | None
    qkv_bias: bool
    out_bias: bool
    qk_norm: bool
    tied: bool
    critic: bool = False  # the head gives one value, and not a logit for each token
    lora_rank: int = 0  # above 0, each layer's matrices are frozen and get an adapter of this rank
    lora_alpha: float = 32.0  # an adapter's product is scaled by lora_alpha / lora_rank

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Architecture":
        """Reads `config.json`. A feature that is not implemented is an error, never ignored."""
        family = config.get("model_type")
        if family not in _FAMILIES:
            raise UserError(f"The model's model_type is {family!r}. Supported: {', '.join(_FAMILIES)}.")
        # transformers 4 writes rope_theta and rope_scaling; version 5 puts both into rope_parameters.
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        config = {key: value for key, value in {**config, **rope}.items() if value is not None}
        for key, supported in _SUPPORTED.items():
            if key in config and config[key] not in supported:
                raise UserError(f"The model's config sets {key}={config[key]!r}, which is not supported.")
        bias = family != "qwen2" and config.get("attention_bias", False)
        try:
            heads = config["num_attention_heads"]
            return cls(
                vocab=config["vocab_size"],
                embed=config["hidden_size"],
                mlp=config["intermediate_size"],
                layers=config["num_hidden_layers"],
                heads=heads,
                kv_heads=config.get("num_key_value_heads", heads),
                head_dim=config.get("head_dim", 128 if family == "qwen3" else config["hidden_size"] // heads),
                max_positions=config["max_position_embeddings"],
                norm_eps=config.get("rms_norm_eps", 1e-6),
                rope_theta=config.get("rope_theta", 10_000.0),
                rope_scaling=_scaling(rope),
                qkv_bias=bias or family == "qwen2",
                out_bias=bias,
                qk_norm=family == "qwen3",
                tied=config.get("tie_word_embeddings", False),
            )
        except KeyError as error:
            raise UserError(f"The model's config.json lacks {error}.") from error

    def rope_frequencies(self) -> np.ndarray:
        """Radians per position, for each pair of channels: [head_dim / 2]."""
        frequencies = self.rope_theta ** -(np.arange(0, self.head_dim, 2) / self.head_dim)
        if scaling := self.rope_scaling:
            # Channels that turn often within the original context stay, the slowest are divided by `factor`.
            turns = scaling.original_max_position_embeddings * frequencies / (2 * math.pi)
            kept = np.interp(turns, (scaling.low_freq_factor, scaling.high_freq_factor), (0, 1))
            frequencies *= kept + (1 - kept) / scaling.factor
        return frequencies.astype(np.float32)


def _scaling(rope: Mapping[str, Any]) -> Llama3Scaling | None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return None
    if kind != "llama3":
        raise UserError(f"The model's config sets rope_type={kind!r}. Supported: default, llama3.")
    return Llama3Scaling(*(rope[field.name] for field in dataclasses.fields(Llama3Scaling)))
