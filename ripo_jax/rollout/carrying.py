"""Groups that a step started and did not train on, so that it need not wait for its longest answers."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ripo_jax.core.episodes import Group


def older(group: Group) -> Group:
    """The group after an update, when all of its tokens are an earlier policy's."""
    episodes = [dataclasses.replace(episode, carried=len(episode.tokens), routes=None) for episode in group.episodes]
    return dataclasses.replace(group, episodes=episodes, age=group.age + 1)


@dataclasses.dataclass(frozen=True)
class Quota:
    """Which of the groups in flight, oldest first, a step trains on."""

    count: int
    overdue: int  # the first ones may not be carried again

    @classmethod
    def of(cls, ages: Sequence[int], count: int, max_staleness: int) -> "Quota":
        return cls(count, sum(age >= max_staleness for age in ages))

    def is_met(self, complete: np.ndarray) -> bool:
        return bool(complete.sum() >= self.count and complete[: self.overdue].all())

    def chosen(self, complete: np.ndarray) -> list[int]:
        return np.flatnonzero(complete)[: self.count].tolist()
