"""Numerals in a base, such as 52_8. The digits and the base are the answer, and not the number that they spell."""

import re
from typing import NamedTuple

from ripo_jax.rewards import notation

_NAMES = "two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_BASES = {name: base for base, name in enumerate(_NAMES.split(), 2)} | {str(base): base for base in range(2, 37)}
_BASES |= {"0b": 2, "0o": 8, "0x": 16}
_DIGITS = r"\(?(?P<digits>-?[0-9A-Za-z]+(?:\.[0-9A-Za-z]+)?)\)?"
_FORMS = [
    re.compile(rf"{_DIGITS} ?_ ?\{{? ?\(?(?P<base>\w+)\)? ?\}}?"),
    re.compile(rf"{_DIGITS} \(?(?:in )?base[ -](?P<base>\w+)\)?"),
    re.compile(r"(?P<base>0[box])(?P<digits>[0-9A-Fa-f]+)"),
]


class Numeral(NamedTuple):
    """A whole number as it is written in some base."""

    digits: str
    base: int


def read(text: str) -> Numeral | None:
    if re.fullmatch(r"(?:-?\d*[a-z]+|-?[A-Z])_.*", text := notation.plain(text)):  # an index: 2a_{12}, B_{16}
        return None
    return _read(text)


def equal(gold: Numeral, answer: str) -> bool:
    """The base may be left out, as a unit may: the question has named it."""
    text = notation.plain(answer)
    return gold == (_read(text) or Numeral(text.upper(), gold.base))


def _read(text: str) -> Numeral | None:
    for form in _FORMS:
        if (match := form.fullmatch(text)) and (base := _BASES.get(match["base"])):
            digits = match["digits"].upper()
            return Numeral(digits, base) if all(int(digit, 36) < base for digit in digits if digit.isalnum()) else None
    return None
