"""A generated task after verl's `char_count` recipe: how often a letter occurs among 5 to 20 that are joined by dashes.

The length is uniform, and so is the count, from 1 to the length. No problem comes twice, so the splits share none.
"""

import functools
import random
import string

from ripo_jax.core.problem import Row, Rows

_LENGTHS = range(5, 21)
_PROBLEMS = 10_000
_HELD_OUT = 1_000


def train() -> Rows:
    return (_row(*problem) for problem in _problems()[_HELD_OUT:])


def test() -> Rows:
    """The first drawn, which hardly repeat. Only 416 words are all of one letter, so `train` runs short of those."""
    return (_row(*problem) for problem in _problems()[:_HELD_OUT])


@functools.cache
def _problems() -> list[tuple[str, str]]:
    """Each is a letter and a word."""
    rng = random.Random(0)
    distinct: dict[tuple[str, str], None] = {}
    while len(distinct) < _PROBLEMS:
        distinct[_drawn(rng)] = None
    return list(distinct)


def _drawn(rng: random.Random) -> tuple[str, str]:
    """It uses `random` alone, the one method whose results Python keeps from release to release."""

    def below(limit: int) -> int:
        return int(rng.random() * limit)

    length = _LENGTHS[below(len(_LENGTHS))]
    count = 1 + below(length)
    letter = string.ascii_lowercase[below(26)]
    others = string.ascii_lowercase.replace(letter, "")
    letters = [letter] * count + [others[below(25)] for _ in range(length - count)]
    return letter, "".join(sorted(letters, key=lambda _: rng.random()))


def _row(letter: str, word: str) -> Row:
    """`completion` is the demonstration, which only `sft` reads."""
    count = word.count(letter)
    lines = [f"{other} {'=' if other == letter else '!='} {letter}" for other in word]
    prompt = f"How often does {letter} occur in {'-'.join(word)}?"
    completion = "\n".join([*lines, f"\\boxed{{{count}}}"])
    return Row("char_count", {"prompt": prompt, "answer": count, "completion": completion})
