"""The version of a function that was passed as a value, and so may have no file to read."""

import bisect
import dis
import functools
import hashlib
import importlib.util
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import cloudpickle

from ripo_jax.core import own_code
from ripo_jax.core.errors import UserError

HEADING = "A function with the hash"  # a version's source begins with it

_PLAIN = (type(None), bool, int, float, complex, str, bytes)
# Whether the compiler emits these depends on the layout of the lines, and on what else is in the cell or the file.
_FILLERS = ("NOP", "PUSH_NULL", "EXTENDED_ARG")


def of(function: Callable[..., Any], in_workers: bool) -> own_code.Version:
    """A hash of the function's bytecode, of the user's code that it reaches, and of the values that these hold now.

    It is the same in any process of one version of Python. It holds names and hashes, and never the text of a value.

    A worker imports anew whatever has a name in a module. So with `in_workers`, such a function or class counts by
    its module's file. `with_assigned` adds what has been assigned in that module since.

    These are not told apart: releases of an installed package, the contents of files that the code reads, two orders
    of one dict, globals that are looked up by a string, and two objects of one type that cannot be pickled.
    """
    walk = _Walk(in_workers)
    try:
        digest = walk.digest(function)
    except RecursionError:
        name = own_code.name_of(function)
        raise UserError(f"{name} uses a value that is nested too deeply. Build it inside the function.") from None
    source = f"{HEADING} {digest}. It uses: {', '.join(sorted(walk.names))}."
    return own_code.Version(source, module_hashes(walk.module_names()))


def with_assigned(version: own_code.Version, values: dict[tuple[str, str], Any]) -> own_code.Version:
    """The version, once these names of the user's modules have been given other values than their files give them."""
    if not values:
        return version
    names = ", ".join(sorted(map(".".join, values)))
    return version._replace(source=f"{version.source} Assigned: {names}, with the hash {_Walk(True).digest(values)}.")


def module_hashes(names: Iterable[str]) -> dict[str, str]:
    """A hash of the file of each of these modules that is the user's, and of the user's modules that they import."""
    return {name: _hash(text) for name, text in own_code.local_modules(names).items() if name != "__main__"}


def is_importable(value: Any) -> bool:
    """Whether it is a function or a class that another process can get from a module by its name."""
    if not callable(value):
        return False
    module = getattr(value, "__module__", None)
    name = getattr(value, "__qualname__", None)
    if not isinstance(name, str) or module == "__main__" or module not in sys.modules:
        return False
    found = sys.modules[module]
    for part in name.split("."):
        found = getattr(found, part, None)  # type: ignore[assignment]
    return found is value


