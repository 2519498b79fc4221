"""All that a run carries from one step to the next."""

import dataclasses
from typing import Any, NamedTuple

from ripo_jax.learner.optimizer import State
from ripo_jax.rollout.carrying import Carried


class RunState(NamedTuple):
    policy: State
    critic: State | None = None
    objective: Any = None  # arrays that the objective keeps


@dataclasses.dataclass(frozen=True)
class Progress:
    step: int = 0  # steps finished
    position: int = 0  # prompts started
    bad_updates: int = 0  # non-finite gradients in a row
    carried: tuple[Carried, ...] = ()  # oldest first

    def starting_carried_anew(self) -> "Progress":
        """For when their answers would now be drawn or graded otherwise."""
        return dataclasses.replace(self, carried=tuple(Carried(group.problem) for group in self.carried))
