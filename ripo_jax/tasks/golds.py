"""The gold answers that a cell holds: as they are, as JSON text, or at the end of a worked solution."""

import re
from typing import Any

from ripo_jax.core.errors import UserError
from ripo_jax.rewards import extraction
from ripo_jax.tasks.columns import decoded, find, text

_HASHES = re.compile(r"(?:^|\s)#### *(.*)\Z")
_QUOTED = re.compile(r'"([^"\\]+)"')
_MARKER = re.compile(r"(?i)\banswer(?: is\b[ *]*:?|[ *]*[:：])[\s*]*|答案(?:是|为)?[:：]?")
_ANSWER_END = re.compile(r"\n|。|\. +(?=[A-Z][a-z' ])|,? (?:because|since|which)\b|, (?:as|so)\b")
_SENTENCE_END = re.compile(r"\n|。|(?<=\.) +(?=[A-Z(])")
_PART = re.compile(r"\W*(?i:part )?\(?(?:[b-h]|[2-9]|ii+)\)")  # after the first
_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-z])")
_BOX_WITHOUT_BRACES = re.compile(r"\\boxed +([^\s${}]+)")
_FILLER = re.compile(r"\$|\\[()\[\] ;]|\\q?quad|\\text\{\s*\}|\\left|\\right")
_NAME = r"(?:\b[a-zA-Z](?:_\d)? *= *)?"
_LISTED = re.compile(rf"(\( *)?{_NAME}@(?: *(?:[,;] *(?:and |or )?|and |or ) *{_NAME}@)+(?(1) *\))")
_ASKS_FOR_LIST = re.compile(
    r"(?i)\b(?:sort|sorted|reverse|arrange|rank)\b|\bin (?:\w+ )?order\b(?! to)"
    r"|\b(?:as an?|json|python) (?:list|array)\b"
)


class Structured(UserError):
    """The gold is an object or a nested list, which only an own reward can use."""


def for_own_reward(value: Any) -> str | list[str]:
    """The gold as it was stored, since the reward may decode it. Only GSM8K's working is taken off."""
    values = value if isinstance(value, list) else [value]
    golds = [text(item) if isinstance(item, dict | list) else _after_hashes(text(item)) for item in values]
    return list(filter(None, golds)) if isinstance(value, list) else golds[0]


def for_built_in(key: str | None, value: Any, prompt: str, trusted: bool) -> str | list[str]:
    """The final answer in a cell, or those of which any is right.

    A list as text is one answer if the prompt asks for a list. If `trusted`, so is an object as text.
    """
    outer = decoded(value)
    cell = ground_truth(outer) if isinstance(outer, dict) else value
    value = decoded(cell)
    if is_list_as_text(cell) and _ASKS_FOR_LIST.search(prompt):
        return text(cell)
    if trusted and isinstance(cell, str | dict) and not (isinstance(value, list) and _are_plain(value)):
        value = text(cell)
    values = value if isinstance(value, list) else [value]
    if not _are_plain(values):
        raise Structured(f"the answer in {key} must be text, a number, or a list of those that are each right.")
    golds = [_final_answer(text(item)) for item in values]
    return list(filter(None, golds)) if isinstance(value, list) else golds[0]


def is_list_as_text(cell: Any) -> bool:
    """Whether a cell is text that holds a list of several items."""
    if not isinstance(cell, str):
        return False
    items = decoded(cell)
    return isinstance(items, list) and len(items) > 1


def _are_plain(values: list[Any]) -> bool:
    return not any(isinstance(item, dict | list) for item in values)


def listed(answer: str | list[str]) -> list[str]:
    """An answer's alternatives that are not empty."""
    return list(filter(None, [answer] if isinstance(answer, str) else answer))


def ground_truth(value: Any) -> Any:
    """The answer within verl's `reward_model`. Any other cell is returned as it is."""
    if not isinstance(value, dict):
        return value
    key, inner = find(value, ["ground_truth"])
    return inner if key else value


def _after_hashes(gold: str) -> str:
    """What follows GSM8K's `####`, without commas between thousands. Any other gold is returned as it is."""
    ending = _HASHES.search(gold.rpartition("\n")[2])
    return re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", ending[1]) if ending else gold


def _final_answer(gold: str) -> str:
    """What a worked solution ends in. Any other gold is returned as it is."""
    if quoted := _QUOTED.fullmatch(gold):
        return quoted[1]
    gold = _after_hashes(gold.rpartition("</think>")[2].strip())
    _, opened, tagged = gold.rpartition("<answer>")
    if opened and "</answer>" in tagged:
        gold = tagged.partition("</answer>")[0].strip()
    if _BOX.search(gold):
        return _in_boxes(_BOX_WITHOUT_BRACES.sub(r"\\boxed{\1}", gold)) or gold
    return _after_marker(gold) or gold


def _in_boxes(solution: str) -> str:
    r"""The last box, or those that its sentence lists, as in `x = \boxed{2} and y = \boxed{3}`.

    Empty if there are several answers that make no list, as to the parts of a question.
    """
    start, *rest = _BOX.split(solution)
    values = [extraction.final_answer(f"\\boxed{part}", "boxed") for part in rest]
    # The solution with an @ in place of each box.
    outline = "@".join(part.replace("@", "") for part in [start, *map(_after_box, rest)])
    *earlier, sentence = (part for part in _SENTENCE_END.split(outline) if "@" in part)
    last = values[-sentence.count("@") :]
    if earlier and _PART.match(sentence):
        return ""
    if len(set(last)) == 1:
        return last[0]
    found = _LISTED.search(re.sub(r"\\text\{\s*(and|or)\s*\}", r" \1 ", _FILLER.sub(" ", sentence)))
    if not found or found[0].count("@") != len(last):
        return ""
    items = re.findall(rf"({_NAME})@", found[0])
    joined = ", ".join(name + value for name, value in zip(items, last, strict=True))
    return f"({joined})" if found[1] else joined


def _after_box(text: str) -> str:
    """What follows the braces that it begins with. All of it, if it has none or they stay open."""
    opening = re.match(r"\s*\{", text)
    end = extraction.closing_brace(text, opening.end(), len(text)) if opening else None
    return text if end is None else text[end + 1 :]


def _after_marker(solution: str) -> str:
    """What follows the last "the answer is". One with a number or a formula wins: "the answer is right" may follow."""
    after_markers = _MARKER.split(solution)[1:]
    found = [_ANSWER_END.split(part, maxsplit=1)[0].strip().rstrip(" .*") for part in after_markers]
    with_maths = [answer for answer in found if re.search(r"[\d$\\]", answer)]
    best = with_maths or found
    return best[-1] if best else ""
