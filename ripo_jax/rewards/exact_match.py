"""Search-R1's reward: exact match with any gold answer, after normalising."""

import re
import string

from ripo_jax.core.problem import Problem
from ripo_jax.rewards import tags

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")


def grade(response: str, problem: Problem) -> float | None:
    """`response` holds only what the model wrote. None if that has no complete answer tag."""
    answer = tags.last("answer", response)
    if answer is None:
        return None
    golds = [problem.answer] if isinstance(problem.answer, str) else problem.answer
    return float(bool(answer) and _normalised(answer) in map(_normalised, golds))


def _normalised(text: str) -> str:
    """Text of which nothing would be left, such as "The The" or "!!!", keeps its articles and punctuation."""
    text = text.lower()
    return " ".join(_ARTICLE.sub(" ", text.translate(_NO_PUNCTUATION)).split() or text.split())
