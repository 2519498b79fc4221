r"""Gives one spelling to what people and models write in many: Unicode, spacing, fonts, thousands separators.

Afterwards each word that was in a text font stands in a `\text{...}` of its own, with digits and signs outside.
"""

import re
import unicodedata

DASHES = str.maketrans(dict.fromkeys("−–—‐‑‒﹣－", "-"))
VULGAR_FRACTIONS = "¼-¾⅐-⅞"
THOUSANDS_SEPARATOR = r"(?:,\\! ?|\{,\}|\\[,; ]|[~\u00a0\u2009\u202f])"  # and a comma or a space, in some places
GROUP = r"\{(?:[^{}]|\{[^{}]*\})*\}"  # with at most one level of braces inside
WORD = r"[^\W\d_]+"

_COMMANDS = {"×": "times", "·": "cdot", "⋅": "cdot", "÷": "div", "π": "pi", "∞": "infty", "∪": "cup", "∩": "cap"}
_COMMANDS |= {"±": "pm", "∓": "mp", "≤": "le", "⩽": "le", "≥": "ge", "⩾": "ge", "≠": "ne", "≈": "approx", "∈": "in"}
_COMMANDS |= {"∅": "emptyset", "√": "sqrt", "∛": "sqrt[3]", "∜": "sqrt[4]", "ℝ": "mathbb{R}", "ℤ": "mathbb{Z}"}
_SYMBOLS = DASHES | str.maketrans(
    {symbol: f"\\{command} " for symbol, command in _COMMANDS.items()}
    | {"°": r"^\circ ", "º": r"^\circ ", "℃": r"^\circ C", "℉": r"^\circ F", "⁄": "/", "∶": ":"}
    | {"′": "'", "’": "'", "、": ",", "。": ".", "⟨": r"\langle ", "⟩": r"\rangle "}
)
_SYNONYMS = {"leq": "le", "leqslant": "le", "geq": "ge", "geqslant": "ge", "neq": "ne", "varnothing": "emptyset"}
_SYNONYMS |= {"dfrac": "frac", "tfrac": "frac", "cfrac": "frac", "dbinom": "binom", "tbinom": "binom"}
_SYNONYMS |= {"lbrace": "{", "rbrace": "}", "backslash": "setminus", "dots": "ldots", "cdots": "ldots"}
_REPLACEMENTS = (
    {f"\\{name}": f"\\{synonym}" for name, synonym in _SYNONYMS.items()}
    | dict.fromkeys(["$", r"\(", r"\)", r"\[", r"\]", r"\!", r"\displaystyle", r"\boxed", r"\fbox"], "")
    | dict.fromkeys([r"\left", r"\middle", r"\right"], "")
    | {f"\\{size}{side}": "" for size in ("big", "Big", "bigg", "Bigg") for side in ("", "l", "r")}
    | dict.fromkeys([*[r"~", r"\,", r"\;", r"\:", r"\quad", r"\qquad", r"\rm", r"\bf"], "\\ "], " ")
    | {r"\%": "%", r"\lt": "<", r"\gt": ">", r"\degree": r"^\circ", r"\textdegree": r"^\circ", r"\lor": " or "}
    | {r"\textdollar": r"\$", r"\euro": "€", r"\pounds": "£", r"\&": "&", r"\_": "_"}
)
_TOKEN = re.compile(r"\\[a-zA-Z]+|\\.|[$~]")
_FONT = re.compile(
    rf"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:rm|bf|it|sf|tt)|mbox|boldsymbol|emph|underline) ?({GROUP})"
)
_GROUPED = re.compile(rf"(?<![\d.^_])(?<!\d )[1-9]\d{{0,2}}(?:(?:{THOUSANDS_SEPARATOR}| )\d{{3}})+(?!\d| \d|/)")
_COMMA_GROUPED = re.compile(r"(?<![\d.^_])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!\d|,\d)")


