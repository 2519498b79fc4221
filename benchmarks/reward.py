"""A reward that costs nothing and leaves nearly every group mixed."""

from typing import Any


def parity(response: str, problem: Any) -> float:
    return len(response) % 2
