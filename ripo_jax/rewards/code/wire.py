"""Carries values between a program and its tests as JSON, from which only plain data can be rebuilt."""

import json
import os
from collections.abc import Callable
from typing import Any

from ripo_jax.rewards.code import values


class Wire:
    """Any other object stays where it is. It travels as the number that `refer` gives it, and `resolve` reads."""

    def __init__(
        self, incoming: int, outgoing: int, refer: Callable[[Any], int], resolve: Callable[[int], Any]
    ) -> None:
        self._incoming = os.fdopen(incoming, "rb")
        self._outgoing = os.fdopen(outgoing, "wb")
        self._refer = refer
        self._resolve = resolve

    def send(self, value: Any) -> None:
        self._outgoing.write(json.dumps(self._encode(value)).encode() + b"\n")
        self._outgoing.flush()

    def receive(self) -> Any:
        if not (line := self._incoming.readline()):
            raise EOFError
        return self._decode(json.loads(line))

    def _encode(self, value: Any) -> Any:
        if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            value = value.tolist()
        if value is None or issubclass(type(value), int | float | str):
            return value
        if (name := values.form_of(value)) is None:
            return ["object", self._refer(value)]
        return [name, [*map(self._encode, values.FORMS[name].parts(value))]]

    def _decode(self, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        name, content = value
        return self._resolve(content) if name == "object" else values.FORMS[name].build([*map(self._decode, content)])
