"""What can be wrong with a row that reads: a gold that no answer could match, or text that a program has altered."""

import re
from collections.abc import Iterable
from typing import Any

EMPTY = "an empty answer"
NO_TESTS = "no usable tests"
PLACEHOLDER = "a placeholder or a spreadsheet's error for an answer"
PROSE = "prose for an answer, with no final answer to find"
SEVERAL = "a solution whose boxes hold no single final answer"
NO_OPTION = "an answer that names none of the options"
ALTERNATIVES = "a list as text for an answer, any one item of which counts as right"
DAMAGED_GOLD = "an answer in which a backslash of LaTeX became a control character"
DAMAGED_PROMPT = "a prompt in which a backslash of LaTeX became a control character"
DECIMAL_COMMA = "an answer that may have a decimal comma"
SPREADSHEET = "an answer that a spreadsheet may have made into a date, or rounded"

_CELL_ERROR = re.compile(r"#(?:N/A|NV|[A-Z]+(?:/0)?[!?])|#{3,}|Err:\d{3}|NaN|nan|<NA>")
_PLACEHOLDER = re.compile(
    r"NA|(?i:proof|not ?found|n/a|null|todo|tbd|see (?:above|below|solution))|[-–—?.]+|(?:证明)?(?:略|见解析)。?"
)
_MATHS = re.compile(r"\$[^$]{1,500}\$|\\[a-zA-Z]+")
_WORD = re.compile(r"[^\W\d_]{2,}")
_JOINING_WORD = re.compile(r"the|is|are|was|it|we|so|then|thus|hence|therefore|since|that|this|to|of|by|with|see")
_HAN = re.compile("[\u4e00-\u9fff]")
_LOST_BACKSLASH = re.compile(
    r"\x08[a-z]{2}|\f(?:rac|orall|box|lat)|\a(?:lpha|ngle|pprox|rc)|\v(?:ec|ar(?:phi|eps|noth)|dots)"
    r"|\t(?:imes\b|imes\d|ext(?:bf|it)?\{|heta\b|frac|riangle|an[({^\\])|\r(?:ight[^a-z]|ightarrow|ho\b|angle)"
    r"|\neq[ \d]|(?:\A|(?<=\A\$))(?:\n(?:u|eg|abla)|\t(?:au|an))\b"
)
_DECIMAL_COMMA = re.compile(r"[-−]?(?:\d+|\d{1,3}(?:[. ]\d{3})+),\d+(?:E[+-]\d+)? ?[%€]?")
_THOUSANDS = re.compile(r"[-−]?[1-9]\d{0,2},\d{3} ?[%€]?")
_MONTH = "(?:jan|feb|m[aä]r|mrz|apr|ma[yi]|jun|jul|aug|sep|o[ck]t|nov|de[cz])"
_ALTERED = re.compile(rf"(?i:\d\d?(?:-|\. ){_MONTH}(?:-\d+)?|{_MONTH}[- ]\d\d)|\d[.,]\d+E\+\d\d|[\d-]{{10}} 00:00:00")


def unwinnable(gold: str, prompt: str, is_solution: bool) -> str | None:
    """The reason why no answer could match a gold, if there is one.

    `is_solution` says that it came from a worked solution or a reply, where a few words are prose already.
    """
    bare = re.sub(r"^\\text\{(.*)\}$", r"\1", gold.strip("$"))
    if is_cell_error(gold) or _PLACEHOLDER.fullmatch(bare.rstrip(".") or bare):
        return PLACEHOLDER
    if "\\boxed" in gold:
        return SEVERAL
    return PROSE if _is_prose(gold, prompt, is_solution) else None


def is_cell_error(gold: str) -> bool:
    return bool(_CELL_ERROR.fullmatch(gold))


def lost_backslash(value: Any) -> str | None:
    r"""The first command in it that was typed with one backslash in JSON, where the `\f` of `\frac` is a form feed."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return next(filter(None, map(lost_backslash, items)), None)
    found = _LOST_BACKSLASH.search(value) if isinstance(value, str) else None
    if not found:
        return None
    letter = "abtnvfr"[ord(found[0][0]) - ord("\a")]  # these escapes have consecutive codes
    following = value[found.start() + 1 :][:20]
    rest_of_command = re.split("[^a-z]", following)[0]
    return f"the \\{letter} of \\{letter}{rest_of_command}"


def doubt(golds: Iterable[str], origin: str) -> str | None:
    """The sign that a spreadsheet has altered a gold, if there is one.

    Where semicolons part the cells, commas are as a rule decimal, so there even 1,234 is in doubt.
    """
    if origin == "arrow":  # no spreadsheet writes that
        return None
    for gold in golds:
        if _DECIMAL_COMMA.fullmatch(gold) and (origin == "semicolons" or not _THOUSANDS.fullmatch(gold)):
            return DECIMAL_COMMA
        if _ALTERED.fullmatch(gold):
            return SPREADSHEET
    return None


def _is_prose(gold: str, prompt: str, is_solution: bool) -> bool:
    """Whether a gold is sentences, and not words from the prompt, as that of sorting or copying is."""
    if len(_HAN.findall(gold)) >= (8 if is_solution else 20):
        return gold not in prompt
    words = _WORD.findall(_MATHS.sub(" ", gold if is_solution else gold.partition(", where ")[0]).lower())
    is_joined = any(map(_JOINING_WORD.fullmatch, words))
    if is_solution:
        is_prose = len(words) >= 4 or (is_joined and (len(words) > 1 or "=" in gold))
    else:
        is_long = len(words) >= 8 and bool(re.search(r"^[A-Z]|[$,.]", gold))
        is_prose = is_joined and (is_long or (len(words) >= 2 and gold.endswith(".")))
    is_copied = set(words) <= set(_WORD.findall(prompt.lower())) and not (is_solution and re.search(r"[.=]", gold))
    return is_prose and not is_copied
