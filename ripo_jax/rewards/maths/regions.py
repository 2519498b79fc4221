"""Reads a set of real numbers, whether it is written with intervals, with inequalities or as {x | ...}."""

import re
from typing import NamedTuple

from ripo_jax.rewards import notation

RELATION = r"(<=|>=|(?<= )!=|[<>=]|\\(?:le|ge|ne)(?![a-z]))"
_SPELLINGS = {"<=": r"\le", ">=": r"\ge", "!=": r"\ne"}
_FLIPPED = {">": "<", r"\ge": r"\le"}
_VARIABLE = r"(?:[A-Za-df-z]|\\(?:alpha|beta|theta|lambda|mu|omega|phi|varphi))(?:_\w|_\{\w+\})?"
_LOW = r"-\infty"
_HIGH = r"\infty"


class Span(NamedTuple):
    """One interval of the number line."""

    brackets: str  # such as "[)"
    low: str
    high: str


class Region(NamedTuple):
    """A union of intervals."""

    variables: set[str]  # empty if it names none
    spans: list[Span]


def chain(text: str) -> tuple[list[str], list[str]]:
    """The sides of a relation and the signs between them. One that descends is turned round."""
    parts = notation.split(text, RELATION)
    sides = parts[::2]
    signs = [_SPELLINGS.get(sign, sign) for sign in parts[1::2]]
    if _FLIPPED.keys() & signs and not {"<", r"\le"} & {*signs}:
        return sides[::-1], [_FLIPPED.get(sign, sign) for sign in reversed(signs)]
    return sides, signs


def read(text: str) -> Region | None:
    variables = set()
    if built := re.fullmatch(rf"\\\{{ ?({_VARIABLE}) ?(?:\\in ?\\mathbb\{{R\}} ?)?(?:\||\\mid|:)([^|]*)\\\}}", text):
        text = built[2]
    spans = []
    for piece in notation.split(text, r"\\cup|(?<=[)\]]) ?U ?(?=[(\[])|,? ?\bor\b"):
        if named := re.fullmatch(rf"({_VARIABLE}) ?(?:\\in(?![a-z])|=(?= ?[(\[].*,)) ?(.*)", piece):
            variables.add(named[1])
            piece = named[2]
        if not (region := _interval(piece) or _inequality(piece)):
            return None
        variables |= region.variables
        spans += region.spans
    return Region(variables, spans) if len(variables) <= 1 else None


def _interval(text: str) -> Region | None:
    if whole := re.fullmatch(
        r"\\mathbb ?\{?R\}?(?: ?(?:\\setminus|-) ?\\\{([^,]*)\\\})?|all real numbers", notation.plain(text)
    ):
        return Region(set(), _all_but(whole[1]) if whole[1] else [Span("()", _LOW, _HIGH)])
    if notation.closing(text, text.startswith("\\{")) != len(text) - 1 or len(text) < 3:
        return None
    if text.startswith(r"\{"):
        return Region(set(), [Span("[]", point, point) for point in notation.split(text[2:-2], ",")])
    ends = notation.split(text[1:-1], "[,;]")
    return Region(set(), [Span(text[0] + text[-1], *ends)]) if text[0] in "([" and len(ends) == 2 else None


def _inequality(text: str) -> Region | None:
    """Only one that is solved for its variable, so that copying the question's own earns nothing."""
    if len(notation.split(text, r"[,;]|\band\b")) > 1:
        return None
    sides, signs = chain(text)
    alone = [bool(re.fullmatch(_VARIABLE, side)) for side in sides]
    if len(sides) == 2 and sum(alone) == 1:
        variable, bound = sides if alone[0] else sides[::-1]
        if signs[0] in ("=", r"\ne"):
            return Region({variable}, [Span("[]", bound, bound)] if signs[0] == "=" else _all_but(bound))
        sides, signs = ([_LOW, *sides], ["<", *signs]) if alone[0] else ([*sides, _HIGH], [*signs, "<"])
    elif len(sides) != 3 or not alone[1]:
        return None
    if not {*signs} <= {"<", r"\le"}:
        return None
    brackets = ("(" if signs[0] == "<" else "[") + (")" if signs[1] == "<" else "]")
    return Region({sides[1]}, [Span(brackets, sides[0], sides[2])])


def _all_but(point: str) -> list[Span]:
    return [Span("()", _LOW, point), Span("()", point, _HIGH)]
