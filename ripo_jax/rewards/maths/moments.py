"""Dates and times of day, which a parser of mathematics would take for differences and ratios."""

import re

from ripo_jax.rewards import notation

MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {name[:length]: n for n, name in enumerate(MONTHS.split(), 1) for length in (3, 4, 9)}
_DAY = r"(?P<day>\d\d?)(?:\^?\{?(?:st|nd|rd|th)\}?)?"
_MONTH = rf"(?P<month>{'|'.join(_MONTH_NUMBERS)})\.?"
_YEAR = r"(?:(?:, ?| |-)(?P<year>\d{4}))?"
_DATES = [
    re.compile(r"(?P<year>\d{4})(?P<mark>[-/.])(?P<month>\d\d?)(?P=mark)(?P<day>\d\d?)"),
    re.compile(r"(?P<year>\d{4}) ?年 ?(?P<month>\d\d?) ?月 ?(?P<day>\d\d?) ?日"),
    re.compile(rf"{_MONTH} ?{_DAY}{_YEAR}"),
    re.compile(rf"(?:the )?{_DAY}(?: of |[ -])?{_MONTH}{_YEAR}"),
]
_YEAR_LAST = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4})")
_TIME = re.compile(r"(\d\d?)(?::([0-5]\d)(?::([0-5]\d))?)? ?(?:([ap])\.? ?m|(o'clock))?")
_NAMED_TIMES = {"noon": "12 pm", "12 noon": "12 pm", "midnight": "12 am", "12 midnight": "12 am"}


def date(text: str) -> tuple[int, int, int, bool] | None:
    """Year (0 if none is given), month, day, and whether the last two might be the other way round, as in 3/5/2024."""
    text = notation.plain(text).lower()
    if match := _YEAR_LAST.fullmatch(text):
        first = int(match[1])
        second = int(match[3])
        year = int(match[4])
        if max(first, second) <= 12:
            return year, first, second, first != second
        return year, min(first, second), max(first, second), False
    for form in _DATES:
        if match := form.fullmatch(text):
            return (
                int(match["year"] or 0),
                int(_MONTH_NUMBERS.get(match["month"], match["month"])),
                int(match["day"]),
                False,
            )
    return None


def time_of_day(text: str) -> tuple[int, int, int] | None:
    """Hours, minutes and seconds. Without a.m. or p.m. the clock has 24 hours."""
    text = re.sub(" ?: ?", ":", notation.plain(text).lower())
    if not (match := _TIME.fullmatch(_NAMED_TIMES.get(text, text))) or not any(match.groups()[1:]):
        return None
    hours, minutes, seconds = (int(part or 0) for part in match.groups()[:3])
    if match[4] and hours <= 12:
        hours = hours % 12 + (12 if match[4] == "p" else 0)
    elif match[4] or hours > 24:
        return None
    return hours, minutes, seconds
