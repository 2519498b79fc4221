"""A user's own objective: one function, in their file or passed as a value."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ripo_jax.core import function_version, own_code
from ripo_jax.core.errors import UserError, blamed_on
from ripo_jax.objectives.base import DynamicSampling, Metrics, Objective
from ripo_jax.objectives.batch import Batch

_NUMERIC = (int, float, np.number, np.ndarray, jax.Array)
# What a parameter may be set to, by the type of its default.
_TYPES = {
    bool: bool,
    int: int | float | None,
    float: float | None,
    str: str,
    type(None): int | float | bool | None | str,  # in this order, so that a flag can say none
}


@dataclasses.dataclass(frozen=True)
class Own(Objective):
    """A user's objective: `function(logp, batch, parameter=default, ...)`, which returns a loss and perhaps metrics.

    With a parameter `state`, whose default is the initial state, it returns a loss, metrics and the next state.
    The function's attributes `needs_reference` and `separable` stand for those of an `Objective`.

    Each load makes a subclass, so it never equals an earlier one, whose globals `jax.jit` may have compiled in.
    """

    _name: ClassVar[str]  # as in the config
    _path: ClassVar[Path]  # the file or the notebook's cell, for messages
    _function: ClassVar[Callable[..., Any]]
    _keys: ClassVar[tuple[str, ...]]
    _initial: ClassVar[Any]
    _version: ClassVar[own_code.Version]

    def _evaluate(self, logp: jax.Array, batch: Batch) -> tuple[jax.Array, Metrics, Any]:
        arguments = {key: getattr(self, key) for key in self._keys}
        if self._initial is not None:
            arguments["state"] = self.initial_state(0) if batch.state is None else batch.state
        hint = "" if self.needs_reference else "If it reads batch.ref_logp, set needs_reference = True on the function."
        imports = contextlib.nullcontext() if own_code.is_given(self._name) else own_code.beside(self._path)
        with blamed_on(self._path, hint if "ref_logp" in self._version.source else ""), imports:
            result = type(self)._function(logp, batch, **arguments)
        results: list[Any] = list(result) if isinstance(result, tuple) else [result]
        results += [None, None]
        loss, metrics, state = results[:3]
        if getattr(loss, "shape", None) != () or not isinstance(metrics, dict | None):
            raise UserError(
                f"{self._path}: the objective must return a scalar loss, and then perhaps a dict of metrics."
            )
        if _layout(state) != _layout(arguments.get("state")):
            raise UserError(
                f"{self._path}: the objective's third result is its next state, and must be like the default of its "
                f"parameter `state`: {_layout(arguments.get('state'))}, not {_layout(state)}."
            )
        for name, value in (metrics or {}).items():
            if not isinstance(value, _NUMERIC):
                raise UserError(f"{self._path}: the metric {name} must be a number or an array.")
        return loss, {name: jnp.asarray(value) for name, value in (metrics or {}).items()}, state

    def loss(self, logp: jax.Array, batch: Batch) -> tuple[jax.Array, Metrics]:
        return self._evaluate(logp, batch)[:2]

    def initial_state(self, problems: int) -> Any:
        return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), self._initial)

    def next_state(self, logp: jax.Array, batch: Batch) -> Any:
        return self._evaluate(*self.inputs(logp, batch))[2]

    @property
    def separable(self) -> bool:
        return _flag(type(self)._function, "separable")

    @property
    def needs_reference(self) -> bool:
        return _flag(type(self)._function, "needs_reference")


def load(name: str) -> Own:
    """The objective `file.py:function`, with the function's parameters as its own."""
    if own_code.is_given(name):
        raise own_code.not_at_hand("objective.name", name)
    file, _, function_name = name.rpartition(":")
    path = Path(file).expanduser()
    if not path.is_file():
        raise UserError(f"The objective is {name}, but there is no file {file}.")
    with blamed_on(path), own_code.beside(path):
        found, version = own_code.run(path)
    if not callable(function := found.get(function_name)):
        raise UserError(f"{file} defines no function {function_name}.")
    return _objective(name, path, function, version)


def from_function(function: Callable[..., Any]) -> Own:
    """The objective of a function that was passed as a value, with the function's parameters as its own."""
    name = own_code.name_of(function)
    path = _file_of(function) or Path(name)
    try:
        inspect.signature(function).bind_partial("logp", "batch")
    except (TypeError, ValueError):
        raise UserError(f"{name}: an objective must be a function that takes (logp, batch).") from None
    return _objective(name, path, function, function_version.of(function, in_workers=False))


def _objective(name: str, path: Path, function: Callable[..., Any], version: own_code.Version) -> Own:
    """An instance of a new subclass of `Own`, which has a field for each of the function's parameters."""
    defaults = _defaults(function)
    for key, default in defaults.items():
        if default is inspect.Parameter.empty or (type(default) not in _TYPES and key != "state"):
            raise UserError(f"{name}: the parameter {key} needs a default that is a number, text, a bool or None.")
        if key == "name" or hasattr(Own, key) or hasattr(DynamicSampling, key):
            raise UserError(f"{name}: the parameter {key} has a name that every objective uses. Rename it.")
    initial = defaults.pop("state", None)
    for leaf in jax.tree.leaves(initial):
        if not isinstance(leaf, _NUMERIC) or jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key):
            raise UserError(f"{name}: state must hold numbers and arrays of them. For random draws there is batch.key.")
    fields = [(key, _TYPES[type(default)], default) for key, default in defaults.items()]
    namespace = {
        "_name": name,
        "_path": path,
        "_function": function,
        "_keys": tuple(defaults),
        "_initial": initial,
        "_version": version,
    }
    return dataclasses.make_dataclass("Own", fields, bases=(Own,), namespace=namespace, frozen=True)()


def version_of(objective: Objective) -> own_code.Version | None:
    """The version of the code that a user's objective was loaded from, or None for a built-in one."""
    return objective._version if isinstance(objective, Own) else None


def name_of(objective: Own) -> str:
    """The name that a user's objective has in the config."""
    return objective._name


def _defaults(function: Callable[..., Any]) -> dict[str, Any]:
    """The parameters after `logp` and `batch`, less those that a partial has bound to what no config can hold."""
    parameters = list(inspect.signature(function).parameters.values())[2:]
    bound = function.keywords if isinstance(function, functools.partial) else {}
    fixed = {key for key, value in bound.items() if type(value) not in _TYPES and key != "state"}
    return {parameter.name: parameter.default for parameter in parameters if parameter.name not in fixed}


def _flag(function: Callable[..., Any], name: str) -> bool:
    """An attribute of the function, or of the function inside a partial."""
    while isinstance(function, functools.partial) and not hasattr(function, name):
        function = function.func
    return getattr(function, name, False)


def _file_of(function: Any) -> Path | None:
    """Where the code of a function, a method, a partial or a callable instance was written."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return _file_of(function.func)
    if callable(function) and not inspect.isroutine(function):
        function = inspect.unwrap(type(function).__call__)
    code = getattr(function, "__code__", None)
    return Path(code.co_filename) if code else None


def _layout(state: Any) -> Any:
    """The state with each array's type and shape in its place, as text."""
    return jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(jnp.shape(x))}", state)
