"""Samples answers to problems and grades them, for training and for evaluation. Each host does its share."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import logging
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ripo_jax import hosts
from ripo_jax.episodes import Answer
from ripo_jax.errors import UserError
from ripo_jax.models.transformer import Transformer
from ripo_jax.prompts import Prompt
from ripo_jax.rollout.sampler import Sampler
from ripo_jax.stopping import Stop
from ripo_jax.stopwatch import Stopwatch
from ripo_jax.tasks.grading import Grade, Grader
from ripo_jax.tokenizer import Tokenizer

_log = logging.getLogger(__name__)


class Attempt(NamedTuple):
    answer: Answer
    response: str
    grade: Grade


@dataclasses.dataclass(frozen=True)
class Attempter:
    sampler: Sampler
    tokenizer: Tokenizer
    grader: Grader
    stop: Stop
    max_new_tokens: int
    require_finished: bool

    def __call__(
        self,
        model: Transformer,
        prompts: Sequence[Prompt],
        size: int,
        key: jax.Array,
        watch: Stopwatch,
        draws: np.ndarray | None = None,
        strict: bool = True,
    ) -> list[list[Attempt]]:
        """`size` attempts at each prompt, the same on every host. `draws` is as in `Sampler.stream`.

        If `strict`, a reward that fails on all of them is an error.
        """
        hosts.gather(self.stop.poll)
        tokens = [prompt.tokens.tolist() for prompt in prompts]
        stream = self.sampler.stream(model, tokens, size, self.max_new_tokens, key, hosts.share(), draws)
        found = collections.ChainMap(*hosts.gather(lambda: self._own_share(stream, prompts, size, watch)))
        groups = [[found[q * size + g] for g in range(size)] for q in range(len(prompts))]
        attempts = [attempt for group in groups for attempt in group]
        _report_failures(
            [attempt.grade for attempt in attempts if self._is_graded(attempt.answer)], len(attempts), strict
        )
        return groups

    def _is_graded(self, answer: Answer) -> bool:
        return answer.finished or not self.require_finished

    def _own_share(
        self, stream: Generator[Any, None, None], prompts: Sequence[Prompt], size: int, watch: Stopwatch
    ) -> dict[int, Attempt]:
        """Each answer goes to this host's graders as it ends, while the others are still being decoded."""
        own: dict[int, Attempt] = {}
        pending: dict[int, concurrent.futures.Future[Grade]] = {}
        with watch("rollout"), contextlib.closing(stream):
            for ended in stream:
                self.stop.poll()
                for number, answer in ended:
                    response = self.tokenizer.decode(answer.tokens[: -1 if answer.finished else None].tolist())
                    own[number] = Attempt(answer, response, Grade(0.0, "no_answer"))
                    if self._is_graded(answer):
                        pending[number] = self.grader.submit(response, prompts[number // size].problem)
        with watch("grading"):
            while any(hosts.gather(lambda: bool(concurrent.futures.wait(pending.values(), timeout=0.2).not_done))):
                self.stop.poll()
        return own | {number: own[number]._replace(grade=grade.result()) for number, grade in pending.items()}


def _report_failures(grades: list[Grade], answers: int, strict: bool) -> None:
    failures = [grade for grade in grades if grade.status in ("error", "timeout")]
    if strict and len(failures) == len(grades) >= min(answers, 4):  # fewer may be graded, when truncated ones are not
        raise UserError(
            f"task.reward failed on every answer that it was given. The first failure: {failures[0].detail}"
        )
    if failures:
        _log.warning(
            "Grading failed on %d answers, which count as wrong. The first: %s", len(failures), failures[0].detail
        )
