"""Multiple choice: puts a row's options into its prompt, lettered, and finds the letter of the right one."""

import logging
import re
import string
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from ripo_jax.errors import UserError
from ripo_jax.tasks import golds
from ripo_jax.tasks.columns import Columns, decoded, fold, get, text

_log = logging.getLogger(__name__)
Way = Literal["label", "text", "from 0", "from 1"]  # in which a source's golds name an option

_LETTERS = string.ascii_uppercase
_LIST_NAMES = ("choices", "options")
_SINGLE, _PREFIXES = _LETTERS[:10], ("option_", "choice_")
NAMES = (*_LIST_NAMES, *(prefix + letter for prefix in ("", *_PREFIXES) for letter in _SINGLE))
GOLD_NAMES = ("answerkey", "answer_key", "correct", "label", "answer_index")


class Options(NamedTuple):
    labels: list[str]  # the source's own
    texts: list[str]

    def named_by(self, gold: Any) -> dict[Way, str]:
        """The letter that a gold stands for, in each way that it could."""
        gold = decoded(golds.ground_truth(gold))
        gold = text(gold[0] if isinstance(gold, list) and len(gold) == 1 else gold)
        numbers = list(map(str, range(len(self.texts) + 1)))
        names: dict[Way, list[str]] = {"label": self.labels, "text": self.texts}
        names |= {"from 0": numbers[:-1], "from 1": numbers[1:]}
        spelt = {way: gold.strip("().").upper() if way == "label" else gold for way in names}
        return {way: _LETTERS[own.index(spelt[way])] for way, own in names.items() if spelt[way] in own}

    def are_in(self, prompt: str) -> bool:
        lettered = all(re.search(rf"\b{letter}[.):}}]", prompt) for letter in _LETTERS[: len(self.texts)])
        return lettered and all(option in prompt for option in self.texts)

    def lines(self) -> str:
        return "\n".join(f"{letter}. {option}" for letter, option in zip(_LETTERS, self.texts, strict=False))


def of(columns: Columns) -> Options | None:
    """From a list, from ARC's `{label, text}`, from an object by letter, or from columns A, B, C and so on."""
    value: Any = decoded(get(columns, *_LIST_NAMES)) or _from_single_columns(columns)
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        value = dict(zip(value.get("label") or _LETTERS, value["text"], strict=False))
    elif isinstance(value, list) and all(isinstance(item, dict) for item in value):
        value = {get(item, "label", "key"): get(item, "text", "value") for item in value}
    elif isinstance(value, list) and len(value) > len(_LETTERS):
        raise UserError(f"the row has {len(value)} options, and there are only {len(_LETTERS)} letters.")
    elif isinstance(value, list):
        value = dict(zip(_LETTERS, value, strict=False))
    if not isinstance(value, dict):
        return None
    given = {text(label).upper(): text(option) for label, option in value.items() if option is not None}
    if len(given) < 2 or not all(len(label) == 1 for label in given):  # a column of settings may have that name too
        return None
    bare = [re.sub(rf"^\(?{re.escape(label)}[.):]\s*", "", option) for label, option in given.items()]
    is_lettered = all(short != option for short, option in zip(bare, given.values(), strict=True))
    return Options(list(given), bare if is_lettered else list(given.values()))


def way_of(rows: Iterable[tuple[str, Options, Any]]) -> Way:
    """The one way that fits all golds of a source. Each row is its place, its options and its gold.

    One row cannot tell: among the options 1, 2 and 3, a gold of 2 may be the second or the third.
    """
    found = [(where, options.named_by(gold), gold) for where, options, gold in rows if text(gold)]
    ways: list[Way] = ["label", "text", "from 0", "from 1"]
    for where, letters, gold in found:
        if not (fitting := [way for way in ways if way in letters]):
            raise UserError(
                f"{where}: the answer {text(gold)[:60]!r} names no option in the way that the other rows do.\n"
                "Give every answer as a letter, as the option's text, or as its place counted from 0."
            )
        ways = fitting
    if ways[0] == "text" and any(letters[way] != letters["text"] for _, letters, _ in found for way in ways[1:2]):
        raise UserError(
            f"{found[0][0]}: the answers could be the options' texts or their places. Give them as letters."
        )
    if ways == ["from 0", "from 1"]:
        _log.warning("The answers could count the options from 0 or from 1. They are taken from 0, as in MMLU.")
    return ways[0]


def _from_single_columns(columns: Columns) -> list[str] | None:
    """`a`, `b` and `c` also name a problem's numbers. So bare letters must reach D, and be capitals or the answer."""
    names = set(map(fold, columns))
    is_answer = fold(text(get(columns, "answer", *GOLD_NAMES))) in set(_SINGLE.lower()) & names
    are_bare = columns.keys() >= set("ABCD") or (is_answer and names >= set("abcd"))
    for prefix in ("", *_PREFIXES) if are_bare else _PREFIXES:
        if f"{prefix}a" in names:
            cells = [text(get(columns, prefix + letter)) for letter in _SINGLE]
            return cells[: max((i + 1 for i, cell in enumerate(cells) if cell), default=0)]
    return None
