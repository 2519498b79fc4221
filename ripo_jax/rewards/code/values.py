"""The values that pass between a program and its tests as copies: how each is taken apart, and built again.

The program may send any parts it likes. So every builder makes a fixed type, whose `==` the program cannot change.
"""

import array
import collections
import datetime
import decimal
import fractions
import ipaddress
import operator
import pathlib
import types
import uuid
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ripo_jax.rewards.code import nodes


class Form(NamedTuple):
    """How a value of one type is taken apart for sending, and built again."""

    parts: Callable[[Any], Iterable[Any]]
    build: Callable[[list[Any]], Any]


def _by_items(kind: Callable[[Any], Any]) -> Form:
    return Form(iter, kind)


def _by_pairs(kind: Callable[[Any], Any]) -> Form:
    return Form(lambda mapping: mapping.items(), lambda pairs: kind(dict(pairs)))


def _by_text(kind: Callable[[str], Any]) -> Form:
    return Form(lambda value: [str(value)], lambda parts: kind(*parts))


def _by_fields(kind: Callable[..., Any], *names: str) -> Form:
    return Form(operator.attrgetter(*names), lambda parts: kind(*parts))


def _by_iso_text(kind: Any) -> Form:
    """The form of a date or a time. A time zone with rules arrives as its offset at that moment."""
    return Form(lambda value: [value.isoformat()], lambda parts: kind.fromisoformat(*parts))


def _named_tuple(parts: list[Any]) -> Any:
    name, fields, *items = parts
    return collections.namedtuple(name, fields, rename=True)(*items)


_ADDRESSES = [getattr(ipaddress, f"IPv{n}{name}") for n in (4, 6) for name in ("Address", "Interface", "Network")]
_STANDARD: dict[type, Form] = {
    **{kind: _by_items(kind) for kind in (list, tuple, set, frozenset, bytes, bytearray, collections.deque)},
    **{kind: _by_pairs(kind) for kind in (dict, collections.OrderedDict, collections.Counter)},
    **{kind: _by_text(kind) for kind in (complex, fractions.Fraction, decimal.Decimal)},
    **{kind: _by_text(kind) for kind in (uuid.UUID, pathlib.PurePosixPath, *_ADDRESSES)},
    **{kind: _by_iso_text(kind) for kind in (datetime.date, datetime.time, datetime.datetime)},
    **{kind: _by_fields(kind, "start", "stop", "step") for kind in (range, slice)},
    datetime.timedelta: _by_fields(datetime.timedelta, "days", "seconds", "microseconds"),
    datetime.timezone: Form(lambda zone: zone.__getinitargs__(), lambda parts: datetime.timezone(*parts)),
    array.array: Form(lambda items: [items.typecode, items.tolist()], lambda parts: array.array(*parts)),
    types.SimpleNamespace: Form(lambda space: vars(space).items(), lambda pairs: types.SimpleNamespace(**dict(pairs))),
    type({}.keys()): _by_items(lambda keys: dict.fromkeys(keys).keys()),
    type({}.items()): _by_items(lambda pairs: dict(pairs).items()),
}
_TYPES = {kind.__name__: kind for kind in (bool, int, float, str, *_STANDARD)}

FORMS = {kind.__name__: form for kind, form in _STANDARD.items()} | {
    "type": Form(lambda kind: [kind.__name__], lambda parts: _TYPES[parts[0]]),
    "namedtuple": Form(lambda items: [type(items).__name__, items._fields, *items], _named_tuple),
    "ListNode": Form(nodes.list_values, nodes.list_node),
    "TreeNode": Form(nodes.tree_values, nodes.tree_node),
}


def form_of(value: Any) -> str | None:
    """The value's key in `FORMS`, if it has one. An instance of a subclass takes the form of the standard class."""
    kind = type(value)
    if kind is type:
        return "type" if value in _TYPES.values() else None
    if kind.__name__ in ("ListNode", "TreeNode"):  # by name, since programs often define their own
        return kind.__name__
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return "namedtuple"
    return next((base.__name__ for base in kind.__mro__ if base in _STANDARD), None)
