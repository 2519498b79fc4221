"""Carries values between a program and its tests as JSON, from which only plain data can be rebuilt."""

import collections
import decimal
import fractions
import json
import os
from collections.abc import Callable
from typing import Any

from ripo_jax.tasks.code import nodes

_COLLECTIONS = (list, tuple, set, frozenset, bytes, bytearray, collections.deque)
_NUMBERS = (complex, fractions.Fraction, decimal.Decimal)
_BUILDERS: dict[str, Callable[[Any], Any]] = {kind.__name__: kind for kind in (dict, *_COLLECTIONS)}
_BUILDERS |= {"ListNode": nodes.list_node, "TreeNode": nodes.tree_node}
_PARSERS: dict[str, Callable[[str], Any]] = {kind.__name__: kind for kind in _NUMBERS}
_TYPES = {kind.__name__: kind for kind in (bool, int, float, str, dict, *_COLLECTIONS, *_NUMBERS)}
_PARSERS["type"] = _TYPES.__getitem__


class Wire:
    """Any other object stays where it is. It travels as the number that `refer` gives it, and `resolve` reads."""

    def __init__(
        self, incoming: int, outgoing: int, refer: Callable[[Any], int], resolve: Callable[[int], Any]
    ) -> None:
        self._incoming, self._outgoing = os.fdopen(incoming, "rb"), os.fdopen(outgoing, "wb")
        self._refer, self._resolve = refer, resolve

    def send(self, value: Any) -> None:
        self._outgoing.write(json.dumps(self._encode(value)).encode() + b"\n")
        self._outgoing.flush()

    def receive(self) -> Any:
        if not (line := self._incoming.readline()):
            raise EOFError
        return self._decode(json.loads(line))

    def _encode(self, value: Any) -> Any:
        kind = type(value)
        if kind.__module__ == "numpy" and hasattr(value, "tolist"):
            value = value.tolist()
        if value is None or issubclass(type(value), int | float | str):
            return value
        if kind is type and value in _TYPES.values():
            return ["type", value.__name__]
        if issubclass(kind, dict):
            return ["dict", [*map(self._encode, value.items())]]
        if kind.__name__ in ("ListNode", "TreeNode"):  # by name, since programs often define their own
            flatten = nodes.list_values if kind.__name__ == "ListNode" else nodes.tree_values
            return [kind.__name__, [*map(self._encode, flatten(value))]]
        for base in type(value).__mro__:
            if base in _COLLECTIONS:
                return [base.__name__, [*map(self._encode, value)]]
            if base in _NUMBERS:
                return [base.__name__, str(value)]
        return ["object", self._refer(value)]

    def _decode(self, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        tag, content = value
        if tag == "object":
            return self._resolve(content)
        return _PARSERS[tag](content) if tag in _PARSERS else _BUILDERS[tag]([*map(self._decode, content)])
