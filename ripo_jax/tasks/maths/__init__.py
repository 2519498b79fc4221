"""The maths reward. It decides what kind of answer the gold is, and then compares by that kind's rule."""

import re

from ripo_jax.tasks import extraction, notation
from ripo_jax.tasks.maths import choices, moments, numerals, structures, words
from ripo_jax.tasks.problem import Problem

MAX_ANSWER = 2000  # characters. A longer answer or gold is compared as text, which bounds the work of every rule.

# Each reads an answer of its kind into a value that `==` compares, and gives None for any other.
_READERS = (moments.date, moments.time_of_day)
_ASKS_FOR_ORDER = re.compile(
    r"(?i)\bsort(?:ed)?\b(?! of)|\b(?:ascending|descending|increasing|decreasing|reversed?|this|that) order\b"
    r"|\b(?:smallest|least|lowest|largest|greatest|highest) to (?:smallest|least|lowest|largest|greatest|highest)\b"
)


def grade(response: str, problem: Problem) -> float | None:
    """1 for a right answer, 0 for a wrong one, and None if the response has none to read."""
    answer = extraction.final_answer(response.rpartition("</think>")[2], problem.answer_format)
    if not answer:
        return None
    golds = [problem.answer] if isinstance(problem.answer, str) else problem.answer
    if any(gold.split() == answer.split() for gold in golds):
        return 1.0
    if len(answer) > MAX_ANSWER:
        return 0.0
    prompt = "\n".join(str(message["content"]) for message in problem.messages if message["role"] == "user")
    golds = [notation.tidy(gold) for gold in golds if len(gold) <= MAX_ANSWER]
    return float(any(_answers(prompt, gold, notation.tidy(answer)) for gold in golds))


def _answers(prompt: str, gold: str, answer: str) -> bool:
    """The two things that only the prompt can tell: what the options are, and whether a list has an order."""
    if choices.read(gold) and not choices.read(answer):
        lines = [line for line in prompt.splitlines() if len(line) <= MAX_ANSWER]
        answer = choices.quoted_letter(answer, lines) or answer
    is_list = len(notation.split(gold, ",")) > 1 and "=" not in gold and not words.is_text(gold)
    if is_list and gold != answer and _ASKS_FOR_ORDER.search(prompt):  # or copying the unsorted list would earn 1
        gold = f"({gold})"
    return _equal(gold, answer)


def _equal(gold: str, answer: str) -> bool:
    if not gold or not answer or gold == answer:
        return bool(gold) and gold == answer
    if choice := choices.read(gold):
        return _chosen(choice, answer)
    if option := choices.after_label(answer):
        return _equal(gold, option)
    for read in _READERS:
        if (value := read(gold)) is not None:
            return value == read(answer)
    if numeral := numerals.read(gold):
        return numerals.equal(numeral, answer)
    if words.is_text(gold):
        return words.equal(gold, answer)
    return moments.date(answer) is None and structures.equal(gold, answer)


def _chosen(gold: choices.Choice, answer: str) -> bool:
    """The letter decides. If the gold has its option's text, that will do alone, and must not be contradicted."""
    if not (given := choices.read(answer)):
        return _equal(gold.option, answer)
    return gold.letter == given.letter and (not gold.option or not given.option or _equal(gold.option, given.option))
