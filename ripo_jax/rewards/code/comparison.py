"""Whether what a program printed or returned is what was expected. This runs outside the sandbox."""

import decimal
import json
import math
import re
from typing import Any

_LINE = re.compile(r"\S.*")
_INTEGER = re.compile(r"[+-]?[0-9]+")
_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]{1,3})?")
_WIDE = decimal.Context(Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN)  # a program may print millions of digits
_INTEGER_TOLERANCE = decimal.Decimal("1e-9")
_TOLERANCE = decimal.Decimal("1e-6")


def same_text(printed: bytes, expected: str) -> bool:
    """Line by line and word by word. Blank lines and the amount of space do not count."""
    text = printed.decode(errors="replace")
    words = len(expected.split())
    if len(text.split(maxsplit=words)) != words:  # first, since a flood of words takes 30 times its size in memory
        return False
    got = _LINE.findall(text)
    wanted = _LINE.findall(expected)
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
    got = line.split()
    wanted = expected.split()
    return len(got) == len(wanted) and all(map(_same_word, got, wanted))


def _same_word(got: str, wanted: str) -> bool:
    if got == wanted or not (_NUMBER.fullmatch(got) and _NUMBER.fullmatch(wanted)):
        return got == wanted
    if _INTEGER.fullmatch(wanted):  # 2.0 is 2, but 007 is not 7: digits are often a string
        return not _INTEGER.fullmatch(got) and _close_to_integer(decimal.Decimal(got), decimal.Decimal(wanted))
    return _close(decimal.Decimal(got), wanted)


def _same(got: Any, wanted: Any) -> bool:
    if isinstance(got, list) and isinstance(wanted, list):
        return len(got) == len(wanted) and all(map(_same, got, wanted))
    if isinstance(got, dict) and isinstance(wanted, dict):
        return got.keys() == wanted.keys() and all(_same(got[key], wanted[key]) for key in wanted)
    if isinstance(got, decimal.Decimal) or (isinstance(got, float) and math.isfinite(got)):
        if isinstance(wanted, float) and math.isfinite(wanted):
            return _close(decimal.Decimal(got), repr(wanted))
        if type(wanted) is int:  # and no bool
            return _close_to_integer(decimal.Decimal(got), decimal.Decimal(wanted))
    return got == wanted


def _close(got: decimal.Decimal, printed: str) -> bool:
    """The contests' rule: 1e-6, absolute or relative. A gold printed to five places or more may have been rounded."""
    with decimal.localcontext(_WIDE):
        wanted = decimal.Decimal(printed)
        places = 0 if "e" in printed.lower() else len(printed.partition(".")[2])
        rounding = decimal.Decimal("0.5").scaleb(-places) if places >= 5 else 0
        return abs(got - wanted) <= max(_TOLERANCE, _TOLERANCE * abs(wanted), rounding)


def _close_to_integer(got: decimal.Decimal, wanted: decimal.Decimal) -> bool:
    """Absolute only, since a relative tolerance would forgive the last digits of a large count."""
    with decimal.localcontext(_WIDE):
        return abs(got - wanted) <= _INTEGER_TOLERANCE
