"""Whether what a program printed or returned is what was expected. This runs outside the sandbox."""

import decimal
import json
import math
import re
from typing import Any

_LINE = re.compile(r"\S.*")
_INTEGER = re.compile(r"[+-]?[0-9]+")
_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]{1,3})?")


def same_text(printed: bytes, expected: str) -> bool:
    """Line by line and word by word. Blank lines and the amount of space do not count."""
    text, words = printed.decode(errors="replace"), len(expected.split())
    if len(text.split(maxsplit=words)) != words:  # first, since a flood of words takes 30 times its size in memory
        return False
    got, wanted = _LINE.findall(text), _LINE.findall(expected)
    return len(got) == len(wanted) and all(a == b or _same_line(a, b) for a, b in zip(got, wanted, strict=True))


def same_result(printed: bytes, expected: Any) -> bool:
    """`printed` is the result as JSON. APPS wraps some expected results in a list of one."""
    if printed.count(b",") > _most_commas(expected):  # first, since a flood of items takes 50 times its size in memory
        return False
    try:
        result = json.loads(printed, parse_int=decimal.Decimal)  # exact, and quick at any length
    except (ValueError, RecursionError):
        return False
    return _same(result, expected) or (isinstance(expected, list) and len(expected) == 1 and _same(result, expected[0]))


def _most_commas(value: Any) -> int:
    if isinstance(value, dict):
        return _most_commas([*value, *value.values()])
    if isinstance(value, list):
        return len(value) + sum(map(_most_commas, value))
    return value.count(",") if isinstance(value, str) else 0


def _same_line(line: str, expected: str) -> bool:
    got, wanted = line.split(), expected.split()
    return len(got) == len(wanted) and all(map(_same_word, got, wanted))


def _same_word(got: str, wanted: str) -> bool:
    if got == wanted or not (_NUMBER.fullmatch(got) and _NUMBER.fullmatch(wanted)):
        return got == wanted
    if _INTEGER.fullmatch(wanted):  # 2.0 is 2, but 007 is not 7: digits are often a string
        return not _INTEGER.fullmatch(got) and decimal.Decimal(got) == decimal.Decimal(wanted)
    return _close(float(got), float(wanted))


def _same(got: Any, wanted: Any) -> bool:
    if isinstance(got, list) and isinstance(wanted, list):
        return len(got) == len(wanted) and all(map(_same, got, wanted))
    if isinstance(got, dict) and isinstance(wanted, dict):
        return got.keys() == wanted.keys() and all(_same(got[key], wanted[key]) for key in wanted)
    if isinstance(got, float | decimal.Decimal) and isinstance(wanted, float) and math.isfinite(wanted):
        return _close(float(got), wanted)
    return got == wanted


def _close(got: float, wanted: float) -> bool:
    """NumPy's `allclose`, at its defaults."""
    return math.isfinite(wanted) and abs(got - wanted) <= 1e-8 + 1e-5 * abs(wanted)
