"""Samples and grades a step's answers."""

import collections
import concurrent.futures
import dataclasses
import logging
import math
from typing import Any

import jax
import numpy as np

from ripo_jax.config import Config
from ripo_jax.episodes import Answer, Group
from ripo_jax.errors import UserError
from ripo_jax.models.transformer import Transformer
from ripo_jax.rollout.sampler import Sampler
from ripo_jax.tasks.grading import Grade, Grader
from ripo_jax.tokenizer import Tokenizer
from ripo_jax.training.prompts import Prompt
from ripo_jax.training.stopwatch import Stopwatch

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Experience:
    prompts: list[Prompt]
    groups: list[Group]
    responses: list[list[str]]
    grades: list[list[Grade]]

    def metrics(self) -> dict[str, float]:
        answers = [answer for group in self.groups for answer in group.answers]
        lengths = [int(answer.sampled.sum()) for answer in answers]
        rewards = np.stack([group.rewards for group in self.groups])
        statuses = collections.Counter(grade.status for grades in self.grades for grade in grades)
        return {
            "reward": float(rewards.mean()),
            "entropy": sum(float(answer.entropy[answer.sampled].sum()) for answer in answers) / sum(lengths),
            "length_mean": sum(lengths) / len(answers),
            "length_min": min(lengths),
            "length_max": max(lengths),
            "truncated_share": sum(not answer.finished for answer in answers) / len(answers),
            "mixed_groups": float(np.mean(np.ptp(rewards, axis=1) > 0)),
            "response_tokens": sum(lengths),
            "no_answer_share": statuses["no_answer"] / len(answers),
            "grading_timeouts": statuses["timeout"],
            "grading_errors": statuses["error"],
        }

    def records(self, share: float) -> list[dict[str, Any]]:
        """A row for each answer of the first `share` of the groups, which are in random order."""
        return [
            {
                "group": q,
                "prompt": self.prompts[q].text,
                "response": self.responses[q][g],
                "answer": self.prompts[q].problem.answer,
                "reward": self.grades[q][g].reward,
                "status": self.grades[q][g].status,
                "length": int(answer.sampled.sum()),
                "finished": answer.finished,
            }
            for q, group in enumerate(self.groups[: math.ceil(share * len(self.groups))])
            for g, answer in enumerate(group.answers)
        ]


@dataclasses.dataclass(frozen=True)
class Collector:
    config: Config
    tokenizer: Tokenizer
    sampler: Sampler
    grader: Grader

    def collect(self, model: Transformer, prompts: list[Prompt], key: jax.Array, watch: Stopwatch) -> Experience:
        """Each answer goes to the graders as it ends, while the others are still being decoded."""
        size, limit = self.config.rollout.group_size, self.config.rollout.max_new_tokens
        responses = [[""] * size for _ in prompts]
        pending: dict[tuple[int, int], concurrent.futures.Future[Grade]] = {}

        def grade(sample: int, answer: Answer) -> None:
            q, g = divmod(sample, size)
            responses[q][g] = self.tokenizer.decode(answer.tokens[: -1 if answer.finished else None].tolist())
            if answer.finished or not self.config.task.require_finished:
                pending[q, g] = self.grader.submit(responses[q][g], prompts[q].problem)

        with watch("rollout"):
            answers = self.sampler.generate(model, [p.tokens.tolist() for p in prompts], size, limit, key, grade)
        with watch("grading"):
            graded = {index: future.result() for index, future in pending.items()}
        _report_failures(list(graded.values()), size * len(prompts))
        grades = [[graded.get((q, g), Grade(0.0, "no_answer")) for g in range(size)] for q in range(len(prompts))]
        rewards = np.array([[grade.reward for grade in group] for group in grades], np.float32)
        groups = list(map(Group, (prompt.tokens for prompt in prompts), answers, rewards))
        return Experience(prompts, groups, responses, grades)


def _report_failures(grades: list[Grade], answers: int) -> None:
    failures = [grade for grade in grades if grade.status in ("error", "timeout")]
    if len(failures) == answers:
        raise UserError(f"task.reward failed on every answer of a step. The first failure: {failures[0].detail}")
    if failures:
        _log.warning("Grading failed on %d answers, which score 0. The first: %s", len(failures), failures[0].detail)
