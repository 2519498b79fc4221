"""Generated sums, easy enough for a 135M-parameter model to learn from within minutes."""

import hashlib
import itertools

from ripo_jax.core.problem import Row, Rows

_OPERANDS = range(10, 100)
_HELD_OUT = 100


def train() -> Rows:
    """Every sum of two two-digit numbers, less those of `test` in either order."""
    held_out = set(map(frozenset, _held_out()))
    return (_row(*pair) for pair in itertools.product(_OPERANDS, repeat=2) if frozenset(pair) not in held_out)


def test() -> Rows:
    return (_row(*pair) for pair in _held_out())


def _held_out() -> list[tuple[int, int]]:
    """The test's pairs, chosen by a hash: unlike a random generator, it is the same in every library's release."""
    pairs = sorted(itertools.combinations(_OPERANDS, 2), key=lambda pair: hashlib.sha256(bytes(pair)).digest())
    return [(a, b) if i % 2 else (b, a) for i, (a, b) in enumerate(pairs[:_HELD_OUT])]


def _row(a: int, b: int) -> Row:
    return Row("arithmetic", {"prompt": f"Compute {a} + {b}. Reply with only the number.", "answer": a + b})
