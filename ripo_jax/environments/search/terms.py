"""Splits text into the terms that BM25 counts."""

import unicodedata

import regex

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_RUN = regex.compile(rf"([{_UNSPACED}]+)|([^\W_{_UNSPACED}]+)")  # unlike `re`, it keeps vowel signs inside words
_ACCENT = regex.compile("[\u0300-\u036f]")


def split(text: str) -> list[str]:
    """Words without case or accents. Where spaces do not mark the words: each character, and each pair of them."""
    text = unicodedata.normalize("NFC", _ACCENT.sub("", unicodedata.normalize("NFKD", text).casefold()))
    terms = []
    for run, word in _RUN.findall(text):
        terms += [word] if word else [*run, *map(str.__add__, run, run[1:])]
    return terms
