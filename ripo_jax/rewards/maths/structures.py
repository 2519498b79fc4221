"""Compares mathematical answers from the outside in: regions, lists, tuples, equations, ratios, then quantities.

The items are matched here, one to one, so that no value of the answer goes unread and each meets its own rule.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from ripo_jax.rewards import notation
from ripo_jax.rewards.maths import formulas, regions, units

T = TypeVar("T")

_OR = re.compile(r"(?i)\bor\b")
_SEPARATOR = r"(?:[,;] ?)?(?i:\b(?:and|or)\b)|[,;]"
_SIGNS = re.compile(r"\\(pm|mp)(?![a-z])")
_FOR_ALL = re.compile(
    r",? ?(?:\\text\{for\} \\text\{all\}|for all|\\forall) ?[a-z](?: ?\\in ?\\mathbb\{\w\}(?:[_^]\S+)?)?(?=,|$)"
)
_VECTOR = re.compile(r"\\begin\{[pb]matrix\}((?:(?!\\end).)*)\\end\{[pb]matrix\}")
_GREEK = "alpha|beta|gamma|delta|epsilon|zeta|eta|theta|iota|kappa|lambda|mu|nu|xi|rho|sigma|tau|phi|chi|psi|omega|ell"
_INDEX = r"(?:_\w|_\{[^{}]*\})?"
_SYMBOL = re.compile(
    rf"""(?:(?:only|so|thus|hence)\ )?
    (?: (?:\\Delta\ ?|Δ)? (?:[A-Za-zΑ-ω]|\\(?:var)?(?i:{_GREEK})) {_INDEX} (?:\ ?\([\w, ]*\))?  # x, a_n, f(x), Δt
      | (?:m?\ ?\\angle\ ?)? [A-Z]{_INDEX} (?:\ ?[A-Z]{_INDEX}){{0,3}}  # the points of a figure
      | \\?(?:max|min) )""",
    re.VERBOSE,
)
_SUM_OF_LETTERS = re.compile(r"[A-Za-z](?: ?[+-] ?[A-Za-z])*")


class Items(NamedTuple):
    """An answer of several values: a list, a set or a tuple."""

    form: str  # "list" without brackets, "set", or the brackets of a tuple
    items: list[str]


def equal(gold: str, answer: str) -> bool:
    gold = _FOR_ALL.sub("", gold)
    answer = _FOR_ALL.sub("", answer)
    wanted = regions.read(gold)
    given = regions.read(answer)
    if wanted and given and any(span.low != span.high for span in wanted.spans):
        return len(wanted.variables | given.variables) <= 1 and _paired(wanted.spans, given.spans, _same_span)
    if re.search(r"[<>]|\\[lgn]e\b", gold) and bool(_OR.search(gold)) != bool(_OR.search(answer)):
        return False
    return _same_items(gold, answer)


def as_tuple(gold: str) -> str:
    """A bare list of values as a tuple, so that its order counts. Anything else stays as it is."""
    form, items = _items(gold)
    is_values = not (_SIGNS.search(gold) or _OR.search(gold) or re.search(regions.RELATION, gold))
    return f"({', '.join(items)})" if form == "list" and len(items) > 1 and is_values else gold


def _same_span(gold: regions.Span, answer: regions.Span) -> bool:
    return (
        gold.brackets == answer.brackets and _same_value(gold.low, answer.low) and _same_value(gold.high, answer.high)
    )


def _same_items(gold: str, answer: str) -> bool:
    wanted = _items(gold)
    given = _items(answer)
    if wanted == Items("list", [gold]) and given == Items("list", [answer]):
        return _same_statement(gold, answer)
    if (
        len(wanted.items) == 1 < len(given.items) and given.form == "list" and _OR.search(answer)
    ):  # 1/2 or 0.5 is no hedge
        return all(_same_items(gold, item) for item in given.items)
    for single, several in ((wanted, given), (given, wanted)):  # the tuple of x=1, y=2 may have a name: (x, y) = (1, 2)
        if len(single.items) == 1 < len(several.items) and single.form == "list":
            name, value = _named(single.items[0])
            if "=" in value or (name.startswith("(") and _variables(several) not in ([], name[1:-1].split(","))):
                return False
            return bool(name) and (_same_items(value, answer) if single is wanted else _same_items(gold, value))
    if _variables(given) and _OR.search(answer) and not _OR.search(gold):  # x=5 or y=2 says less than both
        return False
    if {wanted.form, given.form} <= {"list", "set"}:
        in_order = _variables(wanted) and not _variables(given)  # 2, 5 does not say that x=5, y=2
        return (_in_order if in_order else _paired)(wanted.items, given.items, _same_items)
    return (
        _fit_as_tuples(wanted, given) and not _OR.search(answer) and _in_order(wanted.items, given.items, _same_items)
    )


def _fit_as_tuples(gold: Items, answer: Items) -> bool:
    """Whether the two forms can stand for one tuple.

    A pair may be an interval, so its brackets count, and it is not the list of two solutions.
    """
    is_pair = len(gold.items) == 2
    if "set" in (gold.form, answer.form):
        return False
    if gold.form == "list":
        return not is_pair or (answer.form in ("()", "<>") and bool(_variables(gold)))
    if answer.form == "list":
        names = _variables(answer)
        is_unnamed = not any(_named(item)[0] for item in answer.items)
        is_interval = is_pair and (gold.form not in ("()", "<>") or any("infty" in item for item in gold.items))
        is_in_order = bool(names) and names == sorted(names)
        return not is_interval and (is_unnamed or is_in_order)
    return not is_pair or gold.form == answer.form or {gold.form, answer.form} == {"()", "<>"}


def _items(text: str) -> Items:
    if vector := _VECTOR.fullmatch(text):
        cells = [cell.strip() for cell in vector[1].split(r"\\") if cell.strip()]
        if "&" not in text and len(cells) > 1:
            return Items("<>", cells)
    if len(items := notation.split(text, _SEPARATOR)) == 1:
        if angled := re.fullmatch(r"\\langle([^=]*)\\rangle", text):
            return Items("<>", notation.split(angled[1], "[,;]"))
        if text and notation.closing(text, text.startswith(r"\{")) == len(text) - 1:
            if text.startswith((r"\{", "{")):
                inner = text.removeprefix("\\")[1:-1].removesuffix("\\").strip()
                return Items("set", _with_both_signs(notation.split(inner, _SEPARATOR)) if inner else [])
            if len(parts := notation.split(text[1:-1], "[,;]")) > 1 and not _SIGNS.search(text):
                return Items(text[0] + text[-1], parts)
    return Items("set", []) if text == r"\emptyset" else Items("list", _with_both_signs(items))


def _with_both_signs(items: list[str]) -> list[str]:
    """1 ± x is two items. With several such signs it is unclear how many, and the item stays as it is."""
    expanded = []
    for item in items:
        is_two = len(_SIGNS.findall(item)) == 1
        expanded += [_SIGNS.sub(sign, item) for sign in "+-"] if is_two else [item]
    return expanded


def _variables(listed: Items) -> list[str]:
    """The names in x=1, y=2. Empty if an item has none, or they are the same but for an index."""
    names = [re.sub(r"_\{?\d\}?", "", _named(item)[0]) for item in listed.items]
    return names if all(names) and len(set(names)) == len(names) > 1 else []


def _named(text: str) -> tuple[str, str]:
    """`x = 3` as x and 3. The name is empty if there is none."""
    name, *rest = notation.split(text, r"(=|\\approx|\\in(?![a-z]))")
    if not rest or not _is_name(name):
        return "", text
    return re.sub(r"[ {}]", "", notation.plain(name)), " ".join(rest[1:])


def _is_name(text: str) -> bool:
    """One symbol, words such as `Total cost`, or a tuple of symbols. A product or a function's value is no name."""
    name = notation.plain(text)
    if name.startswith("(") and name.endswith(")"):
        return all(map(_SYMBOL.fullmatch, notation.split(name[1:-1], ",")))
    if _SYMBOL.fullmatch(name):
        return True
    words = name.split()
    is_prose = text.startswith(r"\text") or any(map(formulas.is_word, words))
    return is_prose and all(word.isalpha() and units.is_noun(word) for word in words)


