"""Runs the model's program, inside its sandbox. No expected output is ever passed to this module."""

import atexit
import builtins
import contextlib
import functools
import importlib
import json
import os
import random
import site
import sys
import textwrap
import threading
import types
from typing import Any

from ripo_jax.rewards.code import nodes
from ripo_jax.rewards.code.wire import Wire

if (3, 12) <= sys.version_info < (3, 14):
    # These cap recursion through C at a few thousand calls, whatever the limit. So `lru_cache` becomes its Python twin.
    del importlib.import_module("_functools")._lru_cache_wrapper
    importlib.reload(functools)

# Solutions in these data sets count on the names, as verl and PRIME provide them.
_MODULES = "string re datetime collections heapq bisect copy math random statistics itertools functools operator io"
_MODULES += " sys json builtins typing"
_GIVEN: dict[str, Any] = dict(nodes.NAMES)
exec("".join(f"from {name} import *\n" for name in _MODULES.split()) + f"import {_MODULES.replace(' ', ',')}", _GIVEN)


def run_script(source: str) -> None:
    """Ends as the interpreter would, since programs leave their printing to threads, `atexit` and open files."""
    try:
        _load(source, "__main__")
    except SystemExit as end:
        if end.code:
            raise
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.__stdout__):
        with contextlib.suppress(AttributeError, ValueError):  # it is None, closed or detached
            stream.flush()  # type: ignore[union-attr]
    vars(sys.modules["__main__"]).clear()


def call(source: str, name: str, arguments: list[Any]) -> None:
    """Prints the function's result as JSON, and nothing else."""
    with os.fdopen(os.dup(1), "w") as output:
        _silence()
        names = _load(source, "solution")
        is_method = hasattr(names.get("Solution"), name)
        function = getattr(names["Solution"](), name) if is_method else names[name]
        output.write(json.dumps(function(*arguments), default=lambda array: array.tolist()))


def serve(source: str, prelude: str, incoming: int, outgoing: int) -> None:
    """Does what the tests ask of the program's functions and objects, until they hang up."""
    _silence()
    names = _load(source, "solution", prelude)
    objects: list[Any] = []

    def refer(value: Any) -> int:
        objects.append(value)
        return len(objects) - 1

    actions: dict[str, Any] = {
        "find": lambda wanted: {name: names[name] for name in wanted if name in names},
        "call": lambda function, arguments, keywords: function(*arguments, **keywords),
        "get": getattr,
        "set": setattr,
        "list": list,
        "bool": bool,
    }
    wire = Wire(incoming, outgoing, refer, objects.__getitem__)
    with contextlib.suppress(EOFError):
        while True:
            action, *arguments = wire.receive()
            try:
                reply = None, actions[action](*arguments)
            except Exception as error:
                wire.send((next(k.__name__ for k in type(error).__mro__ if k.__module__ == "builtins"), str(error)))
            else:
                wire.send(reply)


def _silence() -> None:
    os.dup2(2, 1)  # which is /dev/null


def _load(source: str, name: str, prelude: str = "") -> dict[str, Any]:
    sys.modules[name] = module = types.ModuleType(name)
    module.__file__ = "solution.py"
    names = vars(module)
    site.setquit()
    names["__builtins__"] = vars(builtins) | _GIVEN  # not globals, where `math.gcd` would pass for the program's `gcd`
    sys.setrecursionlimit(600_000)
    random.seed(0)
    try:
        parts = [prelude, compile(source, "<program>", "exec")]
    except SyntaxError:  # it may be the body of the function that the prelude begins
        body = textwrap.dedent(source).lstrip("\n")  # still indented if code at the top level follows the body
        parts = [prelude + "\n" + (body if body[0].isspace() else textwrap.indent(body, "    "))]
    for part in parts:
        exec(part, names)  # type: ignore[arg-type]
    return names
