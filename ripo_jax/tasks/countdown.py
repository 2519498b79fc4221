"""A generated task: reach a target from five numbers, as in `1 3 4 7 9 -> 25`, answered by `3 * 7 = 21 , 21 + 4 = 25`.

A step uses up two numbers and gives a new one. A problem's level is the fewest steps that reach its target without
leaving 1 to 99. The splits share no hand of numbers, so they share no problem.
"""

import collections
import functools
import hashlib
import itertools
import random
from collections.abc import Iterator
from typing import Literal

from ripo_jax.core.problem import Row, Rows
from ripo_jax.rewards.countdown import OPERATIONS

Hand = tuple[int, ...]  # sorted
Split = Literal["train", "tune", "test"]

LEVELS = (1, 2, 3, 4)
_LARGEST = 99
_PER_LEVEL = {"train": 512, "tune": 64, "test": 64}


def _rows(split: Split, levels: tuple[int, ...]) -> Rows:
    for level in levels:
        for hand, target in _problems(split, level):
            yield Row("countdown", {"prompt": _prompt(hand, target), "answer": target, "level": level})


SOURCES = {
    "countdown": functools.partial(_rows, "train", LEVELS),
    "countdown_tune": functools.partial(_rows, "tune", LEVELS),
    **{f"countdown_test_{level}": functools.partial(_rows, "test", (level,)) for level in LEVELS},
}


def demonstration(rng: random.Random, steps: int) -> tuple[str, str]:
    """A prompt and a right answer, from random play on a training hand. The target is wherever the play ends."""
    hand = rng.choice(_hands("train"))
    unused = rng.sample(hand, steps + 1)
    written = []
    while len(unused) > 1:
        rng.shuffle(unused)
        a = unused.pop()
        b = unused.pop()
        sign = rng.choice(list(OPERATIONS))
        if sign == "-" and a < b:
            a, b = b, a
        if not 0 < (result := OPERATIONS[sign](a, b)) <= _LARGEST:
            return demonstration(rng, steps)
        unused.append(result)
        written.append(f"{a} {sign} {b} = {result}")
    return _prompt(hand, unused[0]), " , ".join(written)


def _prompt(hand: Hand, target: int) -> str:
    return f"{' '.join(map(str, hand))} -> {target}"


@functools.cache
def _hands(split: Split) -> list[Hand]:
    hands: list[Hand] = sorted(itertools.combinations_with_replacement(range(1, 10), 5), key=_rank)
    return {"test": hands[:128], "tune": hands[128:256], "train": hands[256:]}[split]


@functools.cache
def _problems(split: Split, level: int) -> list[tuple[Hand, int]]:
    """A hand and a target, for each of the first hands that have a target of this level."""

    def found() -> Iterator[tuple[Hand, int]]:
        for hand in _hands(split):
            if targets := _within(hand, level) - _within(hand, level - 1):
                yield hand, min(targets, key=lambda target: _rank((*hand, target)))

    return list(itertools.islice(found(), _PER_LEVEL[split]))


def _within(hand: Hand, steps: int) -> set[int]:
    """The numbers that take at most so many steps. The hand's own numbers take none."""
    return {n for size in range(1, steps + 2) for part in itertools.combinations(hand, size) for n in _results(part)}


@functools.cache
def _results(numbers: Hand) -> set[int]:
    """The results of plays that use up all of the numbers."""
    if len(numbers) == 1:
        return set(numbers)
    found: set[int] = set()
    for left in {part for size in range(1, len(numbers) // 2 + 1) for part in itertools.combinations(numbers, size)}:
        right = tuple((collections.Counter(numbers) - collections.Counter(left)).elements())
        found |= {n for a in _results(left) for b in _results(right) for n in (a + b, abs(a - b), a * b)}
    return {n for n in found if 0 < n <= _LARGEST}


def _rank(numbers: tuple[int, ...]) -> bytes:
    """A hash, which unlike a random generator is the same in every release of every library."""
    return hashlib.sha256(bytes(numbers)).digest()
