"""Groups that a step started and did not train on, so that it need not wait for its longest answers."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ripo_jax.core.episodes import Answer
from ripo_jax.rewards.scores import Grade
from ripo_jax.rollout.attempts import Attempt

_ARRAYS = {"tokens": np.int32, "logp": np.float32, "entropy": np.float32, "sampled": np.bool_}


class Carried(NamedTuple):
    problem: int  # its index in the training set
    age: int = 0  # steps since it was started
    attempts: Sequence[Attempt] = ()

    def older(self) -> "Carried":
        """After an update, when all of its tokens are an earlier policy's."""
        stale = [a._replace(answer=dataclasses.replace(a.answer, carried=len(a.answer.tokens))) for a in self.attempts]
        return Carried(self.problem, self.age + 1, stale)


@dataclasses.dataclass(frozen=True)
class Quota:
    """Which of the groups in flight, oldest first, a step trains on."""

    count: int
    overdue: int  # the first ones may not be carried again

    @classmethod
    def of(cls, groups: Sequence[Carried], count: int, max_staleness: int) -> "Quota":
        return cls(count, sum(group.age >= max_staleness for group in groups))

    def is_met(self, complete: np.ndarray) -> bool:
        return bool(complete.sum() >= self.count and complete[: self.overdue].all())

    def chosen(self, complete: np.ndarray) -> list[int]:
        return np.flatnonzero(complete)[: self.count].tolist()


def to_stored(groups: Sequence[Carried]) -> tuple[list[Any], dict[str, np.ndarray]]:
    """What JSON can hold, and all answers' arrays end to end."""

    def entry(attempt: Attempt) -> dict[str, Any]:
        rest = {key: value for key, value in vars(attempt.answer).items() if key not in _ARRAYS}
        return {"length": len(attempt.answer.tokens), "grade": attempt.grade, "ended": attempt.ended, "answer": rest}

    entries = [{"problem": g.problem, "age": g.age, "attempts": list(map(entry, g.attempts))} for g in groups]
    answers = [vars(attempt.answer) for group in groups for attempt in group.attempts]
    return entries, {key: np.concatenate([answer[key] for answer in answers]) for key in stored_like(entries)}


def stored_like(entries: list[Any]) -> dict[str, np.ndarray]:
    """Arrays of the stored shapes; none if they would be empty, which orbax cannot save."""
    total = sum(attempt["length"] for group in entries for attempt in group["attempts"])
    return {key: np.zeros(total, dtype) for key, dtype in _ARRAYS.items() if total}


def from_stored(entries: list[Any], arrays: dict[str, np.ndarray]) -> tuple[Carried, ...]:
    rest = {key: arrays.get(key, np.zeros(0, dtype)) for key, dtype in _ARRAYS.items()}

    def attempt(entry: dict[str, Any]) -> Attempt:
        fields = entry["answer"] | {"turns": tuple(entry["answer"]["turns"])}
        for key in _ARRAYS:
            fields[key], rest[key] = np.split(rest[key], [entry["length"]])
        return Attempt(Answer(**fields), Grade(*entry["grade"]), entry["ended"])

    return tuple(Carried(group["problem"], group["age"], list(map(attempt, group["attempts"]))) for group in entries)
