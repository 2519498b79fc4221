"""Finds the one final answer of a response. Every search here takes time in proportion to the response's length."""

import itertools
import re

from ripo_jax.tasks import notation
from ripo_jax.tasks.problem import AnswerFormat

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_MARKER = re.compile(r"(?i)\banswer[ *]*[:：][ *]*")
_TEXT_MARKER = re.compile(r"(?i)\\text\w*\{\s*(?:final )?answer\s*:\s*\}")
_DISPLAY_OR_LINE = re.compile(r"\s*(?:\\\[(.*?)\\\]|\$\$(.*?)\$\$|([^\n]*))", re.DOTALL)
_FILLER = re.compile(r"\\(?:text\w*|q?quad|[() ,;])|[ ${}*]")
_OR = re.compile(r"(?i),?(?:or(?:maybe|perhaps|possibly|else)?|或者?)")
_SECOND_VALUE = re.compile(r"\bor\b|\d[$ ]*(?:,|and)[$ ]*\\boxed|\}[$ ]*(?:,|and)[a-z$ ]{0,12}-?\d")

_SEPARATOR = re.compile(rf"{notation.THOUSANDS_SEPARATOR}|,")
_SPACE = r"(?:[ ~]|\\[ ,;]){0,3}"
_ARGUMENT = r"\{(?:[^{}]|\{[^{}]{0,20}\}){1,20}\}"
_POWER = r"(?: \^-?\d+ | \^\{-?[\d./]+\} | [⁰¹²³⁴-⁹⁻]+ )"
_NUMERAL = rf"""(?: \d{{1,3}} (?:(?:{_SEPARATOR.pattern})\d{{3}})+ (?!\d) | \d+ | (?<![\w.])(?=\.\d) )
    (?: \.\d*\\overline\{{\d+\}} | \.\d+ )? (?: [eE][+-]?\d+ )?"""
_FACTOR = rf"""(?: \\[dt]?frac (?:{_ARGUMENT}{_ARGUMENT} | \d\d) | [{notation.VULGAR_FRACTIONS}]
    | (?:\\sqrt(?:\[\d\])?|√) (?:{_ARGUMENT} | \d+ | \(\d+\)) )"""
_NUMBER = re.compile(
    rf"""[\^_] (?:{_ARGUMENT} | -?\d+)  # of a unit or a variable, and so no number
    | (?P<number>
        \d{{4}}-\d\d-\d\d(?!\d)
      | (?:(?<![\w)}}])-(?:\\?\$|[€£¥])?)?  # a sign, but not the dash of 3-7
        (?: (?:\d{{1,9}}\ (?=\d{{1,9}}/\d))? {_NUMERAL} | {_FACTOR} )
        (?: [/:]{_NUMERAL} | /?{_SPACE}{_FACTOR} | {_SPACE}(?:\\pi(?![a-z])|π) | {_POWER} | _\d+ | _\{{\d+\}}
          | {_SPACE}(?:\\times|\\cdot|[×x*]){_SPACE}10{_POWER} ){{0,8}}
        (?: \ ?\\?% | \ (?:thousand|[mb]illion|trillion)\b | \ ?(?i:[ap]\.?m)\b )? )""",
    re.VERBOSE,
)


def final_answer(text: str, answer_format: AnswerFormat) -> str:
    """The last box, what follows the last `Answer:`, or the last number. Empty if there is none."""
    text = text.translate(notation.DASHES)
    return {"boxed": _last_box, "answer_line": _answer_line, "last_number": _last_number}[answer_format](text)


def _last_box(text: str) -> str:
    """With the boxes beside it, if only `or`, `and` or a comma parts them: together they are one list, or a hedge."""
    boxes = list(_BOX.finditer(text))
    end = _closing(text, boxes[-1].end(), len(text)) if boxes else None
    if end is None or not (last := text[boxes[-1].end() : end].strip()):
        return ""
    parts = [last]
    for later, box in itertools.pairwise(reversed(boxes)):
        if (end := _closing(text, box.end(), later.start())) is None:
            break
        gap = _FILLER.sub("", text[end + 1 : later.start()])
        if not (_OR.fullmatch(gap) or gap in ("", ",", ";", "/", "and", ",and")):
            break
        if (content := text[box.end() : end].strip()) not in ("", last):
            parts += [" or " if _OR.fullmatch(gap) else ", ", content]
    return _TEXT_MARKER.sub("", "".join(reversed(parts))).strip()


def _answer_line(text: str) -> str:
    ends = [match.end() for match in _MARKER.finditer(text)]
    if not ends or not (match := _DISPLAY_OR_LINE.match(text, ends[-1])):
        return ""
    line = "".join(match.groups("")).partition("<|")[0]  # a base model may write a chat token that is no stop token
    if _closing(line + "}", 0, len(line) + 1) != len(line):  # a box is left open, or the marker is inside one
        return _last_box(line if _BOX.search(line) else text)
    whole = line + text[match.end() :].partition("\n")[0].partition("<|")[0]  # a formula may not end the line
    box = _last_box(line)
    if _SECOND_VALUE.search(whole.replace(f"{{{box}}}", "{}")):  # what stands outside the box is part of a hedge
        line = whole
    elif _BOX.search(line):
        return box
    line = line.strip()
    return line if line.endswith("...") else line.rstrip(" .。*")


def _last_number(text: str) -> str:
    """All of it: the 2 of 3√2 or the 30 of 7:30 is not a number by itself, nor is the 4 of `3 or 4`."""
    numbers = [match for match in _NUMBER.finditer(text) if match["number"] and any(map(str.isnumeric, match[0]))]
    if not numbers:
        return ""
    last, boxes = numbers[-1], list(_BOX.finditer(text))
    if boxes and boxes[-1].end() <= last.start() < (_closing(text, boxes[-1].end(), len(text)) or 0):
        return _last_box(text)
    hedged = len(numbers) > 1 and _OR.fullmatch(_FILLER.sub("", text[numbers[-2].end() : last.start()]))
    return " or ".join(_bare(number[0]) for number in numbers[-2 if hedged else -1 :])


def _bare(number: str) -> str:
    return re.sub(rf"(?<=\d)(?:{_SEPARATOR.pattern})(?=\d)|\\?\$|[€£¥]", "", number)


def _closing(text: str, start: int, stop: int) -> int | None:
    """Where the brace that is open at `start` closes, if that is before `stop`."""
    depth = 1
    for brace in _BRACE.finditer(text, start, stop):
        depth += {"{": 1, "}": -1}.get(brace.group(), 0)
        if depth == 0:
            return brace.start()
    return None
