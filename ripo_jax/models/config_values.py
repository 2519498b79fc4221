"""Checks the values of a model's `config.json`, so that a wrong or unsupported one is named and never ignored."""

from collections.abc import Mapping
from typing import Any

from ripo_jax.core import fields
from ripo_jax.core.errors import UserError

_COUNTS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim"),
    *("num_key_value_heads", "max_position_embeddings", "original_max_position_embeddings"),
    *("sliding_window_pattern", "no_rope_layer_interval"),
)
_POSITIVE = (
    *("rope_theta", "rope_local_base_freq", "factor", "low_freq_factor", "high_freq_factor", "attention_factor"),
    "query_pre_attn_scalar",
)
_TYPES: dict[str, Any] = {
    **dict.fromkeys(_COUNTS, fields.Count),
    **dict.fromkeys(_POSITIVE, fields.Positive),
    **dict.fromkeys(("rms_norm_eps", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"), fields.NonNegative),
    **dict.fromkeys(("tie_word_embeddings", "attention_bias", "use_sliding_window", "norm_topk_prob"), bool),
    "max_window_layers": fields.Whole,
}
_MAPPINGS = ("text_config", "rope_scaling", "rope_parameters", "full_attention", "sliding_attention")
_LISTS = ("layer_types", "no_rope_layers")

# Settings that would change the computation, with the values that this transformer implements.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "mlp_bias": (False,),
    "use_mrope": (False,),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "quantization_config": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "use_bidirectional_attention": (False,),
    "decoder_sparse_step": (1,),
    "mlp_only_layers": ([],),
}


def typed(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, with those that we read in their types. A null stays one."""
    return {key: value if value is None else _typed(key, value) for key, value in settings.items()}


def count(settings: Mapping[str, Any], key: str) -> int:
    """For a key that only some models use. In others it may hold anything."""
    return fields.convert(settings[key], fields.Count, f"{key} in the model's config")


def require_supported(settings: Mapping[str, Any], **more: tuple[Any, ...]) -> None:
    for key, values in (_SUPPORTED | more).items():
        if settings.get(key) is not None and settings[key] not in values:
            raise UserError(f"The model's config sets {key}={settings[key]!r}, which is not supported.")


def _typed(key: str, value: Any) -> Any:
    if key in _MAPPINGS:
        if not isinstance(value, Mapping):
            raise UserError(f"{key} in the model's config must be a mapping, not {value!r}.")
        return typed(value)
    if key in _LISTS and not isinstance(value, list):
        raise UserError(f"{key} in the model's config must be a list, not {value!r}.")
    return fields.convert(value, _TYPES[key], f"{key} in the model's config") if key in _TYPES else value
