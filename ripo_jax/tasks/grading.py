"""Grades answers, by a built-in reward or a user's own."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from ripo_jax.errors import UserError
from ripo_jax.tasks import countdown, pool
from ripo_jax.tasks.code import judge
from ripo_jax.tasks.code.sandbox import SandboxError
from ripo_jax.tasks.code.settings import Code
from ripo_jax.tasks.layout import TASKS
from ripo_jax.tasks.problem import MAX_RESPONSE, Problem
from ripo_jax.tasks.search import reward as exact_match

RewardFunction = Callable[[str, Problem], float | None]  # None: the response holds no answer


@dataclasses.dataclass(frozen=True)
class Reward:
    name: str = "math"  # one of TASKS, or file.py:function
    require_think: bool = False
    timeout_s: float = 10.0
    memory_gb: float = 4.0
    code: Code = Code()

    @property
    def label(self) -> str:
        return f"task.reward={self.name}"

    def load(self) -> tuple[RewardFunction, None]:
        if self.name not in TASKS:  # it gets the whole response, and may judge the thinking itself
            own = pool.own_function(self.name)
            _check_arguments(own)
            return lambda response, problem: float(own(response, problem)), None
        function = self._built_in()
        return functools.partial(_after_thinking, function) if self.require_think else function, None

    def _built_in(self) -> RewardFunction:
        if self.name == "code":
            return functools.partial(judge.grade, settings=self.code)
        if self.name == "math":
            from ripo_jax.tasks import maths  # slow to import

            maths.grade("\\boxed{1/2}", Problem([], "0.5"))  # builds the parser before any answer is on the clock
            return maths.grade
        return countdown.grade if self.name == "countdown" else exact_match.grade


def _check_arguments(function: Callable[..., object]) -> None:
    signature = inspect.signature(function, follow_wrapped=False)  # a wrapper may take other arguments
    with contextlib.suppress(TypeError):
        if "completions" not in signature.bind("response", "problem").arguments:  # as in TRL's, which take a batch
            return
    raise TypeError(
        f"it takes ({', '.join(signature.parameters)}), but is called with (response, problem). "
        "docs/migrating.md has adapters for the rewards of verl and TRL."
    )


def _after_thinking(function: RewardFunction, response: str, problem: Problem) -> float | None:
    _, closed, rest = response.rpartition("</think>")
    return function(rest, problem) if closed else None


class Grade(NamedTuple):
    reward: float  # 0 unless graded
    status: Literal["graded", "no_answer", "timeout", "error"] = "graded"
    detail: str = ""


class Grader(pool.Pool):
    def __init__(self, reward: Reward, workers: int) -> None:
        self._reward, own = reward, reward.name not in TASKS
        self.source = pool.own_source("task.reward", reward.name, ", ".join(TASKS)) if own else None
        if reward.name == "code":
            judge.check(reward.code)
        super().__init__(reward, workers)

    def submit(self, response: str, problem: Problem) -> concurrent.futures.Future[Grade]:
        return self._threads.submit(self._grade, response, problem)

    def _grade(self, response: str, problem: Problem) -> Grade:
        if len(response) > MAX_RESPONSE:
            return Grade(0.0, "error", f"the response has {len(response):,} characters; the limit is {MAX_RESPONSE:,}")
        programs = judge.time_limit(problem, self._reward.code) if self._reward.name == "code" else 0
        for _ in range(2):
            value, status, cause, place = self._call(response, problem, self._reward.timeout_s + programs)
            if not (programs and cause.startswith(SandboxError.__name__)):
                break
        else:  # any reward would be a verdict on the program
            raise UserError(f"A program could not be graded, in two tries: {cause.partition(': ')[2]}")
        if status != "done":
            return Grade(0.0, status, cause + (place if status == "error" else "; see task.timeout_s"))
        if value is None:
            return Grade(0.0, "no_answer")
        return Grade(value) if math.isfinite(value) else Grade(0.0, "error", f"the reward was {value}")
