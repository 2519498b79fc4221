"""A step's groups: drawing enough of them, and what they show."""

import collections
import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from ripo_jax.config import Config
from ripo_jax.core.episodes import Group
from ripo_jax.core.errors import Stuck, UserError
from ripo_jax.core.stopwatch import Stopwatch
from ripo_jax.models.transformer import Transformer
from ripo_jax.objectives import Objective
from ripo_jax.rewards import scores
from ripo_jax.rollout.attempts import Attempt, Attempter
from ripo_jax.rollout.carrying import Carried, Quota
from ripo_jax.tasks.prompts import Prompt, Prompts
from ripo_jax.training.state import Progress

_LEVELS = {"graded": 2, "no_answer": 4}  # of answers that are not right, and otherwise 3; see `Batch.levels`


@dataclasses.dataclass(frozen=True)
class Graded:
    """A group, with what people want to read of it."""

    prompt: Prompt
    group: Group
    attempts: list[Attempt]
    age: int  # steps since it was started
    mixed: bool  # whether the objective tells any two of the answers that it will see apart


@dataclasses.dataclass(frozen=True)
class Experience:
    drawn: list[Graded]
    kept: list[int]  # the groups to train on: all of them, unless dynamic sampling drew more
    taken: int  # prompts that were started in this step
    carried: list[Carried]  # into the next

    @property
    def groups(self) -> list[Group]:
        return [self.drawn[q].group for q in self.kept]

    def after(self, progress: Progress) -> Progress:
        """Where the run stands once it has trained on these."""
        position = progress.position + self.taken
        carried = tuple(group.older() for group in self.carried)
        return dataclasses.replace(progress, step=progress.step + 1, position=position, carried=carried)

    def metrics(self, config: Config) -> dict[str, float]:
        """Over all that was drawn, so that dynamic sampling does not bias them."""
        answers = [answer for graded in self.drawn for answer in graded.group.answers]
        lengths = [int(answer.sampled.sum()) for answer in answers]
        statuses = collections.Counter(attempt.grade.status for graded in self.drawn for attempt in graded.attempts)
        rewards = _counted(graded.group for graded in self.drawn).tolist() or [math.nan]
        metrics = {
            "reward": float(np.mean(rewards)),
            "reward_min": min(rewards),
            "reward_max": max(rewards),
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
            "grading_outages": statuses["outage"],
            "left_out_share": (statuses["left_out"] + statuses["outage"]) / len(answers),
        }
        if config.tool.name:
            metrics["tool_calls"] = sum(len(answer.turns) for answer in answers) / len(answers)
            metrics["tool_errors"] = sum(answer.failed_calls for answer in answers)
            metrics["reply_tokens"] = sum(len(answer.tokens) for answer in answers) - sum(lengths)
        if config.rollout.spare_prompts:
            ages = [graded.age for graded in self.drawn]
            stale = (a.sampled[: a.carried].sum() for a in answers)
            metrics |= {"staleness_mean": sum(ages) / len(ages), "staleness_max": max(ages)}
            metrics["carried_share"] = int(sum(stale)) / sum(lengths)
        return metrics


