"""The shape of a model, read from its Hugging Face config."""

import dataclasses

from ripo_jax.core.errors import UserError
from ripo_jax.models import config_values, families, rope
from ripo_jax.models.families import Family, Settings
from ripo_jax.models.rope import Rope

_FULL = "full_attention"
_WINDOWED = "sliding_attention"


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
        config = config_values.typed(families.text_settings(config))
        family = families.of(config)
        settings = {key: value for key, value in {**family.defaults, **config}.items() if value is not None}
        activation_key = "hidden_act" if family.activation == "silu" else "hidden_activation"
        config_values.require_supported(settings, **{activation_key: (family.activation,)})
        try:
            return _read(family, settings)
        except KeyError as error:
            raise UserError(f"The model's config.json lacks {error}.") from error

    def within(self, tokens: int) -> "Architecture":
        """The same model for sequences of up to so many tokens: it has no window if they all fit in it."""
        return self if self.window is None or self.window < tokens else self.without_window()

    def without_window(self) -> "Architecture":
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
        mlp=config_values.count(settings, "moe_intermediate_size" if experts else "intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=settings.get("num_key_value_heads", heads),
        head_dim=head_dim,
        max_positions=max(settings["max_position_embeddings"], by_type[_FULL].context),
        norm_eps=settings.get("rms_norm_eps", 1e-6),
        query_gain=(head_dim / settings.get("query_pre_attn_scalar", head_dim)) ** 0.5,
        ropes=ropes,
        rope_of_layer=tuple(map(ropes.index, of_layer)),
        window=config_values.count(settings, "sliding_window") if any(windowed) else None,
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
    if family.is_windowed is None:
        return (False,) * len(layers)
    is_switched_off = "use_sliding_window" in family.defaults and not settings.get("use_sliding_window")
    if is_switched_off or "sliding_window" not in settings:
        if _WINDOWED in types or (family.always_has_window and not types):
            cause = "use_sliding_window is off" if is_switched_off else "sliding_window is null"
            raise UserError(f"The model's config has layers of sliding attention, but its {cause}.")
        return (False,) * len(layers)
    if _FULL in types and "router" in family.names:  # transformers would give the window to all of them
        raise UserError("The model's config mixes windowed and full layer_types, which this family does not have.")
    return tuple(types[i] == _WINDOWED if types else family.is_windowed(settings, i) for i in layers)


def _rope(family: Family, settings: Settings, layer_type: str, head_dim: int) -> Rope:
    """transformers 4 writes rope_theta and rope_scaling. Version 5 writes rope_parameters, maybe by type of layer."""
    parameters = settings.get("rope_parameters", {})
    scaling = settings.get("rope_scaling", {})
    theta = settings.get("rope_theta", 10_000.0)
    if _FULL in parameters or _WINDOWED in parameters:
        parameters = parameters.get(layer_type) or {}
    elif parameters and family.local_theta:
        raise UserError(f"The model's config must give its rope_parameters under {_FULL} and {_WINDOWED}.")
    elif scaling:  # transformers then drops rope_parameters
        if parameters.get("rope_theta") not in (None, scaling.get("rope_theta", theta)):
            raise UserError(
                "The model's config has rope_scaling beside rope_parameters, whose rope_theta would be lost. "
                "Move the scaling's keys into rope_parameters."
            )
        parameters = {}

    if layer_type == _WINDOWED and family.local_theta:
        own = {"rope_theta": settings.get("rope_local_base_freq", family.local_theta)} | parameters
    else:
        own = {"rope_theta": theta} | parameters | scaling
    if (key := "original_max_position_embeddings") in settings and not family.local_theta:
        own[key] = settings[key]
    config_values.require_supported(own)
    return rope.read(own, head_dim, settings["max_position_embeddings"])


def _experts(settings: Settings) -> Experts:
    key = "num_local_experts" if "num_local_experts" in settings else "num_experts"  # transformers 5 writes the first
    count = config_values.count(settings, key)
    active = config_values.count(settings, "num_experts_per_tok")
    if active > count:
        raise UserError(f"The model's config sets num_experts_per_tok={active}, but it has {count} experts.")
    return Experts(count, active, settings.get("norm_topk_prob", False))
