"""Finds a row's columns by name, however the name is typed, and reads their cells as text."""

import ast
import contextlib
import decimal
import functools
import json
import math
import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from ripo_jax.core.errors import UserError

Columns = dict[str, Any]
_BETWEEN_TEXTS = re.compile(r"""(?<=[^\s,:\[{]['"])\s+(?=['"])""")  # NumPy writes no commas, and Python would join them
_NESTED = re.compile(r"""\s*(?:\[\s*["'{]|\[\s*\]\s*$|\{\s*["'])""")


@functools.lru_cache(maxsize=1024)
def fold(name: str) -> str:
    """A column's name in one spelling: `Final Answer` is `final_answer`."""
    return "_".join(name.lower().replace("-", " ").split())


def find(columns: Columns, names: Iterable[str]) -> tuple[str | None, Any]:
    """The first of `names` that is there, and its value. A dot reaches into a nested column."""
    keys = {fold(key): key for key in columns}
    for name in names:
        key = name if name in columns else keys.get(fold(name))
        if key:
            return key, columns[key]
        outer, dot, inner = name.partition(".")
        nested = get(columns, outer) if dot else None
        if isinstance(nested, dict):
            inner_key, value = find(nested, [inner])
            if inner_key:
                return name, value
    return None, None


def get(columns: Columns, *names: str) -> Any:
    return find(columns, names)[1]


def require(columns: Columns, names: Sequence[str], setting: str = "") -> tuple[str, Any]:
    key, value = find(columns, names)
    if key is None:
        hint = f"\n--config.{setting}=NAME names another." if setting else ""
        raise UserError(f"no column named {' or '.join(names)}. It has: {', '.join(columns)[:300] or 'none'}.{hint}")
    return key, value


def decoded(value: Any) -> Any:
    """A list of texts or an object that was stored as text, in JSON or as pandas writes it. `[2, 7]` stays text."""
    if not (isinstance(value, str) and _NESTED.match(value)):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        with warnings.catch_warnings(action="ignore"):  # of a backslash that escapes nothing
            found = ast.literal_eval(_BETWEEN_TEXTS.sub(", ", value.strip()))
        if isinstance(found, list | dict):
            return found
    return value


def text(value: Any) -> str:
    """A cell as trimmed text. A missing one is empty."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float):  # 142.0 is 142, and 1e-07 is written out: in LaTeX that e is Euler's number
        return format(decimal.Decimal(repr(value)).normalize(), "f")
    if isinstance(value, dict | list):
        return json.dumps(value, default=str)
    return (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()
