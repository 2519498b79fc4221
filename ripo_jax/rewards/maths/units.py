"""Parts a quantity into its value and its unit. Units are compared by name and power, and never converted."""

import collections
import re
import string
from typing import NamedTuple

from ripo_jax.rewards import notation
from ripo_jax.rewards.maths import formulas

Unit = frozenset[tuple[str, int]]  # names with their powers
NONE: Unit = frozenset()
PERCENT: Unit = frozenset({("percent", 1)})

# The first spelling of each is its name. Plurals in -s need no entry.
_SPELLINGS = """meter metre m 米, centimeter centimetre cm 厘米, millimeter millimetre mm 毫米,
    kilometer kilometre km 千米 公里, nanometer nanometre nm, micrometer micrometre micron μm, decimeter dm,
    inch inches in, foot feet ft, yard yd, mile mi, hectare ha, gram g 克, kilogram kg 千克 公斤, milligram mg,
    pound lb £, ounce oz, tonne ton t, liter litre l L, milliliter millilitre ml mL, gallon gal,
    second sec s 秒, millisecond ms, minute min 分钟, hour hr h 小时, day d 天, week wk, month, year yr,
    degree deg 度, radian rad, celsius C centigrade, fahrenheit F, kelvin K, percent pct %,
    dollar usd $, cent ¢, euro eur €, yuan ¥ 元, rupee ₹, newton N, joule J, kilojoule kJ, watt W, kilowatt kW,
    volt V, ampere amp A, ohm Ω, hertz Hz, pascal Pa, kilopascal kPa, mole mol, molar M, tesla T,
    electronvolt eV, calorie cal, kilocalorie kcal, atmosphere atm, erg"""
_NAMES = {spelling: entry.split()[0] for entry in _SPELLINGS.split(",") for spelling in entry.split()}
_ABBREVIATIONS = {"mph": "mile/hour", "kph": "km/hour", "kmph": "km/hour", "cc": "cm^3", "平方米": "m^2"}
_UNLIKE_PRODUCTS = {"cm", "mm", "km", "kg", "ml", "mL", "Hz", "ft", "lb", "oz", "am", "pm"}  # 2mg may well be one
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALES |= {"lakh": 10**5, "crore": 10**7, "百": 100, "千": 10**3, "万": 10**4, "亿": 10**8}
_POWERS_BEFORE = {"square": 2, "sq": 2, "cubic": 3, "cu": 3}
_POWERS_AFTER = {"squared": 2, "cubed": 3}
# Any other word is taken to name what is counted. These change the value, or doubt it.
_NO_UNITS = re.compile(
    r"""(?:or|and|not|no|nor|but|if|unless|otherwise|else|either|maybe|perhaps|possibly|probably|wrong|false|incorrect
    |least|most|than|above|below|over|under|plus|minus|negative|factorial|root|repeating|recurring|base|mod|modulo
    |zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|(?:thir|four|fif|six|seven|eigh|nine)teen
    |(?:twen|thir|for|fif|six|seven|eigh|nine)ty|half|halve|third|(?:four|fif|six|seven|eigh|nin|ten)th
    |(?:dozen|hundred|thousand|\w*illion)(?:th)?|mn|bn|mil|mio|grand|permille|bce?
    |doubled|tripled|halved|never|cannot|wait|actually|mistake)s?|.*[或不零一二三四五六七八九十百千万亿].*""",
    re.VERBOSE,
)
_VERBS = {"is", "was", "seems", "looks", "fails", "would", "could", "might", "should", "does"}  # said of the value
# One side may have these and the other not.
_QUALIFIERS: Unit = frozenset(
    (word, 1) for word in ("old", "each", "apiece", "total", "altogether", "long", "wide", "tall")
)
_MONEY = {"dollar", "cent", "euro", "pound", "yuan", "rupee"}
_AFTER_PRICE = re.compile(
    r"[ (]*(?:$|/|(?:per|each|every|apiece|in|for|on|total|altogether|more|left|profit|daily|weekly|monthly)\b)"
)

