"""Questions and their gold answers, from FlashRAG's layout, Search-R1's or a plain one."""

import contextlib
import json
import re
import unicodedata
from typing import Any

from ripo_jax.core.errors import UserError
from ripo_jax.tasks.columns import Columns, find, text

GOLD_NAMES = ("golden_answers", "reward_model.ground_truth.target")

INSTRUCTION = (
    "Work out the answer to the question below. Do your reasoning between <think> and </think>. To look something "
    "up, write a query between <search> and </search>; the passages found will come back between <information> and "
    "</information>, and you can then reason and search again. Once you know the answer, give it in a few words, "
    "with no explanation, between <answer> and </answer>."
)

_LIST_AS_TEXT = re.compile(r"""\[\s*["'].*["']\s*\]|\{\s*["']target["']\s*:.*\}|\[\s*\]""", re.DOTALL)


def recognised(columns: Columns) -> bool:
    """Whether a row is a question for search. TinyZero's puzzles have a `target` too, but that is a number."""
    key, value = find(columns, GOLD_NAMES)
    return key is not None and not isinstance(value, int | float)


def prompt(question: str) -> str:
    """The question after the instruction. One that names the protocol's tags already has its own."""
    instructed = "<search>" in question and "<answer>" in question
    return question if instructed else f"{INSTRUCTION}\n\nQuestion: {question.strip()}"


def golds(value: Any) -> list[str]:
    if isinstance(value, str) and _LIST_AS_TEXT.fullmatch(value.strip()):
        with contextlib.suppress(ValueError, RecursionError):
            return _alternatives(json.loads(value))
        raise UserError('the answers are a list written out as text, but not as JSON: ["one", "another"].')
    return _alternatives(value)


def _alternatives(value: Any) -> list[str]:
    if isinstance(value, dict):
        key, target = find(value, ["target"])
        if key:
            value = target
    values = value if isinstance(value, list) else [value]
    if any(isinstance(item, dict | list) for item in values):
        raise UserError("the answer must be text, or a list of texts that are each right.")
    # Models write an accented letter as one character, so a gold that has it as two would never match.
    return [unicodedata.normalize("NFC", gold) for gold in map(text, values) if gold]
