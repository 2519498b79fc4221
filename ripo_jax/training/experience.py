"""A step's groups: drawing enough of them, and what they show."""

import collections
import dataclasses
import math
from typing import Any

import jax
import numpy as np

from ripo_jax.config import Config
from ripo_jax.episodes import Group
from ripo_jax.errors import UserError
from ripo_jax.models.transformer import Transformer
from ripo_jax.objectives import Objective
from ripo_jax.prompts import Prompt, Prompts
from ripo_jax.rollout.attempts import Attempt, Attempter
from ripo_jax.stopwatch import Stopwatch
from ripo_jax.tasks.grading import Grade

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
                "answer_format": graded.prompt.problem.answer_format,
                "extra": graded.prompt.problem.extra,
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
    attempt: Attempter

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
        groups = self.attempt(model, prompts, self.config.rollout.group_size, key, watch)
        # An answer that was not graded scores 0, or the lowest grade if that is less: it must not look the best.
        lowest = min([0.0, *(attempt.grade.reward for group in groups for attempt in group)])

        def graded(prompt: Prompt, attempts: list[Attempt]) -> Graded:
            answers, responses, grades = map(list, zip(*attempts, strict=True))
            grades = [grade if grade.status == "graded" else grade._replace(reward=lowest) for grade in grades]
            rewards = np.array([grade.reward for grade in grades], np.float32)
            levels = np.where(rewards > 0, 1, [_LEVELS[grade.status] for grade in grades])
            live = [answer.finished or not self.config.train.mask_truncated for answer in answers]
            mixed = len(np.unique(self.objective.outcomes(rewards[live]))) > 1
            return Graded(
                prompt, Group(prompt.number, prompt.tokens, answers, rewards, levels), responses, grades, mixed
            )

        return list(map(graded, prompts, groups))
