"""Words, and sequences of words, letters or digits. Their order counts, which it would not in a product or a set."""

import re
import unicodedata

from ripo_jax.rewards import notation
from ripo_jax.rewards.maths import formulas, moments, structures

_VERDICTS = {"yes", "no", "true", "false"}
_DAYS = "monday tuesday wednesday thursday friday saturday sunday"
_CASELESS = {*_VERDICTS, *_DAYS.split(), *moments.MONTHS.split()}
_QUOTED = r"""(?:"[^"]*"|'[^']*')"""
_QUOTED_LIST = re.compile(rf"\[ ?{_QUOTED}(?: ?, ?{_QUOTED})* ?\]")
_CODE = re.compile(
    r"""\d+(?:[\ ]\d+)+  # 1 2 3
    | \d+(?:-\d+)+ | \d+(?:[./]\d+){2,}  # 555-1234, 1.2.3
    | (?!0[2-9]\d$|01[2-9]$)0\d+  # 0110, but not 025, which is AIME's way to write 25
    | [01][A-Z][0-9A-Z]*  # 1F, which nobody writes for a product
    | \d+[A-F]{2,}  # 3AF
    | [A-Z](?:\ ?-\ ?[A-Z]){2,}  # the route A-B-C
    | (?![\d.]+[eE]\d+$)(?=.*[A-Za-z]\d)[0-9A-Za-z]+  # H2O, but not 4e5""",
    re.VERBOSE,
)


def is_text(gold: str) -> bool:
    text = notation.plain(gold)
    if _QUOTED_LIST.fullmatch(text):
        return True
    runs = re.findall(notation.WORD, text)
    has_long_run = any(len(run) > 1 for run in runs)
    if has_long_run and all(run.lower() in formulas.NAMES or len(run) == 1 for run in runs):
        return False  # pi, sin x
    items = [] if re.search(r"[\\^_+=]", text) else re.split(" ?[,;] ?", text)
    if any(_CODE.fullmatch(item) or (item.isalpha() and len(item) > 2) for item in items):
        return True
    # Hyphens and brackets are signs of a formula, as in ad-bc, unless there are real words beside them.
    is_prose = any(len(run) > 3 or formulas.is_word(run) for run in runs) or r"\text" in gold or "'" in text
    punctuation = " ,;.'\"“”" + ("-()[]!?:&/" if is_prose and has_long_run else "")
    letters = [character for character in text if character not in punctuation]
    return len(letters) > 1 and all(unicodedata.category(letter)[0] in "LM" for letter in letters)


def equal(gold: str, answer: str) -> bool:
    wanted = _words(gold)
    given = _words(answer)
    if "and" not in wanted and given[-2:-1] == ["and"]:
        del given[-2]
    if any(len(word) > 2 or word.lower() in _VERDICTS for word in wanted):
        wanted = [*map(_without_capital, wanted)]
        given = [*map(_without_capital, given)]
    are_letters = all(len(word) == 1 and word.isalpha() for word in wanted)
    if wanted == given or (are_letters and ["".join(wanted)] == given):
        return True
    # Letters such as xy may be a product, if the answer shows that it means one.
    may_be_product = re.fullmatch(r"[A-Za-z] ?[A-Za-z]|[b-df-hj-np-tv-z]{3}", gold) and gold.lower() not in _VERDICTS
    return bool(may_be_product and re.search(r"\\cdot|\\times|[*=]", answer)) and structures.equal(gold, answer)


def _words(text: str) -> list[str]:
    text = re.sub(r"(?<=[A-Z]) ?- ?(?=[A-Z])", "-", notation.plain(text))
    if text[0] + text[-1] in ("[]", "()"):
        text = text[1:-1]
    return [word for part in re.split(r"[ ,;]", text) if (word := part.strip("\"'“”‘`"))]


def _without_capital(word: str) -> str:
    """The word without a leading capital. Other capitals count, as in pH or CO."""
    return word.lower() if word.istitle() or word.lower() in _CASELESS else word