class _Walk:
    """A visit to all that a function reaches. Pickled bytes would not do: they hold line numbers and sets' orders."""

    def __init__(self, in_workers: bool) -> None:
        self.names: set[str] = set()  # the globals and attributes that the user's code mentions
        self._modules: set[str] = set()
        self._in_workers = in_workers
        self._digests: dict[int, str] = {}  # by id
        self._kept: list[Any] = []  # so that no id is used twice

    def digest(self, value: Any) -> str:
        if type(value) in _PLAIN:
            return hex(value) if type(value) is int else repr(value)  # repr refuses a very long integer
        if id(value) not in self._digests:
            self._kept.append(value)
            self._digests[id(value)] = f"cycle to {type(value).__name__}"
            parts = [self.digest(part) for part in self._parts(value)]
            if isinstance(value, set | frozenset) or type(value) is dict:
                parts.sort()  # a dict too, since it may have been filled from a set
            self._digests[id(value)] = _hash(repr([type(value).__name__, parts]))
        return self._digests[id(value)]

    def module_names(self) -> Iterator[str]:
        """The modules that were met, and the submodules that the code reaches as their attributes."""
        waiting = list(self._modules)
        while waiting:
            module = waiting.pop()
            yield module
            waiting += [f"{module}.{name}" for name in self.names if f"{module}.{name}" in sys.modules]

    def _parts(self, value: Any) -> Iterable[Any]:
        """The values that this one is made of."""
        if type(value) in (list, tuple) or isinstance(value, set | frozenset):
            return value
        if type(value) is dict:
            return value.items()
        if isinstance(value, types.ModuleType):
            self._modules.add(value.__name__)
            return [value.__name__]
        if isinstance(value, types.CodeType):
            return self._code_parts(value)
        if is_importable(value):
            self._modules.add(value.__module__)
            if self._in_workers or not _is_users(vars(sys.modules[value.__module__])):
                return [value.__module__, value.__qualname__]
        if isinstance(value, types.FunctionType):
            return self._function_parts(value)
        if isinstance(value, type):
            return _class_parts(value)
        if _is_method_of_a_module(value):
            return [type(value.__self__), value.__name__]
        if isinstance(value, functools.cached_property):
            return [value.func]
        if callable(value) and "__wrapped__" in getattr(value, "__dict__", {}):  # as from functools.cache or jax.jit
            return [type(value), vars(value)]
        return _pickled_parts(value)

    def _function_parts(self, function: types.FunctionType) -> list[Any]:
        code = function.__code__
        captured = dict(zip(code.co_freevars, map(_contents, function.__closure__ or ()), strict=True))
        held = [captured, function.__defaults__, function.__kwdefaults__, vars(function)]
        if not _is_users(function.__globals__):  # a library's wrapper, which may have captured the user's function
            return [code.co_qualname, held]
        used = {}
        for inner in _with_nested(code):
            self._modules.update(_imports(inner, function.__globals__.get("__package__")))
            for instruction in dis.get_instructions(inner):
                name = instruction.argval
                if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and not name.startswith("__"):  # not __file__
                    used[name] = function.__globals__.get(name)
        return [code, held, used]

    def _code_parts(self, code: types.CodeType) -> list[Any]:
        """Its arguments and instructions. Places in it are counted in instructions, not in bytes or lines."""
        self.names.update(code.co_names)
        bytecode = dis.Bytecode(code)
        instructions = [one for one in bytecode if one.opname not in _FILLERS]
        offsets = [one.offset for one in instructions]
        steps = []
        for one in instructions:
            is_jump = one.opcode in dis.hasjrel
            argument = bisect.bisect_left(offsets, one.argval) if is_jump else one.argval
            steps.append((one.opname.replace("LOAD_METHOD", "LOAD_ATTR"), argument))
        handlers = [
            [bisect.bisect_left(offsets, offset) for offset in (entry.start, entry.end, entry.target)]
            for entry in bytecode.exception_entries  # type: ignore[attr-defined]
        ]
        return [inspect.getargs(code)._asdict(), steps, handlers]


def _is_users(module_globals: dict[str, Any]) -> bool:
    """Whether these are the globals of a notebook, a script or a local module."""
    name = module_globals.get("__name__")
    file = module_globals.get("__file__")
    if name == "__main__":
        return True
    return own_code.is_local(Path(file)) if file else name not in sys.builtin_module_names


def _is_method_of_a_module(value: Any) -> bool:
    """Whether it is like `random.choice`: a method of a library's hidden object, whose state differs by process."""
    if not inspect.isroutine(value) or not hasattr(value, "__self__"):
        return False
    module = sys.modules.get(type(value.__self__).__module__)
    return module is not None and getattr(module, value.__name__, None) is value and not _is_users(vars(module))


def _class_parts(cls: type) -> list[Any]:
    """Its name, bases and members. Most special members that are not methods are Python's own bookkeeping."""
    members = {
        name: member for name, member in vars(cls).items() if not name.startswith("__") or inspect.isroutine(member)
    }
    return [cls.__name__, cls.__bases__, members, vars(cls).get("__annotations__", {})]


def _pickled_parts(value: Any) -> list[Any]:
    """What pickle would rebuild the object from, or only its type if it cannot be pickled."""
    reducer = cloudpickle.Pickler.dispatch_table.get(type(value))
    try:
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:
        return [type(value)]
    if isinstance(reduced, str):  # the name of a global
        return [reduced]
    build, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    return [build, arguments, state, list(items or ()), dict(pairs or ())]


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    """The code, and that of the functions, classes and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)


def _imports(code: types.CodeType, package: str | None) -> Iterator[str]:
    """The names of the modules that the code's import statements may load."""
    constants = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            constants.append(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            dots, members = constants[-2:]  # the statement's two operands
            module = instruction.argval
            if dots and package:
                module = importlib.util.resolve_name("." * dots + module, package)
            yield module
            yield from (f"{module}.{member}" for member in members or ())


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has not been assigned yet
        return None


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
