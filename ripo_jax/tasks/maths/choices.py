"""Multiple choice: a capital letter, perhaps with the text of its option."""

import re
from typing import NamedTuple

from ripo_jax.tasks import notation

_LETTER = r"(?:\\text\{[A-Z]\}|[A-Z])"
_CHOICE = re.compile(
    rf"""(?i:(?:\\text\{{)?(?:option|choice)\}}?\ | [a-z]\ ?=\ ?)?
    (?P<label> \(\ ?{_LETTER}\ ?\)[.:]? | \[{_LETTER}\] | {_LETTER}\**(?:\)|[.:](?!{_LETTER}\.)|$)
      | {_LETTER}(?=\ (?:-\ |\()(?:\\text\{{)?[A-Za-z][a-z]{{2}}) )  # C - iron, or C (iron), but not C - r
    \**(?P<option>.*)""",
    re.VERBOSE,
)
_FORMULA = re.compile(r"[+*/^_=<>,;!]|\\(?:cdot|times)")  # (C)^2 is no option
_ROMAN_NUMERALS = re.compile(r"\bI\b(?=.{1,6}\bI[IV])")  # the first of "I and II"
_HEDGE = re.compile(
    r"""^(?:or|and)\b
    | (?<![\w\\])(?<!circ\ )(?<![\w}]\()[A-Z](?:\)|[.:]\ )  # another label, but not the X of f(X)
    | (?:^|[,;/&]|(?<![\w}])\(|\b(?i:or|and|maybe|perhaps|possibly|either|also|option|choice|but|not))\ ?
      (?![AI]\ (?!or\b|and\b|is\b)[a-z]{2})[A-Z](?![\w^(-])  # a letter, but not the A of "A dog"
    """,
    re.VERBOSE,
)


class Choice(NamedTuple):
    letter: str
    option: str  # may be empty


def read(text: str) -> Choice | None:
    """None also if the option's text names another letter, as `C) or D` does."""
    if not (choice := _labelled(text)) or _FORMULA.match(choice.option):
        return None
    return None if _HEDGE.search(_ROMAN_NUMERALS.sub("", notation.plain(choice.option))) else choice


def quoted_letter(answer: str, lines: list[str]) -> str:
    """The letter of an answer that quotes an option from the prompt's lines, even `D. Both A and B`. Else empty."""
    if not (choice := _labelled(notation.plain(answer))):
        return ""
    offered = {_labelled(notation.plain(notation.tidy(line))) for line in lines} - {None}
    return choice.letter if len(offered) > 1 and choice in offered else ""


def after_label(answer: str) -> str:
    """The 42 of `(C) 42`, for a gold that is the option's text. Empty if the answer has no such form."""
    choice = read(answer) if re.match(r"\([A-J]\) ", notation.plain(answer)) else None
    return choice.option if choice else ""


def _labelled(text: str) -> Choice | None:
    match = _CHOICE.fullmatch(text)
    return Choice(notation.plain(match["label"]).strip("([ )].:*"), match["option"].strip()) if match else None