_CURRENCY = re.compile(r"(-?) ?(\\\$|[€£¥₹]) ?(.+)")
_ORDINAL = re.compile(
    r"(?<=\d)(?:\^\{(?:\\text\{)?(?:st|nd|rd|th)\}?\}|\^?\\text\{(?:st|nd|rd|th)\}|st|nd|rd|th)(?= |$)"
)
_FRACTION = re.compile(r"\\frac\{ ?(\\text\{\w+\}) ?\}\{ ?(\\text\{\w+\}(?:\^\d|\^\{\d\})?) ?\}$")
_START = re.compile(rf"\\text\{{|\^\\circ|\\mu\b|\\Omega\b|[%¢€£]|(?<![^\W\d]|\\){notation.WORD}")
_PART = re.compile(
    rf" ?(?:(?P<word>{notation.WORD}|[%¢€£$¥₹])|\^\{{?(?P<power>-?\d)\}}?|(?P<per>/)"
    r"|\\cdot|[.()*]|(?<=s)'|'s\b|-(?=\w))"
)


class Quantity(NamedTuple):
    """A value, as text, with its unit."""

    value: str
    unit: Unit


def read(text: str, expected: Unit = NONE) -> Quantity:
    """Splits a text into its value and its unit.

    The t of 5t is a variable. Single letters are a unit only in a text font, or where that unit is `expected`.
    """
    text = _FRACTION.sub(r"\1/\2", _ORDINAL.sub("", text))
    currency = ""
    if priced := _CURRENCY.fullmatch(text):
        text = priced[1] + priced[3]
        currency = priced[2][-1]
    for start in _START.finditer(text, 1):
        value = text[: start.start()].rstrip("( ")
        tail = text[start.start() :]
        if not _may_have_unit(value, tail):
            continue
        scale, rest = _scale(_spelt_out(tail))
        unit = _price_unit(currency, rest) if currency else _unit(rest)
        if unit is None:
            continue
        is_expected = bool(unit) and unit == expected
        if scale > 1 or is_expected or _is_marked(value, text[len(value) :]):
            return Quantity(value if scale == 1 else rf"({value})\cdot {scale}", unit)
    return Quantity(text, _unit(currency) or NONE)


def agree(gold: Unit, answer: Unit) -> bool:
    """Whether two units agree. Either may go unsaid, and so may the scale of a temperature."""
    said = [{name for name, _ in unit} for unit in (gold, answer)]
    if {"degree"} in said and said[0] | said[1] in ({"degree", "celsius"}, {"degree", "fahrenheit"}):
        return True
    if not gold or not answer:
        return True
    one_holds_the_other = gold <= answer or answer <= gold
    return one_holds_the_other and (gold ^ answer) <= _QUALIFIERS


def is_noun(word: str) -> bool:
    """Whether the word may name a thing, and neither changes a value nor doubts it."""
    return not _is_no_unit(word, is_first=False)


def _price_unit(currency: str, text: str) -> Unit | None:
    """The currency. None unless the words after the price leave it as it is, which `M` and `cents` do not."""
    unit = _unit(text)
    money = _unit(currency) or NONE
    if unit is None or any(name in _MONEY and power > 0 for name, power in unit - money):
        return None
    first, _, rest = text.strip("( )").partition(" ")
    after_price = rest if _unit(first) == money else text
    if not _AFTER_PRICE.match(after_price):
        return None
    return money | (unit & _QUALIFIERS)


def _may_have_unit(value: str, tail: str) -> bool:
    if tail.startswith(r"^\circ") and re.search(r"sin|cos|tan|cot|sec|csc|[a-z] ?[+-]", value):  # that term's alone
        return False
    ends = r"[\w})\]!]$" if tail.startswith(r"\text") else r"(?:[\d})]|pi)$"
    opened = sum(map(value.count, "([{")) - sum(map(value.count, ")]}"))
    has_words = re.search(r"(?<!_\{)(?<!_)\\text\{\w\w", value)
    return bool(re.search(ends, value)) and not opened and not has_words


