"""Runs one assert-style test, in a sandbox apart from the program's. The test passes if `run` returns."""

import ast
import builtins
import importlib
import math
import os
import random
import sys
from collections.abc import Iterator
from typing import Any

from ripo_jax.rewards.code import nodes
from ripo_jax.rewards.code.wire import Wire


def run(source: str, setup: str, prelude: str, entry_point: str, incoming: int, outgoing: int) -> None:
    random.seed(0)
    names: dict[str, Any] = {"__name__": "__main__", "inf": math.inf, **nodes.NAMES}
    exec(prelude, names)
    names.pop(entry_point, None)  # the prelude's is only a signature

    # The program supplies just the names that nothing else explains, so it cannot replace `abs`, `math` or a helper.
    tree = [node for part in (setup, source) for node in ast.walk(ast.parse(part))]
    used = {node.id for node in tree if isinstance(node, ast.Name)} - names.keys()
    dotted = {node.value.id for node in tree if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)}
    modules = used & dotted & sys.stdlib_module_names
    names |= {name: importlib.import_module(name) for name in modules}
    wanted = (used - modules - vars(builtins).keys()) | (used & {entry_point})
    wanted = wanted or used - modules  # nothing is left when the function is named after a builtin, as MBPP's `sum` is
    found = _Program(incoming, outgoing).ask("find", sorted(wanted))
    if wanted and not found:
        raise NameError(wanted)
    names |= {name: found[name] for name in wanted if name in found}

    exec(setup, names)
    exec(source, names)


class _Program:
    """The tests' connection to the program, which runs in another sandbox."""

    def __init__(self, incoming: int, outgoing: int) -> None:
        self._wire = Wire(incoming, outgoing, lambda remote: remote._number, lambda number: _Remote(self, number))

    def ask(self, *request: Any) -> Any:
        try:
            self._wire.send(request)
            error, value = self._wire.receive()
        except Exception:  # the program has ended or sent nonsense, which no `except` in the test may forgive
            os._exit(1)
        if error is None:
            return value
        kind = vars(builtins).get(error)
        # SystemExit would end the test, and StopIteration a loop in it, as if all were well.
        harmless = isinstance(kind, type) and issubclass(kind, Exception) and kind is not StopIteration
        raise kind(value) if kind and harmless else RuntimeError(value)


class _Remote:
    """One of the program's functions, classes or objects. It equals nothing but itself."""

    def __init__(self, program: _Program, number: int) -> None:
        vars(self).update(_program=program, _number=number)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._program.ask("call", self, arguments, keywords)

    def __getattr__(self, name: str) -> Any:
        return self._program.ask("get", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._program.ask("set", self, name, value)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._program.ask("list", self))

    def __bool__(self) -> bool:
        return self._program.ask("bool", self)
