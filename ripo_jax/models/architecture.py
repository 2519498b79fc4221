"""The shape of a model, read from its Hugging Face config."""

import dataclasses
from typing import Any

from ripo_jax.core.errors import UserError
from ripo_jax.models import families, rope
from ripo_jax.models.families import Family, Settings
from ripo_jax.models.rope import Rope

_FULL = "full_attention"
_WINDOWED = "sliding_attention"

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


@dataclasses.dataclass(frozen=True)
class Experts:
    """In a mixture of experts, each layer has `count` MLPs, and a router picks `active` of them for each token."""

    count: int
    active: int
    normalised: bool  # whether the weights of a token's experts sum to 1


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A model's sizes and features: all that the transformer needs besides the weights."""

    family: Family
    vocab: int
    embed: int
    mlp: int  # the width of the MLP, or of each expert
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    norm_eps: float
    query_gain: float  # on top of the usual 1 / √head_dim
    ropes: tuple[Rope, ...]  # the different ones
    rope_of_layer: tuple[int, ...]  # an index into them
    window: int | None  # in a windowed layer a token sees so many, itself included. None if no layer is windowed.
    windowed: tuple[bool, ...]  # for each layer
    biased: tuple[str, ...]  # the matrices that have a bias
    tied: bool
    experts: Experts | None
    critic: bool = False  # the head gives one value, and not a logit for each token
    lora_rank: int = 0  # above 0, each layer's matrices are frozen and get an adapter of this rank
    lora_alpha: float = 32.0  # an adapter's product is scaled by lora_alpha / lora_rank

    @classmethod
    def from_config(cls, config: Settings) -> "Architecture":
        """Reads `config.json`. A feature that is not implemented is an error, never ignored."""
        config = families.text_settings(config)
        family = families.of(config)
        settings = {key: value for key, value in {**family.defaults, **config}.items() if value is not None}
        activation = (family.activation,)
        activation_key = "hidden_act" if family.activation == "silu" else "hidden_activation"
        _require_supported(settings, _SUPPORTED | {activation_key: activation})
        try:
            return _read(family, settings)
        except KeyError as error:
            raise UserError(f"The model's config.json lacks {error}.") from error

    def within(self, tokens: int) -> "Architecture":
        """The same model for sequences of up to so many tokens: it has no window if they all fit in it."""
        if self.window is None or self.window < tokens:
            return self
        return dataclasses.replace(self, window=None, windowed=(False,) * self.layers)


def _read(family: Family, settings: Settings) -> Architecture:
    heads = settings["num_attention_heads"]
    head_dim = settings.get("head_dim", settings["hidden_size"] // heads)
    layers = settings["num_hidden_layers"]
    for key in ("layer_types", "no_rope_layers"):
        if key in settings and len(settings[key]) < layers:
            raise UserError(f"The model's config has {layers} layers, but its {key} lists {len(settings[key])}.")
    windowed = _windowed(family, settings)
    by_type = {kind: _rope(family, settings, kind, head_dim) for kind in (_FULL, _WINDOWED)}
    of_layer = [
        by_type[_WINDOWED if windowed[i] else _FULL] if family.has_rope(settings, i) else rope.still(head_dim)
        for i in range(layers)
    ]
    ropes = tuple(dict.fromkeys(of_layer))
    experts = _experts(settings) if "router" in family.names else None
    usually_biased = ("q", "k", "v", "out") if settings.get("attention_bias") else ()
    return Architecture(
        family=family,
        vocab=settings["vocab_size"],
        embed=settings["hidden_size"],
        mlp=settings["moe_intermediate_size" if experts else "intermediate_size"],
        layers=layers,
        heads=heads,
        kv_heads=settings.get("num_key_value_heads", heads),
        head_dim=head_dim,
        max_positions=max(settings["max_position_embeddings"], by_type[_FULL].context),
        norm_eps=settings.get("rms_norm_eps", 1e-6),
        query_gain=(head_dim / settings.get("query_pre_attn_scalar", head_dim)) ** 0.5,
        ropes=ropes,
        rope_of_layer=tuple(map(ropes.index, of_layer)),
        window=settings["sliding_window"] if any(windowed) else None,
        windowed=windowed,
        biased=usually_biased if family.biased is None else family.biased,
        tied=settings.get("tie_word_embeddings", False),
        experts=experts,
    )


def _windowed(family: Family, settings: Settings) -> tuple[bool, ...]:
    layers = range(settings["num_hidden_layers"])
    types = settings.get("layer_types", ())
    if unknown := [kind for kind in types if kind not in (_FULL, _WINDOWED)]:
        raise UserError(f"The model's config has {unknown[0]!r} in its layer_types, which is not supported.")
    is_switched_off = "use_sliding_window" in family.defaults and not settings.get("use_sliding_window")
    if family.is_windowed is None or is_switched_off or ("sliding_window" not in settings and not family.local_theta):
        return (False,) * len(layers)
    return tuple(types[i] == _WINDOWED if types else family.is_windowed(settings, i) for i in layers)


def _rope(family: Family, settings: Settings, layer_type: str, head_dim: int) -> Rope:
    """transformers 4 writes rope_theta and rope_scaling. Version 5 writes rope_parameters, maybe by type of layer."""
    parameters = settings.get("rope_parameters", {})
    is_by_type = _FULL in parameters or _WINDOWED in parameters
    own = (parameters.get(layer_type) or {}) if is_by_type else {}
    if layer_type == _WINDOWED and family.local_theta:
        own = {"rope_theta": settings.get("rope_local_base_freq", family.local_theta)} | own
    else:
        scaling = settings.get("rope_scaling") or ({} if is_by_type else parameters)
        own = {"rope_theta": settings.get("rope_theta", 10_000.0)} | own | scaling
    _require_supported(own, _SUPPORTED)
    return rope.read(own, head_dim, settings["max_position_embeddings"])


def _experts(settings: Settings) -> Experts:
    count = settings.get("num_local_experts") or settings["num_experts"]  # transformers 5 writes the first
    active = settings["num_experts_per_tok"]
    if not 0 < active <= count:
        raise UserError(f"The model's config sets num_experts_per_tok={active}, but it has {count} experts.")
    return Experts(count, active, settings.get("norm_topk_prob", False))


def _require_supported(settings: Settings, supported: dict[str, tuple[Any, ...]]) -> None:
    for key, values in supported.items():
        if settings.get(key) is not None and settings[key] not in values:
            raise UserError(f"The model's config sets {key}={settings[key]!r}, which is not supported.")
