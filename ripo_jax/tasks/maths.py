"""The maths reward: math-verify's verdict on a response's final answer, less its known ways of being fooled."""

import functools
import itertools
import logging
import re
from typing import Any

import math_verify
import sympy

from ripo_jax.tasks import extraction, notation
from ripo_jax.tasks.problem import Problem

_OR = re.compile(r"(?<![a-zA-Z\\])or(?![a-zA-Z])")
_SEVERAL_VALUES = re.compile(rf"{_OR.pattern}|,(?!\d{{3}}(?!\d))|\\pm|\\cup")
_NUMBER_IN_UNIT = re.compile(r"[^\s$(]\s*\\(?:text|mathrm|mbox)\w*\{[^{}]*(?<![\^\d])\d")

# It warns that its own time limit is off. That limit uses signals; the workers' limit kills the process instead.
logging.getLogger("math_verify").setLevel(logging.ERROR)


def grade(response: str, problem: Problem) -> float | None:
    """1 for a right answer, 0 for a wrong one, and None if the response has none to read."""
    answer = extraction.final_answer(response.rpartition("</think>")[2], problem.answer_format)
    if not answer:
        return None
    golds = [problem.answer] if isinstance(problem.answer, str) else problem.answer
    pairs = itertools.product(itertools.chain(*map(notation.readings, golds)), notation.readings(answer))
    return float(any(itertools.starmap(_equal, pairs)))


def _equal(gold: str, answer: str) -> bool:
    if gold == answer:
        return True
    if _hedges(gold, answer):
        return False
    return any(itertools.starmap(_verified, itertools.product(_parse(gold), _parse(answer))))


def _verified(gold: Any, answer: Any) -> bool:
    try:
        equal = math_verify.verify(
            gold, answer, allow_set_relation_comp=True, timeout_seconds=None, raise_on_error=True
        )
        return equal and not _tiny_and_apart(gold, answer)
    except MemoryError:
        raise
    except Exception:  # SymPy raises all kinds on things that cannot be compared, such as a matrix and a set
        return False


def _hedges(gold: str, answer: str) -> bool:
    """Whether it offers more values than the gold has. math-verify would pick one, drop some as a unit, or add them."""
    if re.fullmatch(r"[\d.]+(\s+[\d.]+)+", answer):
        return True
    return bool(_OR.search(answer) or _NUMBER_IN_UNIT.search(answer)) and not (
        _SEVERAL_VALUES.search(gold) or _NUMBER_IN_UNIT.search(gold)
    )


def _tiny_and_apart(gold: Any, answer: Any) -> bool:
    """math-verify rounds to six places, which makes all tiny numbers equal."""
    ours, theirs = (sorted(_tiny_numbers(side), key=sympy.re) for side in (gold, answer))
    return any(abs(a - b) > abs(a) / 1000 for a, b in itertools.zip_longest(ours, theirs, fillvalue=0))


def _tiny_numbers(parsed: Any) -> list[Any]:
    """Those below 0.001 that it is, or that it holds as a side of an equation or an item of a list."""
    if isinstance(parsed, sympy.MatrixBase | sympy.Rel | sympy.And | sympy.Set | sympy.Tuple):
        items = parsed if isinstance(parsed, sympy.MatrixBase) else parsed.args
        return [number for item in items for number in _tiny_numbers(item)]
    if not isinstance(parsed, sympy.Expr) or not parsed.is_number:
        return []
    try:
        value = parsed.doit().evalf(strict=True)
    except sympy.PrecisionExhausted:  # it cannot be told from zero
        return []
    size = abs(value)
    return [value] if size.is_Float and size < 1e-3 else []


@functools.lru_cache(maxsize=1024)
def _parse(latex: str) -> list[Any]:
    """Boxed, since that is how math-verify reads a whole expression and not a number from within it."""
    boxed = f"\\boxed{{{notation.listed(latex)}}}"
    return math_verify.parse(boxed, [math_verify.LatexExtractionConfig()], parsing_timeout=None)
