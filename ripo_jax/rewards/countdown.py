"""The reward of `tasks/countdown.py`: a list of steps such as `3 * 7 = 21 , 21 + 4 = 25` must reach the target."""

import collections
import operator
import re

from ripo_jax.core.problem import Problem

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_STEP = re.compile(r"\s*(\d{1,9})\s*([-+*])\s*(\d{1,9})\s*=\s*(\d{1,9})\s*", re.ASCII)


def grade(response: str, problem: Problem) -> float | None:
    """1 if it passes every check. None if it is not a list of steps."""
    passed = checks(response, problem)
    return float(all(passed)) if passed else None


def checks(response: str, problem: Problem) -> list[bool]:
    """For each step, whether its numbers are there and its result is right; then whether the last is the target."""
    given = re.findall(r"\d+", problem.prompt)[:-1]
    unused = collections.Counter(map(int, given))
    passed = []
    for text in response.split(","):
        if not (step := _STEP.fullmatch(text)):
            return []
        a, b, result = map(int, step.group(1, 3, 4))
        used = collections.Counter((a, b))
        passed.append(used <= unused and OPERATIONS[step[2]](a, b) == result)
        unused -= used
        unused[result] += 1
    return [*passed, str(result) == problem.answer]
