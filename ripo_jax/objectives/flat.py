"""Converts between an objective, which is made of parts, and the flat keys of `config.objective`.

A key is either a field of the objective, or picks a part (see `slots.py`), or is a field of a part.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, get_type_hints

from ripo_jax.core import fields
from ripo_jax.core.errors import unknown
from ripo_jax.objectives.base import Objective
from ripo_jax.objectives.slots import Slot, slots_of


class Key(NamedTuple):
    """A key's type and default."""

    hint: Any
    default: Any


@functools.lru_cache  # reading annotations is slow, and a config is checked many times
def keys(cls: type) -> Mapping[str, Key]:
    """Every key that an objective of this class can have, whichever parts it is given."""
    slots = slots_of(cls)
    hints = get_type_hints(cls, include_extras=True)
    found: dict[str, Key] = {}
    for field in dataclasses.fields(cls):
        slot = slots.get(field.name)
        if slot is None:
            found[field.name] = Key(hints[field.name], field.default)
            continue
        found[slot.key] = Key(slot.hint, _value_that_picks(field.default, slot))
        for part in filter(None, [*slot.parts.values(), slot.otherwise]):
            for name, key in keys(part).items():
                found.setdefault(name, key)  # several parts may share a key
    return found


def parameters(objective: Objective) -> dict[str, Any]:
    """The keys that have an effect on this objective, with their values."""
    slots = slots_of(type(objective))
    found: dict[str, Any] = {}
    for field in dataclasses.fields(objective):
        value = getattr(objective, field.name)
        slot = slots.get(field.name)
        if slot is None:
            found[field.name] = value
            continue
        found[slot.key] = _value_that_picks(value, slot)
        if value is not None:
            found |= dataclasses.asdict(value)
    return found


def all_values(objective: Objective) -> dict[str, Any]:
    """Its `parameters`, and the defaults of the keys of the parts that it does not have."""
    return {name: key.default for name, key in keys(type(objective)).items()} | parameters(objective)


def checked(cls: type[Objective], values: Mapping[str, Any]) -> dict[str, Any]:
    """The values, which may be text from a command line, as the types of their keys."""
    known = keys(cls)
    for name in values:
        if name not in known:
            raise unknown("key", f"objective.{name}", (f"objective.{other}" for other in known))
    return {name: fields.convert(value, known[name].hint, f"objective.{name}") for name, value in values.items()}


def assemble(cls: type, values: Mapping[str, Any]) -> Any:
    """An objective or a part, from checked values of all its keys. Those of parts that are not picked go unread."""
    slots = slots_of(cls)
    arguments = {}
    for field in dataclasses.fields(cls):
        slot = slots.get(field.name)
        if slot is None:
            arguments[field.name] = values[field.name]
            continue
        part = slot.parts.get(values[slot.key], slot.otherwise)
        arguments[field.name] = None if part is None else assemble(part, values)
    return cls(**arguments)


def _value_that_picks(part: Any, slot: Slot) -> Any:
    kind = None if part is None else type(part)
    for value, picked in slot.parts.items():
        if picked is kind:
            return value
    return getattr(part, slot.key)
