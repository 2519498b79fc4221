"""Finds the one final answer of a response."""

import re

from ripo_jax.tasks.problem import AnswerFormat

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_MARKER = re.compile(r"(?i)\banswer[ *]*[:：][ *]*")
_TEXT_MARKER = re.compile(r"(?i)\\text\w*\{\s*(?:final )?answer\s*:\s*\}")
_DISPLAY_OR_LINE = re.compile(r"\s*(?:\\\[(.*?)\\\]|\$\$(.*?)\$\$|([^\n]*))", re.DOTALL)
_NUMBER = re.compile(
    r"""(?:(?<![\w)])-\\?\$?)?  # a sign, but not the dash of 3-7
    (?: \\[dt]?frac\{-?\d+\}\{\d+\}
      | (?: \d{1,3}(?:,\d{3})+(?!\d) | \d+ | (?<![\w.])(?=\.\d) ) (?:\.\d+)? (?: /\d+ | \^\d+ | \^\{-?\d+\} )? )""",
    re.VERBOSE,
)


def final_answer(text: str, answer_format: AnswerFormat) -> str:
    """The last box, what follows the last `Answer:`, or the last number. Empty if there is none."""
    text = text.replace("−", "-")
    if answer_format == "boxed":
        return _last_box(text)
    if answer_format == "last_number":
        return re.sub(r",|\\?\$", "", "".join(_NUMBER.findall(text)[-1:]))
    ends = [match.end() for match in _MARKER.finditer(text)]
    if not ends or not (match := _DISPLAY_OR_LINE.match(text, ends[-1])):
        return ""
    line = "".join(match.groups("")).partition("<|")[0]  # a base model may write a chat token that is no stop token
    if _BOX.search(line):
        return _last_box(line)
    if not _balanced(line):  # the marker is inside the box
        return _TEXT_MARKER.sub("", _last_box(text)).strip()
    return line.strip().rstrip(" .。*")


def _balanced(latex: str) -> bool:
    return _closing(latex + "}", 0) == len(latex)


def _last_box(text: str) -> str:
    starts = [match.end() for match in _BOX.finditer(text)]
    end = _closing(text, starts[-1]) if starts else None
    return "" if end is None else text[starts[-1] : end].strip()


def _closing(text: str, start: int) -> int | None:
    """Where the brace that is open at `start` closes."""
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace.group(), 0)
        if depth == 0:
            return brace.start()
    return None
