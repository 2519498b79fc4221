"""Multiple choice: a capital letter, perhaps with the text of its option."""

import re
from typing import NamedTuple

from ripo_jax.tasks import notation

_LETTER = r"(?:\\text\{[A-Z]\}|[A-Z])"
_CHOICE = re.compile(
    rf"""(?i:(?:\\text\{{)?(?:option|choice)\}}?\ | [a-z]\ ?=\ ?)?
    (?P<label> \(\ ?{_LETTER}\ ?\)[.:]? | \[{_LETTER}\] | {_LETTER}(?:\)|[.:](?!{_LETTER}\.)|$)
      | {_LETTER}(?=\ (?:-\ |\()(?:\\text\{{)?[A-Za-z][a-z]{{2}}) )  # C - iron, or C (iron), but not C - r
    \**(?P<option>.*)""",
    re.VERBOSE,
)
_FORMULA = re.compile(r"[+*/^_=<>,;!]|\\(?:cdot|times)")  # (C)^2 is no option
_HEDGE = re.compile(
    r"""^(?:or|and/or|and)\ (?:[a-z]\b|maybe|also)
    | (?<![\w\\])(?<!\d\ )(?<!circ\ )(?<![\w}]\()[A-Z](?:\)|[.:]\ )  # another label, but not the N of 5 N
    | (?:^|[,;/&(]|\b(?i:or|and|maybe|perhaps|possibly|either|also|option|choice|but|not))\ ?
      (?![AI]\ (?!or\b|and\b|is\b)[a-z]{2})(?!I\b(?:,|$))[A-Z](?![\w^(-])  # a letter, but not the A of "A dog"
    """,
    re.VERBOSE,
)


class Choice(NamedTuple):
    letter: str
    option: str  # may be empty


def read(text: str) -> Choice | None:
    """None also if the option's text names another letter, as `C) or D` does."""
    if not (match := _CHOICE.fullmatch(text)):
        return None
    letter, option = notation.plain(match["label"]).strip("([ )].:"), match["option"].strip()
    if _FORMULA.match(option) or _HEDGE.search(notation.plain(option)):
        return None
    return Choice(letter, option)


def after_label(answer: str) -> str:
    """The 42 of `(C) 42`, for a gold that is the option's text. Empty if the answer has no such form."""
    choice = read(answer) if re.match(r"\([A-J]\) ", notation.plain(answer)) else None
    return choice.option if choice else ""
