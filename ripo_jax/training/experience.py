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
from ripo_jax.objectives import Objective
from ripo_jax.rollout.sampler import Sampler
from ripo_jax.tasks.grading import Grade, Grader
from ripo_jax.tokenizer import Tokenizer
from ripo_jax.training.prompts import Prompt, Prompts
from ripo_jax.training.stopwatch import Stopwatch

_log = logging.getLogger(__name__)
_LEVELS = {"graded": 2, "timeout": 3, "error": 3, "no_answer": 4}  # of answers that are not right; see `Batch.levels`


@dataclasses.dataclass(frozen=True)
class Graded:
    """A group, with what people want to read of it."""

    prompt: Prompt
    group: Group
    responses: list[str]
    grades: list[Grade]
    mixed: bool  # whether the objective tells any two of the answers that it will see apart


@dataclasses.dataclass(frozen=True)
class Experience:
    drawn: list[Graded]
    kept: list[int]  # the groups to train on: all of them, unless dynamic sampling drew more

    @property
    def groups(self) -> list[Group]:
        return [self.drawn[q].group for q in self.kept]

    def metrics(self) -> dict[str, float]:
        """Over all that was drawn, so that dynamic sampling does not bias them."""
        answers = [answer for graded in self.drawn for answer in graded.group.answers]
        lengths = [int(answer.sampled.sum()) for answer in answers]
        statuses = collections.Counter(grade.status for graded in self.drawn for grade in graded.grades)
        return {
            "reward": float(np.mean([graded.group.rewards for graded in self.drawn], dtype=float)),
            "entropy": sum(float(answer.entropy[answer.sampled].sum()) for answer in answers) / sum(lengths),
            "length_mean": sum(lengths) / len(answers),
            "length_min": min(lengths),
            "length_max": max(lengths),
            "truncated_share": sum(not answer.finished for answer in answers) / len(answers),
            "mixed_groups": sum(graded.mixed for graded in self.drawn) / len(self.drawn),
            "sampling_rounds": len(self.drawn) // len(self.kept),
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
                "prompt": graded.prompt.text,
                "response": response,
                "answer": graded.prompt.problem.answer,
                "reward": grade.reward,
                "status": grade.status,
                "length": int(answer.sampled.sum()),
                "finished": answer.finished,
                "kept": q in self.kept,
            }
            for q, graded in enumerate(self.drawn[: math.ceil(share * len(self.drawn))])
            for answer, response, grade in zip(graded.group.answers, graded.responses, graded.grades, strict=True)
        ]


@dataclasses.dataclass(frozen=True)
class Collector:
    config: Config
    objective: Objective
    prompts: Prompts
    tokenizer: Tokenizer
    sampler: Sampler
    grader: Grader

    def collect(self, model: Transformer, position: int, key: jax.Array, watch: Stopwatch) -> Experience:
        """A step's groups, for the prompts from `position` on. Dynamic sampling may take several rounds of them."""
        count, objective = self.config.rollout.prompts, self.objective
        needed = math.ceil(round(objective.min_mixed * count, 9)) if objective.dynamic_sampling else 0
        drawn: list[Graded] = []
        for i in range(objective.max_rounds):
            prompts = self.prompts.take(position + len(drawn), count)
            drawn += self._round(model, prompts, jax.random.fold_in(key, i), watch)
            if (mixed := sum(graded.mixed for graded in drawn)) >= needed:
                mixed_first = sorted(range(len(drawn)), key=lambda q: not drawn[q].mixed)
                experience = Experience(drawn, sorted(mixed_first[:count]))
                objective.check_rewards(np.array([group.rewards for group in experience.groups]))
                return experience
        raise UserError(
            f"Dynamic sampling needs {needed} groups with both right and wrong answers, but found {mixed} among "
            f"{len(drawn)}, at a mean reward of {np.mean([graded.group.rewards for graded in drawn]):.3g}.\n"
            "The problems are too hard or too easy for the model, or the answer format is not the one they ask for. "
            "A higher objective.max_rounds resumes this run; a new one may set objective.dynamic_sampling=false."
        )

    def _round(self, model: Transformer, prompts: list[Prompt], key: jax.Array, watch: Stopwatch) -> list[Graded]:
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
            results = {index: future.result() for index, future in pending.items()}
        _report_failures(list(results.values()), size * len(prompts))
        # An answer that was not graded scores 0, or the lowest grade if that is less: it must not look the best.
        lowest = min([0.0, *(grade.reward for grade in results.values())])

        def graded(q: int, prompt: Prompt) -> Graded:
            grades = [results.get((q, g), Grade(0.0, "no_answer")) for g in range(size)]
            grades = [grade if grade.status == "graded" else grade._replace(reward=lowest) for grade in grades]
            rewards = np.array([grade.reward for grade in grades], np.float32)
            levels = np.where(rewards > 0, 1, [_LEVELS[grade.status] for grade in grades])
            live = [answer.finished or not self.config.train.mask_truncated for answer in answers[q]]
            mixed = len(np.unique(self.objective.outcomes(rewards[live]))) > 1
            group = Group(prompt.number, prompt.tokens, answers[q], rewards, levels)
            return Graded(prompt, group, responses[q], grades, mixed)

        return [graded(q, prompt) for q, prompt in enumerate(prompts)]


def _report_failures(grades: list[Grade], answers: int) -> None:
    failures = [grade for grade in grades if grade.status in ("error", "timeout")]
    if len(failures) == len(grades) >= min(answers, 4):  # fewer may be graded, when truncated ones are not
        raise UserError(
            f"task.reward failed on every answer that it was given. The first failure: {failures[0].detail}"
        )
    if failures:
        _log.warning(
            "Grading failed on %d answers, which count as wrong. The first: %s", len(failures), failures[0].detail
        )
