"""A reward with more than two values, for graded DisCO. With two, that is DisCO itself."""

from ripo_jax.core.problem import Problem
from ripo_jax.rewards import countdown


def partial_credit(response: str, problem: Problem) -> float:
    """1 if right; −1/3 if only the target is missed; −2/3 with a faulty step; −1 if it is no list of steps."""
    if not (passed := countdown.checks(response, problem)):
        return -1
    return 1 if all(passed) else -1 / 3 if all(passed[:-1]) else -2 / 3
