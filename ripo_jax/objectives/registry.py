"""The objectives by name."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ripo_jax import fields
from ripo_jax.errors import UserError, unknown
from ripo_jax.objectives import own
from ripo_jax.objectives.base import Objective
from ripo_jax.objectives.clipped import Clipped
from ripo_jax.objectives.disco import Disco
from ripo_jax.objectives.gpg import Gpg
from ripo_jax.objectives.trpa import Trpa

_PRESETS: dict[str, Objective] = {
    "ripo": Clipped(clip="ripo", dual_clip=3.0, agg="token_mean"),
    "disco": Disco(),
    "disco_b": Disco(tau=None),
    "grpo": Clipped(),
    "grpo_er": Clipped(kl_coef=0.001, entropy_coef=0.001),
    "dapo": Clipped(eps_high=0.28, dual_clip=10.0, agg="token_mean", overlong_factor=1.0, dynamic_sampling=True),
    "dr_grpo": Clipped(advantage="group_centred", agg="fixed_len"),
    "dcpo": Clipped(advantage="smoothed", clip="dcpo", eps_low=0.16, dual_clip=10.0),
    "gspo": Clipped(ratio="sequence", eps_low=3e-4, eps_high=4e-4),
    "gmpo": Clipped(ratio="geometric", clip="log"),
    "gppo": Clipped(eps_high=0.28, beta_low=1.0, beta_high=1.0, dual_clip=10.0, agg="token_mean"),
    "clip_cov": Clipped(eps_low=1.0, eps_high=1.0, rate=2e-4, agg="token_mean"),
    "gpg": Gpg(dynamic_sampling=True, min_mixed=0.5),
    "trpa": Trpa(),
    "ppo": Clipped(advantage="gae", eps_low="default", eps_high="default", dual_clip=3.0, agg="token_mean"),
    "ripo_disco": Clipped(advantage="balanced", clip="ripo", dual_clip=3.0),
}
NAMES = tuple(_PRESETS)
_DEFAULT_WIDTHS: dict[str, Any] = {"eps_low": "default", "eps_high": "default"}


def make(name: str, **params: Any) -> Objective:
    """The objective `name` or `file.py:function`, with any parameters changed. One with no effect is an error."""
    preset = _preset(name)
    objective = _changed(preset, params)
    _refuse(
        name, objective, {key for key in params if getattr(objective, key) not in (getattr(preset, key), "default")}
    )
    return objective


def parameters(objective: Objective) -> dict[str, Any]:
    """The parameters that apply to it."""
    return {key: value for key, value in dataclasses.asdict(objective).items() if key not in objective.unused()}


def defaults(name: str) -> dict[str, Any]:
    """The parameters of the objective `name`, with their default values."""
    return parameters(make(name))


def overridden(section: Mapping[str, Any], keys: set[str]) -> dict[str, Any]:
    """A config's objective after a user has set `keys` in it, less the recipe's values that those make void."""
    params = {key: value for key, value in section.items() if key != "name"}
    objective = _changed(_preset(section["name"]), params)
    _refuse(section["name"], objective, keys)
    return {"name": section["name"], **parameters(objective)}


def without_void(section: Mapping[str, Any], assigned: set[str]) -> dict[str, Any]:
    """The same for a file, which may serve several objectives. So it may give a key with no effect its default."""
    if ":" in section["name"]:  # its parameters do not depend on each other
        return dict(section)
    preset = _preset(section["name"])
    return overridden(section, {key for key in assigned if section.get(key) != getattr(preset, key, None)})


def widths(name: str, clip: Any) -> dict[str, Any]:
    """The values that this clip brings with it, in the place of another."""
    if not isinstance(preset := _PRESETS.get(name), Clipped):
        return {}
    return {key: getattr(preset, key) if clip == preset.clip else value for key, value in _DEFAULT_WIDTHS.items()}


def _refuse(name: str, objective: Objective, keys: set[str]) -> None:
    if idle := sorted(keys & objective.unused()):
        raise UserError(f"objective.{idle[0]} has no effect here. {name} takes: {', '.join(parameters(objective))}.")


def _preset(name: str) -> Objective:
    if ":" in name:
        return own.load(name)
    if name not in _PRESETS:
        raise unknown("objective", name, [*NAMES, "FILE.py:FUNCTION"])
    return _PRESETS[name]


def _changed(preset: Objective, params: Mapping[str, Any]) -> Objective:
    if isinstance(preset, Clipped) and params.get("clip", preset.clip) != preset.clip:
        preset = dataclasses.replace(preset, **_DEFAULT_WIDTHS)
    return fields.build(type(preset), {**dataclasses.asdict(preset), **params}, "objective.")
