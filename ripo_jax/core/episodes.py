"""`Episode` and `Group`, which with `Problem` are all that a step passes along.

Token ids are the record. Text is for rewards and for people, and is never encoded again.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ripo_jax.core.errors import UserError
from ripo_jax.core.problem import Problem
from ripo_jax.core.status import Status


class Routes(NamedTuple):
    """In a mixture of experts, those that the sampler sent each token to. Both are [tokens, layers, active experts]."""

    prompt: np.ndarray  # for all its tokens but the last
    answer: np.ndarray  # from that one on; so entry i is of the token from which the episode's token i is predicted


@dataclasses.dataclass(frozen=True, eq=False)
class Episode:
    """One answer to a prompt: all that the model wrote, any replies of a tool, and the reward."""

    tokens: np.ndarray = dataclasses.field(repr=False)  # [n] int32, with the stop token if there was one
    logp: np.ndarray = dataclasses.field(repr=False)  # [n] float32, under the policy that drew each token
    entropy: np.ndarray = dataclasses.field(repr=False)  # [n] float32, of the distributions they were drawn from
    mask: np.ndarray = dataclasses.field(repr=False)  # [n] bool; false on a tool's reply, which carries no loss
    finished: bool  # ended by the model and not by a limit
    turns: tuple[int, ...] = ()  # where the turn after each of a tool's replies begins
    failed_calls: int = 0  # of the tool
    carried: int = 0  # this many tokens at its start were drawn in earlier steps
    messages: tuple[dict[str, Any], ...] = dataclasses.field(default=(), repr=False)  # its turns, if a chat has several
    earned: float = 0.0  # the sum of the rewards that `task.environment` gave its turns
    routes: Routes | None = dataclasses.field(default=None, repr=False, kw_only=True)  # only under this step's policy

    response: str = ""  # what the reward reads: all that the model wrote, and nothing that a tool did
    reward: float = math.nan  # NaN leaves the episode out
    status: Status = "pending"
    detail: str = ""  # why grading failed, if it did
    parts: dict[str, float] = dataclasses.field(default_factory=dict)  # what else the reward reported, by name
    step: int = 0  # how many steps the run had finished when it was graded
    right: bool | None = None  # None if nothing says what right means

    @property
    def length(self) -> int:
        """The number of tokens that the model wrote."""
        return int(self.mask.sum())


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """One problem and the episodes that answer it. It has none until it has been sampled."""

    problem: Problem
    number: int  # the problem's place in its source, or in all of a mixture's
    prompt: np.ndarray = dataclasses.field(repr=False)  # [p] int32
    prompt_text: str = dataclasses.field(default="", repr=False)  # with the chat template, as the model sees it
    episodes: Sequence[Episode] = ()
    source: str = ""  # its name in `task.train` or `task.eval`
    age: int = 0  # steps since its sampling began
    id: int = dataclasses.field(default=0, repr=False)  # of a sampled group; by it a changed copy is recognised

    @property
    def rewards(self) -> np.ndarray:
        """[G] float32"""
        return np.array([episode.reward for episode in self.episodes], np.float32)

    def rescored(self, rewards: Iterable[float | None]) -> "Group":
        """A copy whose episodes have these rewards. None or NaN leaves an episode out."""
        numbers = [math.nan if reward is None else float(reward) for reward in rewards]
        if len(numbers) != len(self.episodes) or any(map(math.isinf, numbers)):
            raise UserError(f"rescored needs {len(self.episodes)} finite rewards, one for each episode, not {numbers}.")
        return dataclasses.replace(self, episodes=list(map(_rescored, self.episodes, numbers)))


def _rescored(episode: Episode, reward: float) -> Episode:
    """One that the reward could not grade keeps its status, unless it is now given more than a wrong answer's score."""
    status = episode.status
    if math.isnan(reward):
        status = status if status in ("outage", "lost") else "left_out"
    elif math.isnan(episode.reward) or reward > episode.reward:
        status = "graded"
    detail = episode.detail if status == episode.status else ""
    return dataclasses.replace(episode, reward=reward, status=status, detail=detail, right=None)
