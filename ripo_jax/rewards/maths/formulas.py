"""Whether two numbers, expressions or matrices are equal: latex2sympy reads them, and math-verify compares them."""

import decimal
import functools
import logging
import math
import re
import string
from collections.abc import Callable
from typing import Any

import math_verify
import sympy
from latex2sympy2_extended import latex2sympy2

from ripo_jax.rewards import notation

# Written without a backslash, these are still no products of letters.
NAMES = {"sin", "cos", "tan", "cot", "sec", "csc", "arcsin", "arccos", "arctan", "sinh", "cosh", "tanh"}
NAMES |= {"sqrt", "log", "ln", "exp", "pi", "alpha", "beta", "theta", "inf", "infinity", "infty"}

_NUMBER_START = r"(?<![\w.^_}])"
_DECIMAL = re.compile(r"([+-]?(?:\d*\.)?\d+)(?: ?\\(?:times|cdot) ?10\^\{([+-]?\d{1,4})\})?")
_SCIENTIFIC = re.compile(r"(?<![\w.^])(\d+\.?\d*|\.\d+)[eE]([+-]?\d{1,4})(?![\w.^])")
_MAY_BE_EULER = re.compile(r"(?!1e)\d+e[+-][1-9]\d*")
# What the parser would drop or misread. Such a formula equals only the same text.
_MISREAD = re.compile(
    r"""' | !! | \^\{?T | (?<![\^_])\d\)?\ ?_  # primes, double factorials, transposes, bases
    | \\(?:p?mod|pm|mp|approx|in|int|partial)(?![a-z]) | \\frac\{d.*\}\{d\ ?[a-z]
    | (?<!_\{)(?<!_)\\text\{ | [^\x00-\u03ff]
    | ^(?!.*[\\^_+=]).*[A-Za-z]\ ?\d | (?<![\d.])0\d{3} | \.\d*\.  # codes, strings of digits, versions""",
    re.VERBOSE,
)
# Letters whose order counts, so that they are no product: words, and the corners of a figure.
_WORDS = re.compile(r"(?!abcd|wxyz)[A-Za-z]{4}|\b[A-Za-z][aeiou][a-z]\b")
_NO_WORDS = re.compile(rf"\\(?:begin|end)(?:\{{\w*\}})+|\\(?!angle|triangle)[a-zA-Z]+|_{notation.GROUP}")
_GAMMA = re.compile(r"(?P<power>\^ ?)?(?<!_)(?<!_\{)\\(?P<letter>gamma|Gamma(?! *\())(?! *_)")

# It warns that its own time limit is off. That limit uses signals; the workers' limit kills the process instead.
logging.getLogger("math_verify").setLevel(logging.ERROR)


def equal(gold: str, answer: str) -> bool:
    return any(_equal(one, other) for one in _readings(gold) for other in _readings(answer))


def proportional(gold: str, answer: str, positive: bool) -> bool:
    """Whether one is a constant times the other, as the two sides of equivalent equations are."""

    def test(one: Any, other: Any) -> bool:
        if not one.free_symbols:
            return False
        ratio = sympy.simplify(one / other)
        return bool(ratio.is_number and ratio.is_finite and (ratio.is_positive if positive else ratio.is_nonzero))

    return _holds(test, _readings(gold)[0], _readings(answer)[0])


def near(exact: str, approximation: str) -> bool:
    """Whether the second is a decimal that is off by less than one in its last place, as what follows ≈ should be."""
    if (number := _decimal(latex := _readings(approximation)[0])) is None:
        return False
    return _holds(lambda a, b: abs(a - b) < sympy.Integer(10) ** number.exponent, _readings(exact)[0], latex)


def is_constant(text: str) -> bool:
    return bool(getattr(_parse(_readings(text)[0]), "is_number", False))


def is_share(text: str) -> bool:
    """Whether it is a number from -1 to 1. A larger one is likelier to be a count, or a number of percent."""
    return _holds(lambda number, one: abs(number) <= one, _readings(text)[0], "1")


def is_word(letters: str) -> bool:
    """Whether a run of letters reads as a word, which xyz, abc and sinx do not."""
    is_function = letters in NAMES or (letters[:-1] in NAMES and letters[-1] in "xyz")
    is_spoken = re.fullmatch(r"(?=.*[aeiouAEIOU])(?!.*xy)[A-Za-z][a-z]{2,}", letters)
    return bool(is_spoken) and not is_function and letters not in string.ascii_lowercase


