"""The families of models. Each is a short description and a table of weight names; they share one transformer."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal

from ripo_jax.core.errors import UserError
from ripo_jax.models import config_values

Settings = Mapping[str, Any]  # a model's config.json

# A layer's weights, under our names and under a checkpoint's. A layer has the norms that its table lists.
_ATTENTION = {"q": "self_attn.q_proj", "k": "self_attn.k_proj", "v": "self_attn.v_proj", "out": "self_attn.o_proj"}
_MLP = {"gate": "mlp.gate_proj", "up": "mlp.up_proj", "down": "mlp.down_proj"}
_QK_NORMS = {"q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm"}
_NORMS_AFTER = {"attention_out_norm": "post_attention_layernorm", "mlp_out_norm": "post_feedforward_layernorm"}
_LLAMA = {"attention_norm": "input_layernorm", **_ATTENTION, "mlp_norm": "post_attention_layernorm", **_MLP}
_EXPERTS = {"router": "mlp.gate", **{name: f"mlp.experts.{{expert}}.{name}_proj" for name in _MLP}}

_HYBRIDS = ("qwen3_5", "qwen3_next", "olmo_hybrid")  # how their model_type begins


@dataclasses.dataclass(frozen=True, eq=False)
class Family:
    """How a family's models differ from Llama."""

    names: Mapping[str, str]
    defaults: Settings = dataclasses.field(default_factory=dict)  # for the keys that config.json may leave out
    # Whether layer i has the config's `sliding_window`, unless `layer_types` says. None in a family without windows.
    is_windowed: Callable[[Settings, int], bool] | None = None
    always_has_window: bool = False
    has_rope: Callable[[Settings, int], bool] = lambda settings, i: True
    local_theta: float | None = None  # if set, windowed layers have a plain RoPE of their own, by default with this
    biased: tuple[str, ...] | None = None  # the matrices with a bias; None leaves it to `attention_bias`
    activation: Literal["silu", "gelu_pytorch_tanh"] = "silu"
    norms_add_one: bool = False  # a norm multiplies by 1 + w
    norms_span_heads: bool = False  # queries and keys are normalised over all heads together
    scales_embedding: bool = False  # by the square root of its width


def _every_layer(settings: Settings, i: int) -> bool:
    return True


def _upper_layers(settings: Settings, i: int) -> bool:
    return i >= settings.get("max_window_layers", 28)


def _smollm3_has_rope(settings: Settings, i: int) -> bool:
    if "no_rope_layers" in settings:  # in spite of its name, it has 1 for a layer with RoPE
        return bool(settings["no_rope_layers"][i])
    return (i + 1) % settings.get("no_rope_layer_interval", 4) != 0


_QWEN = {"use_sliding_window": False, "sliding_window": 4096}

FAMILIES = {
    "llama": Family(_LLAMA),
    "mistral": Family(_LLAMA, {"sliding_window": 4096, "num_key_value_heads": 8}, _every_layer, biased=()),
    "qwen2": Family(_LLAMA, _QWEN, _upper_layers, biased=("q", "k", "v")),
    "qwen3": Family(_LLAMA | _QK_NORMS, _QWEN | {"head_dim": 128}, _upper_layers),
    "qwen3_moe": Family(_LLAMA | _QK_NORMS | _EXPERTS, _QWEN | {"num_key_value_heads": 4}, _every_layer),
    "smollm3": Family(
        _LLAMA,
        {"use_sliding_window": False, "rope_theta": 2e6, "tie_word_embeddings": True, "num_key_value_heads": 4},
        is_windowed=lambda settings, i: not _smollm3_has_rope(settings, i),
        has_rope=_smollm3_has_rope,
    ),
    "olmo3": Family(
        _ATTENTION | _MLP | _QK_NORMS | _NORMS_AFTER,
        {"sliding_window": 4096, "rope_theta": 5e5, "rms_norm_eps": 1e-5},
        is_windowed=lambda settings, i: (i + 1) % 4 != 0,
        always_has_window=True,
        local_theta=5e5,
        norms_span_heads=True,
    ),
    "gemma3_text": Family(
        _LLAMA | _QK_NORMS | _NORMS_AFTER | {"mlp_norm": "pre_feedforward_layernorm"},
        {
            "vocab_size": 262_208,
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_hidden_layers": 26,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "query_pre_attn_scalar": 256,
            "max_position_embeddings": 131_072,
            "sliding_window": 4096,
            "rope_theta": 1e6,
            "tie_word_embeddings": True,
        },
        is_windowed=lambda settings, i: (i + 1) % settings.get("sliding_window_pattern", 6) != 0,
        always_has_window=True,
        local_theta=1e4,
        activation="gelu_pytorch_tanh",
        norms_add_one=True,
        scales_embedding=True,
    ),
}


def text_settings(config: Settings) -> dict[str, Any]:
    """The config of the language model alone. It is `config` itself, unless the model also has a vision tower."""
    if config.get("model_type") != "gemma3":
        return dict(config)
    outer = ("bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings", "quantization_config")
    shared = {key: config[key] for key in outer if config.get(key) is not None}
    alone = {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]}
    config_values.typed(config)  # only to check it, since an export writes these values as they were
    return (config.get("text_config") or {}) | shared | alone


def of(settings: Settings) -> Family:
    name = settings.get("model_type")
    supported = f"Supported: {', '.join(sorted([*FAMILIES, 'gemma3']))}."
    if str(name).startswith(_HYBRIDS) or "linear_attention" in (settings.get("layer_types") or ()):
        raise UserError(f"The model's model_type is {name!r}, a hybrid with layers of linear attention. {supported}")
    if not isinstance(name, str) or name not in FAMILIES:
        raise UserError(f"The model's model_type is {name!r}. {supported}")
    return FAMILIES[name]
