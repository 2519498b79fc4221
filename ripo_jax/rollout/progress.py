"""How far a run's sampling has come."""

import dataclasses

from ripo_jax.core.episodes import Group


@dataclasses.dataclass(frozen=True)
class Progress:
    """A run's step, its place in the data, and the groups that it carries into the next step."""

    step: int = 0  # steps finished
    position: int = 0  # prompts started
    carried: tuple[Group, ...] = ()  # oldest first

    def starting_carried_anew(self) -> "Progress":
        """For when their answers would now be drawn or graded otherwise."""
        blank = tuple(dataclasses.replace(group, episodes=(), age=0) for group in self.carried)
        return dataclasses.replace(self, carried=blank)
