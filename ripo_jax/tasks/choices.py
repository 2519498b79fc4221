"""Multiple choice: puts a row's options into its prompt, lettered, and finds the letter of the right one."""

import itertools
import logging
import re
import string
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from ripo_jax.core.errors import UserError
from ripo_jax.tasks import golds
from ripo_jax.tasks.columns import Columns, decoded, fold, get, text

_log = logging.getLogger(__name__)
Way = Literal["label", "text", "from 0", "from 1"]  # in which a source's golds name an option

_LETTERS = string.ascii_uppercase
_LIST_NAMES = ("choices", "options", "answer_choices", "answer_options")
_SINGLE = ("abcdefghij", "123456789")
_PREFIXES = ("option_", "option", "choice_", "choice")
NAMES = (*_LIST_NAMES, *(prefix + label for prefix in ("", *_PREFIXES) for label in "".join(_SINGLE)))
_FITTING_SHARE = 0.95
GOLD_NAMES = ("answerkey", "answer_key", "correct", "label", "answer_index")


class Options(NamedTuple):
    """The options of one row."""

    labels: list[str]  # the source's own
    texts: list[str]

    def named_by(self, gold: Any) -> dict[Way, str]:
        """The letter that a gold stands for, in each way that it could."""
        gold = decoded(golds.ground_truth(gold))
        gold = text(gold[0] if isinstance(gold, list) and len(gold) == 1 else gold)
        numbers = list(map(str, range(len(self.texts) + 1)))
        names: dict[Way, list[str]] = {"text": self.texts, "from 0": numbers[:-1], "from 1": numbers[1:]}
        found = {way: _LETTERS[own.index(gold)] for way, own in names.items() if gold in own}
        if letters := self._labelled(gold):
            found["label"] = letters
        return found

    def _labelled(self, gold: str) -> str:
        """The letters of the options that a gold names by label, as in `c`, `(C)`, `C. iron` or `A, C`."""
        with_text = re.fullmatch(r"(?s)\(?(\w)[.):]\s*(.+)", gold)
        if with_text and (with_text[1], with_text[2]) in zip(self.labels, self.texts, strict=True):
            gold = with_text[1]
        labels = re.split(r", ?", gold.strip("().").upper())
        are_known = set(labels) <= set(self.labels)
        return ", ".join(_LETTERS[self.labels.index(label)] for label in labels) if are_known else ""

    def are_in(self, prompt: str) -> bool:
        lettered = all(re.search(rf"\b{letter}[.):}}]", prompt) for letter in _LETTERS[: len(self.texts)])
        return lettered and all(option in prompt for option in self.texts)

    def lines(self) -> str:
        return "\n".join(f"{letter}. {option}" for letter, option in zip(_LETTERS, self.texts, strict=False))


class _Named(NamedTuple):
    where: str
    gold: Any
    letters: dict[Way, str]  # what the gold stands for, in each way that it could


def of(columns: Columns) -> Options | None:
    """A row's options: from a list, ARC's `{label, text}`, an object by letter, or columns A, B, C and so on."""
    value: Any = decoded(get(columns, *_LIST_NAMES)) or _from_single_columns(columns)
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        value = dict(zip(value.get("label") or _LETTERS, value["text"], strict=False))
    elif isinstance(value, list) and all(isinstance(item, dict) for item in value):
        value = {text(get(item, "label", "key")): get(item, "text", "value") for item in value}
    elif isinstance(value, list) and len(value) <= len(_LETTERS):
        value = dict(zip(_LETTERS, value, strict=False))
    if not isinstance(value, dict):
        return None
    given = {text(label).upper(): text(option) for label, option in value.items() if option is not None}
    are_labels = all(len(label) == 1 for label in given)  # a column of settings may have that name too
    if not (are_labels and 2 <= len(given) <= len(_LETTERS)):
        return None
    bare = [re.sub(rf"^\(?{re.escape(label)}[.):]\s*", "", option) for label, option in given.items()]
    is_lettered = all(short != option for short, option in zip(bare, given.values(), strict=True))
    return Options(list(given), bare if is_lettered else list(given.values()))


def way_of(rows: Iterable[tuple[str, Options, Any]]) -> Way:
    """The one way that fits a source's golds. Each row is its place, its options and its gold.

    One row cannot tell: among the options 1, 2 and 3, a gold of 2 may be the second or the third.
    """
    found = [_Named(where, gold, options.named_by(gold)) for where, options, gold in rows if text(gold)]
    every: list[Way] = ["label", "text", "from 0", "from 1"]
    fits = {way: sum(way in row.letters for row in found) for way in every}
    ways = [way for way in every if fits[way] == max(fits.values())]
    best = ways[0]
    if fits[best] < _FITTING_SHARE * len(found):
        odd = next(row for row in found if best not in row.letters)
        raise UserError(
            f"{odd.where}: the answer {text(odd.gold)[:60]!r} names no option in the way that the other rows do.\n"
            "Give every answer as a letter, as the option's text, or as its place counted from 0."
        )
    ties_with_text = len(ways) > 1 and "text" in ways[:2]
    if ties_with_text and any(row.letters.get(best) != row.letters.get(ways[1]) for row in found):
        raise UserError(
            f"{found[0].where}: the answers could be the options' texts, or their letters or places.\n"
            "Give each as its letter with its text, as in C. iron."
        )
    if ways == ["from 0", "from 1"]:
        _log.warning("The answers could count the options from 0 or from 1. They are taken from 0, as in MMLU.")
    return best


def _from_single_columns(columns: Columns) -> dict[str, str] | None:
    """The options of a row that has a column for each.

    `a`, `b` and `c` also name a problem's numbers. So bare letters must reach D, and be capitals or the answer.
    """
    names = set(map(fold, columns))
    letters = _SINGLE[0]
    is_answer = names >= set("abcd") and fold(text(get(columns, "answer", *GOLD_NAMES))) in names & set(letters)
    spellings = list(itertools.product(_PREFIXES, _SINGLE))
    if is_answer or columns.keys() >= set("ABCD"):
        spellings.insert(0, ("", letters))
    for prefix, labels in spellings:
        if prefix + labels[0] in names:
            cells = [text(get(columns, prefix + label)) for label in labels]
            while cells and not cells[-1]:
                cells.pop()
            return dict(zip(labels, cells, strict=False))
    return None
