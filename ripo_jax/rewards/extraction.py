"""Finds the one final answer of a response. Every search here takes time in proportion to the response's length."""

import itertools
import re

from ripo_jax.core.problem import AnswerFormat
from ripo_jax.rewards import notation

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_MARKER = re.compile(r"(?i)\banswer[ *]*[:：][ *]*")
_TEXT_MARKER = re.compile(r"(?i)\\text\w*\{\s*(?:final )?answer\s*:\s*\}")
_DISPLAY_OR_LINE = re.compile(r"\s*(?:\\\[(.*?)\\\]|\$\$(.*?)\$\$|([^\n]*))", re.DOTALL)
_FILLER = re.compile(r"\\(?:text\w*|q?quad|[() ,;])|[ ${}*]")
_OR = re.compile(r"(?i),?(?:or(?:maybe|perhaps|possibly|else)?|或者?)")
_SECOND_VALUE = re.compile(r"\bor\b|\d[$ ]*(?:,|and)[$ ]*\\boxed|\}[$ ]*(?:,|and)[a-z$ ]{0,12}-?\d")
_DELIMITER = re.compile(r"(?<!\\)\$|\\[()\[\]]|\*\*|\\displaystyle|</\w+>")
# What may stand before an answer line's box: words that lead up to a value, then a name, then a currency.
_BEFORE_BOX = re.compile(
    r"""(?ix) (?P<words> .* (?: : | \b(?:is|are|was|were|be|equals?|so|thus|hence|therefore|ha[sd]|have|gets?|got|makes?
        |costs?|needs?|pays?|paid|spends?|spent|earns?|takes?|total\ of|bought|sold|option|choice)\b,? ) )?
    (?P<kept> (?:.*=)? \ * (?:\\\$|[€£¥])? )"""
)
_DENIAL = re.compile(r"(?i)\b(?:not|never|cannot|wrong|incorrect)\b|n't\b")
_AFTER_VALUE = re.compile(
    r"(?:^ is (?:the )?(?:final answer|answer|correct)\b)?(?:(?<!\.)[.。](?: (?:I\b|[^\dA-Z]|[A-Z][a-z])*)?)?$"
)
_MAX_AROUND = 300  # characters before or after the value of an answer line

_SEPARATOR = re.compile(rf"{notation.THOUSANDS_SEPARATOR}|,")
_SPACE = r"(?:[ ~]|\\[ ,;]){0,3}"
_ARGUMENT = r"\{(?:[^{}]|\{[^{}]{0,20}\}){1,20}\}"
_POWER = r"(?: \^-?\d+ | \^\{-?[\d./]+\} | [⁰¹²³⁴-⁹⁻]+ )"
_NUMERAL = rf"""(?: \d{{1,3}} (?:(?:{_SEPARATOR.pattern})\d{{3}})+ (?!\d) | \d{{1,3}} (?:\ \d{{3}})+ (?![\d/])
    | \d+ | (?<![\w.])(?=\.\d) )
    (?: \.\d*\\overline\{{\d+\}} | \.\d+ )? (?: [eE][+-]?\d+ )?"""
_ROOT = rf"(?: (?:\\sqrt(?:\[\d\])?|√|\bsqrt) (?:{_ARGUMENT} | \d+ | \(\d+\)) | \\pi(?![a-z]) | π | \bpi(?=/) )"
_FACTOR = rf"(?: \\[dt]?frac (?:{_ARGUMENT}{_ARGUMENT} | \d\d) | [{notation.VULGAR_FRACTIONS}] | {_ROOT} )"
_BEFORE_SCALE = r"(?:[ ~$*}-]|\\[ ,;)]|\\(?:text|mathrm)\w*\{)"
_SCALE = r"""(?i: (?:dozen|hundred|thousand|[a-z]{1,6}illion|lakh|crore)(?:th)?s? | bn | mn | k | grand
    | squared | cubed | and\ a\ (?:half|quarter) | halves | thirds | (?:four|fif|six|seven|eigh|nin|ten)ths )\b"""
