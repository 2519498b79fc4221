"""The gold answers that a cell holds: as they are, as JSON text, or at the end of a worked solution."""

import re
from typing import Any

from ripo_jax.errors import UserError
from ripo_jax.tasks import extraction
from ripo_jax.tasks.columns import decoded, find, text

_HASHES = re.compile(r"(?:^|\s)#### *(.*)\Z")
_QUOTED = re.compile(r'"([^"\\]+)"')
_MARKER = re.compile(r"(?i)\banswer(?: is\b[ *]*:?|[ *]*[:：])[\s*]*|答案(?:是|为)?[:：]?")
_SENTENCE_END = re.compile(r"\n|。|\. +(?=[A-Z][a-z' ])")
_BOX = re.compile(r"(?=\\(?:boxed|fbox)\s*\{)")
_BETWEEN_VALUES = re.compile(
    r"(?:[\s$,;=]|\\[()\[\], ;]|\\q?quad|\\text\{\s*(?:and|or)\s*\}|and|or|[a-z](?:_\d)?\s*=)*+"
)


class Structured(UserError):
    """The gold is an object or a nested list, which only an own reward can use."""


def for_own_reward(value: Any) -> str | list[str]:
    """As it was stored, since the reward may decode it. Only GSM8K's working is taken off."""
    values = value if isinstance(value, list) else [value]
    golds = [text(item) if isinstance(item, dict | list) else _after_hashes(text(item)) for item in values]
    return list(filter(None, golds)) if isinstance(value, list) else golds[0]


def for_built_in(key: str | None, value: Any) -> str | list[str]:
    value = decoded(ground_truth(decoded(value)))
    values = value if isinstance(value, list) else [value]
    if any(isinstance(item, dict | list) for item in values):
        raise Structured(f"the answer in {key} must be text, a number, or a list of those that are each right.")
    golds = [_final_answer(text(item)) for item in values]
    return list(filter(None, golds)) if isinstance(value, list) else golds[0]


def listed(answer: str | list[str]) -> list[str]:
    return list(filter(None, [answer] if isinstance(answer, str) else answer))


def ground_truth(value: Any) -> Any:
    """From within verl's `reward_model`."""
    return inner[1] if isinstance(value, dict) and (inner := find(value, ["ground_truth"]))[0] else value


def _after_hashes(gold: str) -> str:
    ending = _HASHES.search(gold.rpartition("\n")[2])
    return re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", ending[1]) if ending else gold


def _final_answer(gold: str) -> str:
    """What a worked solution ends in. Any other gold is returned as it is."""
    if quoted := _QUOTED.fullmatch(gold):
        return quoted[1]
    gold = gold.rpartition("</think>")[2].strip()
    if (after := _after_hashes(gold)) != gold:
        gold = after
    _, opened, tagged = gold.rpartition("<answer>")
    if opened and "</answer>" in tagged:
        gold = tagged.partition("</answer>")[0].strip()
    return _last_boxes(gold) or _after_marker(gold) or gold


def _last_boxes(solution: str) -> str:
    """The last box, with those that are only listed before it, as in `\\boxed{2} and \\boxed{3}`."""
    values: list[str] = []
    for part in reversed(_BOX.split(solution)[1:]):
        value = extraction.final_answer(part, "boxed")
        between = part.partition(value)[2].lstrip()[1:] if value else "?"
        if not value or (values and not (_BETWEEN_VALUES.fullmatch(between) and re.search("[,;]|and|or", between))):
            break
        values.append(value)
    return ", ".join(dict.fromkeys(reversed(values)))


def _after_marker(solution: str) -> str:
    ends = [match.end() for match in _MARKER.finditer(solution)]
    return _SENTENCE_END.split(solution[ends[-1] :], maxsplit=1)[0].strip().rstrip(" .*") if ends else ""