@dataclasses.dataclass(frozen=True)
class Collector:
    config: Config
    objective: Objective
    prompts: Prompts
    attempt: Attempter

    def collect(self, model: Transformer, progress: Progress, key: jax.Array, watch: Stopwatch) -> Experience:
        """The next step's groups. Dynamic sampling may take several rounds of them."""
        rollout = self.config.rollout
        objective = self.objective
        dynamic = objective.dynamic_sampling
        needed = math.ceil(round(dynamic.min_mixed * rollout.prompts, 9)) if dynamic else 0
        groups: list[Carried] = []
        carried = list(progress.carried)
        taken = 0
        for i in range(dynamic.max_rounds if dynamic else 1):
            new = self.prompts.take(progress.position + taken, rollout.prompts + rollout.spare_prompts - len(carried))
            in_flight = carried + [Carried(prompt.number) for prompt in new]
            taken = taken + len(new)
            complete, carried = self._round(model, in_flight, jax.random.fold_in(key, i), watch)
            groups += complete
            if not progress.step:
                _require_a_verdict(groups)
            drawn = self._graded(groups)
            if (mixed := sum(graded.mixed for graded in drawn)) >= needed:
                mixed_first = sorted(range(len(drawn)), key=lambda q: not drawn[q].mixed)
                experience = Experience(drawn, sorted(mixed_first[: rollout.prompts]), taken, carried)
                objective.check_rewards(_counted(experience.groups))
                return experience
        rewards = _counted(graded.group for graded in drawn).tolist() or [math.nan]
        raise Stuck(
            f"Dynamic sampling needs {needed} groups with both right and wrong answers, but found {mixed} among "
            f"{len(drawn)}, at a mean reward of {np.mean(rewards):.3g}.\n"
            "The problems are too hard or too easy for the model, or the answer format is not the one they ask for. "
            "A higher objective.max_rounds resumes this run; a new one may set objective.dynamic_sampling=false."
        )

    def records(self, experience: Experience) -> list[dict[str, Any]]:
        """A row for each answer of the first `log.rollout_share` of the groups, which are in random order."""
        shown = experience.drawn[: math.ceil(self.config.log.rollout_share * len(experience.drawn))]
        return [
            {"group": q, **self.attempt.record(graded.prompt, attempt), "kept": q in experience.kept}
            for q, graded in enumerate(shown)
            for attempt in graded.attempts
        ]

    def _round(
        self, model: Transformer, groups: list[Carried], key: jax.Array, watch: Stopwatch
    ) -> tuple[list[Carried], list[Carried]]:
        """`rollout.prompts` complete groups, and the others as far as they got."""
        rollout = self.config.rollout
        prompts = [self.prompts[group.problem] for group in groups]
        quota = Quota.of(groups, rollout.prompts, rollout.max_staleness)
        begun = [group.attempts for group in groups]
        enough = quota.is_met if len(groups) > rollout.prompts else None
        found = self.attempt(model, prompts, rollout.group_size, key, watch, begun=begun, enough=enough)
        chosen = quota.chosen(np.all([[attempt.ended for attempt in attempts] for attempts in found], axis=1))
        groups = [group._replace(attempts=attempts) for group, attempts in zip(groups, found, strict=True)]
        # Carried groups hold the longer answers. Shuffled, each mini-batch gets its share of them.
        order = np.random.default_rng(jax.random.key_data(key).tolist()).permutation(chosen) if enough else chosen
        return [groups[q] for q in order], [group for q, group in enumerate(groups) if q not in chosen]

    def _graded(self, groups: list[Carried]) -> list[Graded]:
        grades = [attempt.grade for group in groups for attempt in group.attempts]
        wrong = self._wrong_score(grades, self.prompts[groups[0].problem])
        lowest_right = self._lowest_right(grades)

        def graded(group: Carried) -> Graded:
            prompt = self.prompts[group.problem]
            answers = [attempt.answer for attempt in group.attempts]
            own = [attempt.grade._replace(reward=attempt.grade.score(wrong)) for attempt in group.attempts]
            rewards = np.array([grade.reward for grade in own], np.float32)
            levels = np.array([_level(grade) for grade in own])
            right = None if lowest_right is None else np.array([scores.is_right(g, lowest_right) for g in own])
            live = np.isfinite(rewards) & [a.finished or not self.config.train.mask_truncated for a in answers]
            mixed = len(np.unique(self.objective.outcomes(rewards[live]))) > 1
            trained = Group(prompt.number, prompt.tokens, answers, rewards, levels, right)
            return Graded(prompt, trained, list(map(Attempt, answers, own)), group.age, mixed)

        return list(map(graded, groups))

    def _wrong_score(self, grades: list[scores.Grade], prompt: Prompt) -> float:
        """For an objective that allows only two values, it is the reward's own for a wrong answer, even above 0."""
        given = scores.values_with_nothing(grades, lambda: self.attempt.score_of_nothing(prompt))
        try:
            self.objective.check_rewards(np.array([0.0, 0.5, 1.0]))
        except UserError:
            if len(given) == 2 or (given and min(given) < 1):
                return min(given)
        return min([0.0, *given])

    def _lowest_right(self, grades: list[scores.Grade]) -> float | None:
        config = self.config
        threshold = scores.training_threshold(config.task.pass_threshold, config.objective)
        return scores.lowest_right(scores.values(grades), config.grading.is_own, threshold)


def _level(grade: scores.Grade) -> int:
    return 1 if grade.status == "graded" and grade.reward > 0 else _LEVELS.get(grade.status, 3)


def _counted(groups: Iterable[Group]) -> np.ndarray:
    """The rewards of the answers that are not left out."""
    rewards = np.array([group.rewards for group in groups])
    return rewards[np.isfinite(rewards)]


def _require_a_verdict(groups: list[Carried]) -> None:
    if scores.are_all_none({attempt.grade.status for group in groups for attempt in group.attempts}):
        raise UserError(scores.ALL_NONE)