_NUMBER = re.compile(
    rf"""[\^_] (?:{_ARGUMENT} | -?\d+)  # of a unit or a variable, and so no number
    | (?P<number>
        \d{{4}}-\d\d-\d\d(?!\d)
      | (?:(?:(?<![\w)}}])-|\b[Nn]egative\ )(?:\\?\$|[€£¥])?)?  # a sign, but not the dash of 3-7
        (?: (?:\d{{1,9}}\ (?:and\ )?(?=\d{{1,9}}/\d))? {_NUMERAL} | {_FACTOR} )
        (?: [/:]{_NUMERAL} | [/*]?{_SPACE}{_FACTOR} | {_SPACE}[+-]{_SPACE}\d{{0,9}}{_ROOT}
          | \*\*\d+ | {_POWER} | _\d+ | _\{{\d+\}}
          | {_SPACE}(?:\\times|\\cdot|[×x*]){_SPACE}10{_POWER} ){{0,8}}
        (?: \ ?\\?% | \ ?(?i:[ap]\.?m)\b | (?: {_BEFORE_SCALE}{{0,5}} {_SCALE} | \ ?[百千万亿] ){{1,3}}
          | (?![ghlmsLCF])[A-Za-z](?![A-Za-z]) )? )  # a variable, unless it is a common unit""",
    re.VERBOSE,
)
_SIGN = r"(?:[+/×÷·^]|\\times|\\cdot|\\div)"
_OPERAND = r"(?:[\d)}π%]|\\pi|\b[b-z])"
# What makes the number after it a part of something larger.
_CONTINUED = re.compile(
    rf"""(?: \S{_SIGN} | \S\ +{_SIGN}\ + | {_OPERAND}\ *{_SIGN}\ * | {_OPERAND}(?:\*|\ (?:[-*x]|\*\*|times|over)\ )
      | (?:\b[b-z]|[)}}])- | (?:=|\bis)\ ?-\ | (?:[±√]|\\pm|\bminus|\d\ plus|\bdivided\ by|\b(?:root|power)\ of)\ *
      | (?<![a-z])(?:sqrt|sin|cos|tan|log|ln|exp)(?:_\w+|_\{{\w+\}})?\ ?[{{(]? | \b[a-z]\( | \d(?:[.,]|\{{,\}})
      | -\ ?\( ) (?:\(|\\?\$)? \Z""",
    re.VERBOSE,
)
_CONTINUES = re.compile(r"\^[{(]?[a-z]\b|(?:/[nxyz]|(?: ?[+×-] ?| ?\\(?:times|cdot) )[b-z])(?![\w-])")
_PRICE_SCALE = re.compile(r" ?([mMB])\b")  # $5m is no length


def final_answer(text: str, answer_format: AnswerFormat) -> str:
    """The last box, what follows the last `Answer:`, or the last number. Empty if there is none."""
    text = text.translate(notation.DASHES)
    return {"boxed": _last_box, "answer_line": _answer_line, "last_number": _last_number}[answer_format](text)


def _last_box(text: str) -> str:
    return _last_boxes(text)[0]


def _last_boxes(text: str) -> tuple[str, int, int]:
    """The content, start and end of the last box and of those that only `or`, `and` or a comma parts from it."""
    boxes = list(_BOX.finditer(text))
    close = closing_brace(text, boxes[-1].end(), len(text)) if boxes else None
    if close is None or not (last := text[boxes[-1].end() : close].strip()):
        return "", 0, 0
    parts = [last]
    start = boxes[-1].start()
    for later, box in itertools.pairwise(reversed(boxes)):
        if (end := closing_brace(text, box.end(), later.start())) is None:
            break
        gap = _FILLER.sub("", text[end + 1 : later.start()])
        if not (_OR.fullmatch(gap) or gap in ("", ",", ";", "/", "and", ",and")):
            break
        start = box.start()
        if (content := text[box.end() : end].strip()) not in ("", last):
            parts += [" or " if _OR.fullmatch(gap) else ", ", content]
    return _TEXT_MARKER.sub("", "".join(reversed(parts))).strip(), start, close + 1


