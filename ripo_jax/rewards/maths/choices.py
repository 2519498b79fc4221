"""Multiple choice: a letter, perhaps with the text of its option, and the options that a prompt lists."""

import re
import string
from typing import NamedTuple

from ripo_jax.rewards import notation

Options = dict[str, list[str]]  # for each capital letter, the ways to read its option

_LETTER = r"(?:\\text\{[A-Z]\}|[A-Z])"
_CHOICE = re.compile(
    rf"""(?i:(?:\\text\{{)?(?:option|choice)\}}?\ | [a-z]\ ?=\ ?)?
    (?P<label> \(\ ?{_LETTER}\ ?\)[.:]? | \[{_LETTER}\] | {_LETTER}\**(?:\)|[.:](?!{_LETTER}\.)|$)
      | {_LETTER}(?=\ (?:-\ |\()(?:\\text\{{)?[A-Za-z][a-z]{{2}}) )  # C - iron, or C (iron), but not C - r
    \**(?P<option>.*)""",
    re.VERBOSE,
)
_SMALL_LABEL = re.compile(r"^(\(?(?:\\text\{)?)([a-z])(?=\}?(?:[).:]|$))")
_LISTED = re.compile(
    r"(?:^|(?<= ))\**(?:\((?:\\text\{)?([A-Za-z])\}?\)|(?:\\text\{)?([A-Za-z])\}?(?:\)|[.:](?!\w\.)))\**"
)
_NEXT_SENTENCE = re.compile(r"\.? (?=[A-Z][a-z']+ \S+ \S)")
_FORMULA = re.compile(r"[+*/^_=<>,;!]|\\(?:cdot|times)")  # (C)^2 is no option
_SECOND_LABEL = re.compile(r"^(?:or|and)\b|^\W*[A-Z]\b(?! [a-z]{2})|(?:^| )\(?[A-J](?:\)|[.:] )")
_REMARK = re.compile(
    r"""(?ix) ^\W*(?:or|and|is|was|seems|looks|fails|would|could|might|cannot|\w+n't)\b(?!\ (?:the\ )?(?:correct|right))
    | \b(?:wrong|incorrect|maybe|perhaps|actually|wait)\b"""
)
_NO_LABELS = re.compile(
    r"""(?:^A|\ba)\ (?!(?:or|and|is|was|too|also|then|instead|seems|looks)\b)(?=[a-z]{2})  # the article
    | \bI\b(?=.{1,6}\bI[IV]|\ only) | \bIII?\b  # Roman numerals
    | \b(?:be|ace)\b | \\circ\ [CF]\b | \d\ [gh]\b | '[a-z] | \\[a-zA-Z]+  # words, units and commands
    | [a-z]\((?:\w|\w, ?\w)\) | [a-z](?=\ ?[-+=^_<>]) | [-+=^_<>{\d][a-z]\b | [-+=<>]\ [a-z]\b  # variables""",
    re.VERBOSE,
)
_LABELS = re.compile(r"(?<![A-Za-z])(?:[A-J]+|[a-j]|(?=[a-e]{2})a?b?c?d?e?)(?![A-Za-z])")


class Choice(NamedTuple):
    """One option of a multiple-choice question."""

    letter: str
    option: str  # may be empty


def read(text: str) -> Choice | None:
    """A label and all that follows it, whatever that says."""
    match = _CHOICE.fullmatch(text)
    return Choice(notation.plain(match["label"]).strip("([ )].:*"), match["option"].strip()) if match else None


def read_gold(text: str) -> Choice | None:
    """None also for a formula or a list that begins like a choice, such as `A:B`."""
    choice = read(text)
    is_other = choice and (_FORMULA.match(choice.option) or _SECOND_LABEL.search(notation.plain(choice.option)))
    return None if is_other else choice


def is_firm(choice: Choice) -> bool:
    """Whether the text could be an option: it has no letter that could be another label, and is no remark."""
    text = notation.plain(choice.option)
    labels = {label.upper() for label in _LABELS.findall(_NO_LABELS.sub(" ", text))}
    is_letter = len(text.strip("() ")) == 1 and text.strip("() ").isupper()
    return not (_FORMULA.match(text) or _REMARK.search(text) or is_letter) and labels <= {choice.letter}


def after_label(answer: str) -> str:
    """The 42 of `(C) 42` or `C. 42`, for a gold that is the option's text. Empty for others, such as `E. coli`."""
    choice = read(answer) if re.match(r"(?:\(?[A-J]\) |[A-J]\. (?![^\W\d]))", notation.plain(answer)) else None
    return choice.option if choice and not _SECOND_LABEL.search(notation.plain(choice.option)) else ""


def with_capital(text: str, options: Options) -> str:
    """`(c)` as `(C)`, unless that letter is itself the text of an option."""
    if not (match := _SMALL_LABEL.match(text)) or match[2].upper() not in options:
        return text
    if any(notation.plain(option).lower() == match[2] for readings in options.values() for option in readings):
        return text
    return match[1] + match[2].upper() + text[match.end() :]


def several(text: str, options: Options) -> list[str]:
    """The letters of `A, C`, `A and C` or `AC`. Empty if the text has anything but letters of options."""
    letters = [*re.sub(r"\band\b|[ ,;()]", "", notation.plain(text))]
    return letters if {*letters} <= options.keys() else []


def listed(lines: list[str]) -> Options:
    """The last run of options from A on. They stand on lines of their own, or failing that within one line."""
    lines = [notation.tidy(line) for line in lines if re.search(r"\b[A-Za-z]\}?[).:]", line)]
    inline = [(line, [*_LISTED.finditer(line)]) for line in lines]
    options = _run([(line, labels[:1]) for line, labels in inline if labels and labels[0].start() == 0])
    if not options and len(options := _run(inline)) < 4:  # fewer may be prose, such as "from A. Then to B."
        options = _run([(line, [one for one in labels if _is_plain_label(one)]) for line, labels in inline])
    if not all(readings[0] for readings in options.values()):
        return {}
    if options:  # an instruction may follow the last one on its line
        last = options[max(options)]
        last += [last[0][: end.start()] for end in _NEXT_SENTENCE.finditer(last[0])][:5]
    return options


def _is_plain_label(label: re.Match[str]) -> bool:
    return (label[1] or label[2]).isupper() and ")" in label[0]


def _run(lines: list[tuple[str, list[re.Match[str]]]]) -> Options:
    found: Options = {}
    run: list[list[str]] = []
    for line, labels in lines:
        start = None  # of the option that is open on this line
        for label in labels:
            place = string.ascii_lowercase.index((label[1] or label[2]).lower())
            if place not in (0, len(run)):
                continue
            if start is not None:
                run[-1][0] = line[start : label.start()].strip(" ,;")
            start = label.end()
            run = [*run[:place], [line[start:].strip()]]
            if len(run) > 1:
                found = dict(zip(string.ascii_uppercase, run, strict=False))
    return found
