"""Generated sums, easy enough for a 135M-parameter model to learn from within minutes."""

from ripo_jax.tasks.files import Rows


def rows() -> Rows:
    """Every sum of two two-digit numbers."""
    for a in range(10, 100):
        for b in range(10, 100):
            yield "arithmetic", {"prompt": f"Compute {a} + {b}. Reply with only the number.", "answer": a + b}