def _answer_line(text: str) -> str:
    ends = [match.end() for match in _MARKER.finditer(text)]
    if not ends or not (match := _DISPLAY_OR_LINE.match(text, ends[-1])):
        return ""
    line = "".join(match.groups("")).partition("<|")[0]  # a base model may write a chat token that is no stop token
    if closing_brace(line + "}", 0, len(line) + 1) != len(line):  # a box is left open, or the marker is inside one
        return _last_box(line if _BOX.search(line) else text)
    whole = line + text[match.end() :].partition("\n")[0].partition("<|")[0]  # a formula may not end the line
    box, start, end = _last_boxes(line)
    if _SECOND_VALUE.search(whole.replace(f"{{{box}}}", "{}")):  # what stands outside the box is part of a hedge
        line = whole
    elif _BOX.search(line):
        return box and (_in_context(whole[:start], box, whole[end:]) or whole)
    elif whole != line:
        line = _in_context("", line.strip(), whole[len(line) :]) or whole
    line = line.strip()
    return line if line.endswith("...") else line.rstrip(" .。*")


def _in_context(before: str, value: str, after: str) -> str:
    """The value with its name before it and its unit after it, to be judged too. Empty if other things stand there."""
    before = _DELIMITER.sub("", before)
    after = _DELIMITER.sub("", after).rstrip(" *\r\t✅✓")
    lead = _BEFORE_BOX.fullmatch(before.strip()) if len(before) + len(after) <= _MAX_AROUND else None
    if not lead or _DENIAL.search(before + after):
        return ""
    after = _AFTER_VALUE.sub("", after)
    if re.fullmatch(r" [^\\{}]+", after):
        after = rf" \text{{{after}}}"
    return f"{lead['kept']}{value} {after}".strip()


def _last_number(text: str) -> str:
    """All of it: the 2 of 3√2 or the 30 of 7:30 is not a number by itself, nor is the 4 of `3 or 4`."""
    numbers = [match for match in _NUMBER.finditer(text) if match["number"] and any(map(str.isnumeric, match[0]))]
    if not numbers:
        return ""
    last = numbers[-1]
    boxes = list(_BOX.finditer(text))
    if boxes and boxes[-1].end() <= last.start() < (closing_brace(text, boxes[-1].end(), len(text)) or 0):
        return _last_box(text)
    hedged = len(numbers) > 1 and _OR.fullmatch(_FILLER.sub("", text[numbers[-2].end() : last.start()]))
    before = text[max(last.start() - 40, 0) : last.start()].rpartition("\n")[2]
    if _CONTINUED.search(before) or _CONTINUES.match(text, last.end()):
        return f"... {last[0]}"  # which equals no gold
    if before.endswith("$") and (scale := _PRICE_SCALE.match(text, last.end())):
        return _bare(last[0]) + scale[1]
    return " or ".join(_bare(number[0]) for number in numbers[-2 if hedged else -1 :])


def _bare(number: str) -> str:
    number = re.sub(rf"(?<=\d)(?:{_SEPARATOR.pattern})(?=\d)|\\?\$|[€£¥]|and (?=\d)", "", number)
    number = re.sub(rf"(?x)(\}}?){_BEFORE_SCALE}{{1,5}}(?={_SCALE})", r"\1 ", number)
    return re.sub("^[Nn]egative ", "-", number)


def closing_brace(text: str, start: int, stop: int) -> int | None:
    """Where the brace that is open at `start` closes, if that is before `stop`."""
    depth = 1
    for brace in _BRACE.finditer(text, start, stop):
        depth += {"{": 1, "}": -1}.get(brace.group(), 0)
        if depth == 0:
            return brace.start()
    return None
