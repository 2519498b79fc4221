"""The maths reward: math-verify's verdict on a response's final answer, less its known ways of being fooled."""

import functools
import logging
import re
from typing import Any

import math_verify

from ripo_jax.tasks import extraction
from ripo_jax.tasks.problem import Problem

_THOUSANDS = re.compile(r"(?<=\d)(?:\\[,; ]|,\\!|\{,\}| )(?=\d{3}(?!\d))")
_SCIENTIFIC = re.compile(r"(-?[\d.]+)[eE]\+?(-?\d+)")
_OR = re.compile(r"(?<![a-zA-Z\\])or(?![a-zA-Z])")
_SEVERAL_VALUES = re.compile(rf"{_OR.pattern}|,(?!\d{{3}}(?!\d))|\\pm|\\cup")
_NUMBER_IN_UNIT = re.compile(r"[^\s$(]\s*\\(?:text|mathrm|mbox)\w*\{[^{}]*(?<![\^\d])\d")

# It warns that its own time limit is off. That limit uses signals; the workers' limit kills the process instead.
logging.getLogger("math_verify").setLevel(logging.ERROR)


def grade(response: str, problem: Problem, require_think: bool = False) -> float | None:
    """1 for a right answer, 0 for a wrong one, and None if the response has none to read."""
    if require_think and "</think>" not in response:
        return None
    answer = extraction.final_answer(response.rpartition("</think>")[2], problem.answer_format)
    if not answer:
        return None
    golds = [problem.answer] if isinstance(problem.answer, str) else problem.answer
    answer = _normalised(answer)
    return float(any(_equal(_normalised(gold), answer) for gold in golds))


def _normalised(latex: str) -> str:
    latex = _THOUSANDS.sub("", re.sub(r"(?<!\\)\$|(?<!\\)\\[()]", "", latex)).strip()
    match = _SCIENTIFIC.fullmatch(latex)  # in LaTeX that e would be Euler's number
    return f"{match[1]}\\times10^{{{int(match[2])}}}" if match else latex


def _equal(gold: str, answer: str) -> bool:
    if gold == answer:
        return True
    if _hedges(gold, answer):
        return False
    ours, theirs = _parse(gold), _parse(answer)
    return math_verify.verify(ours, theirs, timeout_seconds=None) and not _tiny_and_apart(ours[0], theirs[0])


def _hedges(gold: str, answer: str) -> bool:
    """Whether it offers more values than the gold has. math-verify would pick one, drop some as a unit, or add them."""
    if re.fullmatch(r"[\d.]+(\s+[\d.]+)+", answer):
        return True
    return bool(_OR.search(answer) or _NUMBER_IN_UNIT.search(answer)) and not (
        _SEVERAL_VALUES.search(gold) or _NUMBER_IN_UNIT.search(gold)
    )


def _tiny_and_apart(gold: Any, answer: Any) -> bool:
    """math-verify rounds to six places, which makes all tiny numbers equal."""
    try:
        a, b = complex(gold), complex(answer)
    except (TypeError, ValueError, OverflowError):
        return False
    return max(abs(a), abs(b)) < 1e-3 and abs(a - b) > 1e-3 * abs(a)


@functools.lru_cache(maxsize=1024)
def _parse(latex: str) -> list[Any]:
    """Boxed, since that is how math-verify reads a whole expression and not a number from within it."""
    return math_verify.parse(f"\\boxed{{{latex}}}", [math_verify.LatexExtractionConfig()], parsing_timeout=None)