def _equal(gold: str, answer: str) -> bool:
    if _squeezed(gold) == _squeezed(answer):
        return bool(gold)
    if gold.isalpha() and answer.isalpha():  # `on` is not `no`
        return False
    return _rounds(gold, answer) or _rounds(answer, gold) or _is_float_of(gold, answer) or _holds(_same, gold, answer)


def _squeezed(latex: str) -> str:
    """Without the spaces and braces that change nothing."""
    return re.sub(r"(?<!\d) | (?!\d)", "", re.sub(r"([_^])\{(\w)\}(?!\d)", r"\1\2", notation.plain(latex)))


def _holds(test: Callable[[Any, Any], Any], first: str, second: str) -> bool:
    one = _parse(first)
    other = None if one is None else _parse(second)
    if other is None:
        return False
    try:
        return bool(test(one.doit(), other.doit()))
    except MemoryError:
        raise
    except Exception:  # SymPy raises all kinds on things that cannot be compared, such as a matrix and a set
        return False


def _same(gold: Any, answer: Any) -> bool:
    if isinstance(gold, sympy.MatrixBase):
        return gold.shape == answer.shape and all(map(_same, gold, answer))
    if isinstance(gold, sympy.Expr) and isinstance(answer, sympy.Expr):
        if gold.has(sympy.nan, sympy.zoo) or (gold != answer and _apart(gold - answer)):
            return False
    elif not (isinstance(gold, sympy.Set) and isinstance(answer, sympy.Set)):
        return False
    return gold == answer or math_verify.verify(gold, answer, timeout_seconds=None, raise_on_error=True)


def _apart(difference: Any) -> bool:
    """Whether it is not zero at some point. math-verify would ignore a tiny difference, and be slow on a large one."""
    if difference.is_Rational:
        return difference != 0
    symbols = sorted(difference.free_symbols, key=str)
    point = {symbol: sympy.Rational(37 + 11 * i, 29 + 2 * i) for i, symbol in enumerate(symbols)}
    rough, fine = (difference.evalf(digits, subs=point) for digits in (15, 40))
    # Rounding noise shrinks as the precision grows, and a real difference stays.
    return bool(fine.is_number and fine.is_finite and abs(rough - fine) < abs(fine) / 1000)


def _rounds(rounded: str, exact: str) -> bool:
    """Whether the first is a decimal of six places and four digits, or more, that the second rounds to."""
    if (number := _decimal(rounded)) is None or int(number.exponent) > -6 or len(number.digits) < 4:
        return False
    return _holds(lambda a, b: abs(a - b) <= sympy.Integer(10) ** number.exponent / 2, rounded, exact)


def _decimal(latex: str) -> decimal.DecimalTuple | None:
    match = _DECIMAL.fullmatch(latex)
    return decimal.Decimal(f"{match[1]}e{match[2] or 0}").as_tuple() if match else None


def _is_float_of(gold: str, answer: str) -> bool:
    """Whether the gold is the answer but for the noise of floating point, as 0.30000000000000004 is 0.3."""
    is_float = re.fullmatch(r"-?\d{1,9}\.\d+", gold) and len(gold.replace(".", "").lstrip("-0")) in (16, 17)
    if not is_float or len(answer) == len(gold):
        return False
    return _holds(lambda a, b: abs(a - b) < abs(a) / 10**15, gold, answer)


def _readings(text: str) -> list[str]:
    """The formulas that the text may mean.

    In LaTeX the e of 4.5e33 is Euler's number. Only where it might well be, as in 2e-1, are there two readings.
    """
    powers = _SCIENTIFIC.sub(lambda match: f"{match[1]}\\times10^{{{int(match[2])}}}", text)
    doubtful = any(_MAY_BE_EULER.fullmatch(match[0]) for match in _SCIENTIFIC.finditer(text))
    return [_latex(powers), _latex(re.sub(r"(?<=\d)e(?=[+-])", " e ", text))] if doubtful else [_latex(powers)]


