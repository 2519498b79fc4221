"""The maths reward: find the one final answer of a response, and compare it with the gold."""

import functools
import logging
import re

import math_verify

from ripo_jax.tasks.problem import AnswerFormat, Problem

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_ANSWER_LINE = re.compile(r"(?i)\banswer[ *]*[:：][ *]*\s*(.*)")
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d*\.\d+|\d+)(?:/\d+)?")
_ALTERNATIVES = re.compile(r"(?<![a-zA-Z\\])or(?![a-zA-Z])")

# It warns that its own time limit is off. That limit uses signals; the workers' limit kills the process instead.
logging.getLogger("math_verify").setLevel(logging.ERROR)


def grade(response: str, problem: Problem, require_think: bool = False) -> float | None:
    """1 for a right answer, 0 for a wrong one, and None if the response has none to read."""
    if require_think and "</think>" not in response:
        return None
    answer = final_answer(response.rpartition("</think>")[2], problem.answer_format)
    if not answer:
        return None
    golds = [problem.answer] if isinstance(problem.answer, str) else problem.answer
    return float(any(_equal(gold, answer) for gold in golds))


def final_answer(text: str, answer_format: AnswerFormat) -> str:
    """The last box, the rest of the last `Answer:` line, or the last number. Empty if there is none."""
    if answer_format == "boxed":
        return _last_box(text)
    if answer_format == "last_number":
        return "".join(_NUMBER.findall(text)[-1:]).replace(",", "")
    line = "".join(_ANSWER_LINE.findall(text)[-1:])
    return _last_box(line) if _BOX.search(line) else line.rstrip(" \r\t.。*")


def _last_box(text: str) -> str:
    starts = [match.end() for match in _BOX.finditer(text)]
    depth = 1
    for brace in _BRACE.finditer(text, starts[-1]) if starts else ():
        depth += {"{": 1, "}": -1}.get(brace.group(), 0)
        if depth == 0:
            return text[starts[-1] : brace.start()].strip()
    return ""


def _equal(gold: str, answer: str) -> bool:
    if gold == answer:
        return True
    if _ALTERNATIVES.search(answer) and not (_ALTERNATIVES.search(gold) or "," in gold or "\\" in gold):
        return False  # "1 or 2" is a hedge when the gold is one plain value
    return math_verify.verify(_parse(gold), _parse(answer), timeout_seconds=None)


@functools.lru_cache(maxsize=1024)
def _parse(latex: str) -> list[object]:
    """Boxed, since that is how math-verify reads a whole expression and not a number from within it."""
    bare = re.sub(r"(?<!\\)\$|\\[()]", "", latex)
    return math_verify.parse(f"\\boxed{{{bare}}}", [math_verify.LatexExtractionConfig()], parsing_timeout=None)