def tidy(text: str) -> str:
    text = " ".join(_without_unicode(_GROUPED.sub(_joined, text.strip())).split())
    if text.count("$") == 1 and re.match(r"-?\$[\d.]", text):  # a price, and no delimiter
        text = text.replace("$", r"\$")
    if r"\begin" not in text:
        text = re.sub(r"\\\\(?=[a-zA-Z]{2})", r"\\", text)  # escaped once too often
    text = _TOKEN.sub(lambda token: _REPLACEMENTS.get(token[0], token[0]), text)
    text = re.sub(r"\^ ?\{ ?\\circ ?\}", r"^\\circ ", text).replace("{,}", ",").replace("{:}", ":")
    text = re.sub(r"\^\{?((?:\\prime ?)+)\}?", lambda primes: "'" * primes[1].count("prime"), text)
    text = " ".join(_words_marked(text).split())
    if not re.search(r"[(\[]|\\\{|\\langle", text):  # in brackets, as in (1,100), a comma parts two items
        text = _COMMA_GROUPED.sub(_digits, text)
    text = text.strip("*` ") or text
    text = text if text.endswith("...") else text.rstrip(". ")
    while text.startswith("{") and closing(text, 0) == len(text) - 1 and "," not in text:
        text = text[1:-1].strip()
    return text


def plain(text: str) -> str:
    """A tidy text without the marks of its words."""
    return re.sub(r"\\text\{([^{}]*)\}", r"\1", text)


def closing(text: str, start: int) -> int | None:
    """Where the bracket that opens at `start` closes. Any kind closes any other, as in [0, 1)."""
    depth = 0
    for place in range(start, len(text)):
        depth += (text[place] in "([{") - (text[place] in ")]}")
        if depth == 0:
            return place
    return None


def split(text: str, separator: str) -> list[str]:
    """As `re.split`, but only outside brackets."""
    parts = []
    start = 0
    depth = 0
    for match in re.finditer(rf"(?P<opens>[(\[{{]|\\langle)|(?P<closes>[)\]}}]|\\rangle)|{separator}", text):
        if match["opens"] or match["closes"]:
            depth += 1 if match["opens"] else -1
        elif depth == 0:
            parts += [text[start : match.start()].strip(), *match.groups()[2:]]
            start = match.end()
    return [*parts, text[start:].strip()]


def _joined(number: re.Match[str]) -> str:
    """`100 200` may as well be two numbers, which `100 000` and `7 250` hardly are."""
    return number[0] if re.fullmatch(r"\d{3}(?:\\? [1-9]\d\d)+", number[0]) else _digits(number)


def _digits(number: re.Match[str]) -> str:
    return re.sub(r"\D", "", number[0])


def _without_unicode(text: str) -> str:
    """Powers, indices and fractions come first, since Unicode's own normal form turns 3² into 32."""
    if text.isascii():
        return text
    text = re.sub("[⁰¹²³⁴-⁹⁺⁻ⁿ]+", lambda run: f"^{{{_normal(run[0])}}}", text)
    text = re.sub("[₀-₉₊₋ₙ]+", lambda run: f"_{{{_normal(run[0])}}}", text)
    text = re.sub(f"[{VULGAR_FRACTIONS}]", lambda sign: r"\frac{" + _normal(sign[0]).replace("⁄", "}{") + "}", text)
    text = re.sub(r"([√∛∜]) ?(\d+(?:\.\d+)?)", r"\1{\2}", text)
    text = re.sub("(?:\\d\u0305)+", lambda run: r"\overline{" + _digits(run) + "}", text)
    return _normal(text.translate(_SYMBOLS)).translate(DASHES)


def _normal(text: str) -> str:
    return unicodedata.normalize("NFKC", text)


def _words_marked(text: str) -> str:
    """Fonts may be nested and take several passes, during which words are held between control characters."""

    def mark(word: re.Match[str]) -> str:
        if word[0].lower() in ("and", "or"):
            return f" {word[0]} "
        return word[0] if word[0][0] in "\\\x02" else f"\x02{word[0]}\x03"

    text = re.sub(r"\\(?:mathbf|mathit|boldsymbol) ?\{([A-Za-z])\}", r" \1", text)  # a variable
    count = 1
    while count:
        text, count = _FONT.subn(lambda font: re.sub(rf"\\[a-zA-Z]+|\x02\w+\x03|{WORD}", mark, font[1][1:-1]), text)
    return text.replace("\x02", r"\text{").replace("\x03", "}")