def _latex(text: str) -> str:
    """ASCII maths and LaTeX's short forms, in the one form that the parser reads rightly."""
    text = re.sub(
        r"(?<!_\{)(?<!_)\\text\{(\w+)\}", lambda w: f" {w[1]} " if len(w[1]) == 1 or w[1] in NAMES else w[0], text
    )
    text = re.sub(r"(?<![a-zA-Z\\])[a-z]{2,}", lambda word: f"\\{word[0]}" if word[0] in NAMES else word[0], text)
    text = re.sub(r"\\inf(?:inity)?\b", r"\\infty", text).replace("**", "^").replace("*", r"\cdot ").replace("%", r"\%")
    while opens := re.search(r"(?:\^|\\sqrt(?:\[\d+\])?) ?\(", text):  # 2^(x) becomes 2^{x}, and so for a root
        end = notation.closing(text, opens.end() - 1)
        if not end:
            break
        text = f"{text[: opens.end() - 1]}{{{text[opens.end() : end]}}}{text[end + 1 :]}"
    text = re.sub(r"\^ ?(-?\d+(?:\.\d+)?)(?!\\frac)", r"^{\1}", text)
    text = re.sub(r"(\\sqrt(?:\[\d+\])?) ?(\d+|\w|\\pi)", r"\1{\2}", text)
    text = re.sub(r"\\frac ?(\w|\\[a-z]+)", r"\\frac{\1}", text)
    text = re.sub(rf"\\frac ?({notation.GROUP}) ?(\w|\\[a-z]+)", r"\\frac\1{\2}", text)
    text = re.sub(r"\\frac \{", r"\\frac{", text).replace("} {", "}{")
    text = re.sub(r"\\dot ?\{?(\d)\}?(?:(\d*)\\dot ?\{?(\d)\}?)?", r"\\overline{\1\2\3}", text)
    text = re.sub(r"(?<![\d.])(\d*)\.(\d*) ?(?:\\(?:overline|bar) ?\{?(\d+)\}?|\((\d+)\)$)", _repeating, text)
    text = re.sub(r"^(\d*)\.(\d{0,9}?)(\d{1,9}?)\3{2,}(?:\.\.\.| ?\\ldots)$()", _repeating, text)
    text = re.sub(rf"{_NUMBER_START}(\d+)(?: ?\\frac\{{(\d+)\}}\{{(\d+)\}}| (\d+)/(\d+)(?![\d.^]))", _mixed, text)
    return text.strip()


def _repeating(match: re.Match[str]) -> str:
    """0.1666… is (16 - 1) / 90."""
    whole = match[1]
    fixed = match[2]
    period = match[3] or match[4]
    numerator = int(whole + fixed + period) - int(whole + fixed or 0)
    return rf"(\frac{{{numerator}}}{{{'9' * len(period)}{'0' * len(fixed)}}})"


def _mixed(match: re.Match[str]) -> str:
    whole, numerator, denominator = (int(part) for part in match.groups() if part)
    return rf"({whole}+\frac{{{numerator}}}{{{denominator}}})" if numerator < denominator else match[0]


def _for_gamma(match: re.Match[str]) -> str:
    """Another symbol. The parser takes γ and Γ for one constant, or for the gamma function, so that γ + 1 is 1."""
    symbol = rf"\xi_{{{match['letter']}}}"
    return f"^{{{symbol}}}" if match["power"] else symbol


class _Parser(latex2sympy2._Latex2Sympy):
    """math-verify's parser, called directly: `math_verify.parse` strips letters as units, and folds their case."""

    def parse_number(self, text: str) -> Any:
        """Decimals are exact, so that nothing is rounded unasked."""
        return sympy.Rational(*decimal.Decimal(text).as_integer_ratio())

    def convert_postfix_list(self, arr: list[Any], i: int = 0) -> Any:
        """Factors side by side are multiplied. The original adds two numbers, as if 2(3) were a mixed number."""
        texts = [factor.getText() for factor in arr]
        if any(re.fullmatch(r"[\d.]+", a) and re.match(r"[\d.]", b) for a, b in zip(texts, texts[1:], strict=False)):
            raise ValueError("two numbers side by side are no product")
        first, *others = map(self.convert_postfix, arr)
        return math.prod(others, start=first)


@functools.lru_cache(maxsize=1024)
def _parse(latex: str) -> Any:
    """None if it cannot be read, or not without loss."""
    if re.fullmatch(r"-?(?:0|[1-9]\d*)(?:\.\d+)?", latex):  # most answers, and the parser is slow
        return sympy.Rational(*decimal.Decimal(latex).as_integer_ratio())
    if _MISREAD.search(latex) or _WORDS.search(_NO_WORDS.sub(" ", latex)):
        return None
    if notation.closing(f"({latex})", 0) != len(latex) + 1:  # the parser would be slow to find that out
        return None
    latex = re.sub(r"\\[a-zA-Z]+|d", lambda token: "{d}" if token[0] == "d" else token[0], latex)  # no differential
    latex = _GAMMA.sub(_for_gamma, latex.replace("Γ", r"\Gamma ").replace("γ", r"\gamma "))
    config = latex2sympy2.ConversionConfig(lowercase_symbols=False)
    try:
        return _Parser(is_real=True, convert_degrees=True, config=config).parse(latex)
    except MemoryError:
        raise
    except Exception:  # it raises no narrower kind
        return None