def _same_statement(gold: str, answer: str) -> bool:
    name, value = _named(gold)
    given_name, given = _named(answer)
    values = _equated(value)
    givens = _equated(given)
    if len(values) > 1 and not (name and all(_is_name(one) or _same_part(values[-1], one) for one in values[:-1])):
        return _same_relation(gold, answer)  # an equation, such as x^2 + y^2 = 1, whose left side counts
    if values and givens and (not name or not given_name or name == given_name):
        claimed = givens if name and not given_name else _claimed(givens)
        if all(_same_part(values[-1], one) for one in claimed) or _same_relation(gold, answer):
            return True
    is_solved = bool(name and values) and formulas.is_constant(values[-1])  # then 2x = 6 is no answer for x = 3
    return not is_solved and _same_relation(gold, answer)


def _equated(text: str) -> list[str]:
    """The sides of a = b = c, less a last `≈ 1.41` that is true. Empty for any other relation."""
    exact, *approximations = notation.split(text, r"\\approx")
    sides, signs = regions.chain(exact)
    value = units.read(sides[-1]).value
    is_true = all(formulas.near(value, units.read(one).value) for one in approximations)
    return sides if is_true and {*signs} <= {"="} else []


def _claimed(sides: list[str]) -> list[str]:
    """The values that a chain asserts. In a + b = 3 + 4 = 7 the first side is only a name."""
    return [side for side in sides[:-1] if not _SUM_OF_LETTERS.fullmatch(side)] + sides[-1:]