def _is_marked(value: str, tail: str) -> bool:
    """Whether what follows the value can only be a unit, and no product of variables."""
    if re.match(r"[ (]*(?:\\text|\^\\circ|\\mu ?\\text|\\Omega|%|[^\x00-\u03ff]|[¢£])|\s+[a-z]+/(?:s|h)\b", tail):
        return True
    match = re.match(rf"[ (]*({notation.WORD})", tail)
    if not match or re.search(r"(?<![\d\\a-z])[A-Za-z]|.\+", value):  # beside variables, letters are variables
        return False
    word = match[1]
    is_apart = tail.startswith(" ")
    is_known = _name(word) in _NAMES.values() or word in _ABBREVIATIONS | _POWERS_BEFORE
    if len(word) <= 2:
        is_decimal = bool(re.fullmatch(r"-?[\d.]+(?:e[+-]?\d+| ?\\times ?10\^\d+)?", value))  # unlike 1/2 mg
        return word in _UNLIKE_PRODUCTS or (len(word) == 2 and is_known and is_apart and is_decimal)
    is_word = word not in string.ascii_lowercase and (len(word) > 3 or word[1] in "aeiou")
    return is_known or (is_apart and is_word)


def _spelt_out(tail: str) -> str:
    text = notation.plain(tail.replace(r"}\text", r"} \text")).replace(r"^\circ", " degree ").replace("per cent", "%")
    text = re.sub(r"(?i)\b([ap])\. ?m\b", r"\1m", re.sub(r"\\mu ?", "μ", text).replace(r"\Omega", "Ω"))
    return " ".join(_ABBREVIATIONS.get(word, word) for word in text.split())


def _scale(text: str) -> tuple[int, str]:
    """The factor that the first words stand for, and the rest."""
    match = re.match(rf"(?i)({'|'.join(_SCALES)})(?![a-z米克])", text)
    if not match:
        return 1, text
    scale, rest = _scale(text[match.end() :].strip())
    return _SCALES[match[1].lower()] * scale, rest


def _unit(text: str) -> Unit | None:
    """None if the text is anything but a unit or the name of what is counted."""
    parts = list(_PART.finditer(text))
    if "".join(part[0] for part in parts) != text or len(parts) > 12:
        return None
    factors: list[tuple[str, int]] = []
    sign = power = 1
    for part in parts:
        word = part["word"] or ""
        if part["per"] or word == "per":
            sign = -1
        elif word in _POWERS_BEFORE and part is not parts[-1]:
            power = _POWERS_BEFORE[word]
        elif part["power"] or word in _POWERS_AFTER:
            if not factors:
                return None
            name, before = factors.pop()
            factors.append((name, before * int(part["power"] or _POWERS_AFTER[word])))
        elif word:
            if word not in _NAMES and _is_no_unit(word, is_first=not factors):
                return None
            factors.append((_name(word), sign * power))
            power = 1
    powers: collections.Counter[str] = collections.Counter()
    for name, power in factors:
        powers[name] += power
    if powers.keys() & {"celsius", "fahrenheit"}:
        del powers["degree"]
    return frozenset(powers.items())


def _is_no_unit(word: str, is_first: bool) -> bool:
    is_variable = len(word) == 1 and word < "\u0400" and (is_first or word != "a")  # but "dollars a day"
    is_verb = is_first and word.lower() in _VERBS
    return is_variable or is_verb or word in formulas.NAMES or bool(_NO_UNITS.fullmatch(word.lower()))


def _name(word: str) -> str:
    """Case counts in symbols, where mW is not MW, and not in words."""
    if word in _NAMES or (len(word) <= 3 and not word.islower() and word.lower() not in ("usd", "eur", "am", "pm")):
        return _NAMES.get(word, word)
    word = word.lower()
    singular = re.sub(r"(?<=..)(?<!s)s$", "", re.sub(r"ies$", "y", re.sub(r"(?<=[xh])es$", "", word)))
    return _NAMES.get(word) or _NAMES.get(singular, singular)
