"""Finds the problems that two sources have in common, whatever instruction each wraps them in."""

import itertools
import os
import re
import unicodedata
from collections.abc import Sequence

from ripo_jax.core.problem import Problem
from ripo_jax.tasks import code_rows as code
from ripo_jax.tasks.catalogue import BOX_INSTRUCTION

# These are also taken out of a source in which only some prompts have them.
_WRAPPERS = (
    BOX_INSTRUCTION,
    code.STDIN_INSTRUCTION,
    code.FUNCTION_INSTRUCTION,
    "Please reason step by step, and put your final answer within \\boxed{}.",
    "Solve the following math problem step by step. The last line of your response should be of the form Answer: "
    "$Answer (without quotes) where $Answer is the answer to the problem.",
    'Remember to put your answer on its own line after "Answer:".',
)
_PATTERNS = (
    r"^(?=.*<search>).*</answer>.*? Question: ",  # the search protocol, in anyone's words
    f" (?:{code.STARTER} ```|{code.EXAMPLE} ```|{code.NAME} `).*",
)
_LAYOUT = re.compile(r"\s|\$|\\[()\[\]]")


def shared(ours: Sequence[Problem], theirs: Sequence[Problem], instruction: str = "") -> list[int]:
    """The positions in `ours` of problems that `theirs` has too. Reworded or translated ones are not found."""
    known = set(itertools.chain.from_iterable(_statements(theirs, instruction)))
    return [i for i, forms in enumerate(_statements(ours, instruction)) if forms & known]


def _statements(problems: Sequence[Problem], instruction: str) -> list[set[str]]:
    """Each prompt with and without the sentences that open or close every prompt of its source."""
    sentences = [re.escape(" ".join(text.split())) for text in (*_WRAPPERS, instruction) if text]
    wrappers = re.compile("|".join([*_PATTERNS, *sentences]))
    texts = [wrappers.sub("", " ".join(problem.prompt.split())).strip() for problem in problems]
    start = end = 0
    if len(set(texts)) > 1:
        opening = os.path.commonprefix(texts)
        closing = os.path.commonprefix([text[::-1] for text in texts])[::-1]
        start = max((match.end() for match in re.finditer(r"[.:!?] ", opening)), default=0)
        sentence = re.search(r" [A-Z]", closing)
        end = len(closing) - sentence.start() if sentence else 0
    return [{_bare(text), _bare(text[start : len(text) - end])} - {""} for text in texts]


def _bare(text: str) -> str:
    return _LAYOUT.sub("", unicodedata.normalize("NFC", text)).rstrip(".?")