def _same_relation(gold: str, answer: str) -> bool:
    wanted, signs = regions.chain(gold)
    given, given_signs = regions.chain(answer)
    if not signs or signs != given_signs:
        return False
    is_symmetric = {*signs} <= {"=", r"\ne"}
    if _in_order(wanted, given, _same_value) or (is_symmetric and _in_order(wanted, given[::-1], _same_value)):
        return True
    if len(signs) > 1 or regions.read(gold) and formulas.is_constant(min(wanted, key=str.isalpha)):
        return False
    return formulas.proportional("{}-({})".format(*wanted), "{}-({})".format(*given), positive=not is_symmetric)


def _same_part(gold: str, answer: str) -> bool:
    """What stands after a name may have items of its own, as in P = (1, 2)."""
    is_single = _items(gold) == Items("list", [gold]) and _items(answer) == Items("list", [answer])
    return _same_value(gold, answer) if is_single else equal(gold, answer)


def _same_value(gold: str, answer: str) -> bool:
    wanted = notation.split(gold, ":")
    given = notation.split(answer, ":")
    if len(wanted) > 2 or len(given) > 2:  # 3:5:7, which a parser would divide out
        shares = [[f"({term})/({terms[0]})" for term in terms] for terms in (wanted, given)]
        return gold == answer or _in_order(shares[0], shares[1], formulas.equal)
    return _same_quantity(gold, answer)


def _same_quantity(gold: str, answer: str) -> bool:
    wanted = units.read(gold)
    given = units.read(answer, wanted.unit)
    if not wanted.unit and re.search(r"\d [A-Za-z]", gold):  # 5 m is a length if the answer says metres
        wanted = units.read(gold, given.unit)
    if not units.agree(wanted.unit, given.unit):
        return False
    if formulas.equal(wanted.value, given.value):
        return True
    if {wanted.unit, given.unit} == {units.PERCENT, units.NONE}:  # 35% is 0.35, as well as 35 with its unit unsaid
        fractions = [f"({one.value})/100" if one.unit else one.value for one in (wanted, given)]
        return (bool(wanted.unit) or formulas.is_share(wanted.value)) and formulas.equal(*fractions)
    # What looks like a unit on one side only may be mathematics: 6\text{ m} for 6m, or 30° for π/6.
    return bool(given.unit) != bool(wanted.unit) and formulas.equal(gold, answer)


def _in_order(golds: Sequence[T], answers: Sequence[T], same: Callable[[T, T], bool]) -> bool:
    return len(golds) == len(answers) and all(map(same, golds, answers))


def _paired(golds: Sequence[T], answers: Sequence[T], same: Callable[[T, T], bool]) -> bool:
    """Whether each gold has an answer of its own, in any order."""
    if len(golds) != len(answers):
        return False
    left = list(answers)
    for gold in golds:
        match = gold if gold in left else next((answer for answer in left if same(gold, answer)), None)
        if match is None:
            return False
        left.remove(match)
    return True
