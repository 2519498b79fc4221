"""Rewrites the ways that people and models write an answer into LaTeX that math-verify reads rightly."""

import re

_SYMBOLS = str.maketrans(
    {"−": "-", "×": r"\times ", "·": r"\cdot ", "π": r"\pi ", "∞": r"\infty ", "∪": r"\cup ", "±": r"\pm "}
    | {"≤": r"\le ", "≥": r"\ge ", "°": r"^\circ ", "，": ",", "（": "(", "）": ")", "＜": "<", "＞": ">"}
)
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        r"(?<!\\)\$|(?<!\\)\\[()]": "",  # maths delimiters
        r"(?<=\d)(?:\\[,; ]|,\\!|\{,\}| )(?=\d{3}(?!\d))": "",  # thousands separators
        r"\\[bB]igg?[lr]?(?![a-zA-Z])": "",
        r"\\([lg]eq)slant": r"\\\1",
        r"√(\d+)": r"\\sqrt{\1}",
        r"(?<=\d)\^\{?\\(?:text|mathrm)\{(?:st|nd|rd|th)\}\}?\s*$": "",  # an ordinal
        r"^\s*(?:\\left)?\\\{\s*[a-z]\s*(?:\||\\mid)([^|]*?)(?:\\right)?\\\}\s*$": r"\1",  # {x | x < 1} is x < 1
    }.items()
]
_SCIENTIFIC = re.compile(r"(?<![\w.^])(\d+\.?\d*|\.\d+)[eE]([+-]?\d{1,4})(?![\w.^])")
_MAY_BE_EULER = re.compile(r"(?!1e)\d+e[+-][1-9]\d*")
_UNIT = r"\\(?:text|mathrm|mbox)\w*\{[^{}]*\}"
_LAST_UNIT = re.compile(rf"{_UNIT}(?:\^\{{?\d\}}?)?\s*$")
_INNER_UNIT = re.compile(rf"(?<=[\d}}])(?:\s|\\[ ,;])*{_UNIT}(?:[\s,]|\\[ ,;]|\\quad)*(?=-?\d|\\d?frac|\\sqrt)")


def readings(latex: str) -> list[str]:
    """In LaTeX the e of 4.5e33 is Euler's number. Only where it might well be, as in 2e-1, are there two readings."""
    latex = latex.translate(_SYMBOLS)
    for pattern, replacement in _REWRITES:
        latex = pattern.sub(replacement, latex)
    latex = latex.strip()
    powers = _SCIENTIFIC.sub(lambda match: f"{match[1]}\\times10^{{{int(match[2])}}}", latex)
    doubtful = any(_MAY_BE_EULER.fullmatch(match[0]) for match in _SCIENTIFIC.finditer(latex))
    return [powers, re.sub(r"(?<=\d)e(?=[+-])", " e ", latex)] if doubtful else [powers]


def listed(latex: str) -> str:
    """`7 goats and 4 sheep` as `7, 4 sheep`. math-verify would take all that follows the 7 for its unit."""
    return _INNER_UNIT.sub(", ", latex) if _LAST_UNIT.search(latex) else latex
