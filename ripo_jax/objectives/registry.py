"""The objectives by name."""

import dataclasses
from typing import Any

from ripo_jax import fields
from ripo_jax.errors import UserError, unknown
from ripo_jax.objectives.base import Objective
from ripo_jax.objectives.clipped import Clipped
from ripo_jax.objectives.disco import Disco

_PRESETS: dict[str, Objective] = {
    "ripo": Clipped(clip="ripo", dual_clip=3.0, agg="token_mean"),
    "disco": Disco(),
    "disco_b": Disco(tau=None),
    "grpo": Clipped(),
}
NAMES = tuple(_PRESETS)


def make(name: str, **params: Any) -> Objective:
    """The objective `name`, with any of its parameters changed. One that would have no effect is an error."""
    if name not in _PRESETS:
        raise unknown("objective", name, NAMES)
    preset = _PRESETS[name]
    objective = fields.build(type(preset), dataclasses.asdict(preset) | params, "objective.")
    for key in sorted(objective.unused()):
        if getattr(objective, key) != getattr(preset, key):
            raise UserError(f"objective.{key} has no effect here. {name} takes: {', '.join(parameters(objective))}.")
    return objective


def parameters(objective: Objective) -> dict[str, Any]:
    """The parameters that apply to it."""
    return {key: value for key, value in dataclasses.asdict(objective).items() if key not in objective.unused()}


def defaults(name: str) -> dict[str, Any]:
    """The parameters of the objective `name`, with their default values."""
    return parameters(make(name))
