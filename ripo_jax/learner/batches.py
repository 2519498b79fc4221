"""Groups as the arrays that an objective takes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from ripo_jax.core.episodes import Episode, Group
from ripo_jax.core.problem import Problem
from ripo_jax.objectives import Batch

_LEVELS = {"graded": 2, "no_answer": 4}  # of answers that are not right, and otherwise 3; see `Batch.levels`


@dataclasses.dataclass(frozen=True)
class MiniBatch:
    """The groups of one update."""

    groups: Sequence[Group]
    batch: Batch
    active: np.ndarray  # [Q, G] episodes that may matter to the loss
    fresh: np.ndarray  # [Q, G, T] false on tokens that were drawn in an earlier step

    @property
    def right(self) -> np.ndarray | None:
        """[Q, G], if it is known of every episode."""
        right = [[episode.right for episode in group.episodes] for group in self.groups]
        return None if any(None in row for row in right) else np.array(right)


def to_batch(groups: Sequence[Group], max_new_tokens: int, mask_truncated: bool, carrying: bool = False) -> Batch:
    """The sampler's log-probs serve as the old ones, and its entropies as the current ones.

    With `carrying` it has importance weights, of 1, so that the same programs serve whether or not a token was carried.
    """
    shape = (len(groups), len(groups[0].episodes), max_new_tokens)
    logp = np.zeros(shape, np.float32)
    entropy = np.zeros(shape, np.float32)
    mask = np.zeros(shape, bool)
    for q, group in enumerate(groups):
        for g, episode in enumerate(group.episodes):
            where = (q, g, slice(len(episode.tokens)))
            logp[where] = episode.logp
            entropy[where] = episode.entropy
            if np.isfinite(episode.reward) and (episode.finished or not mask_truncated):
                mask[where] = episode.mask
    arrays: dict[str, Any] = {
        "old_logp": logp,
        "sampler_logp": logp,
        "entropy": entropy,
        "importance": np.ones(shape, np.float32) if carrying else None,
        "mask": mask,
        "rewards": np.nan_to_num([group.rewards for group in groups]),
        "levels": np.array([[_level(episode) for episode in group.episodes] for group in groups]),
        "problems": np.array([group.number for group in groups]),
    }
    return Batch(**arrays, max_len=max_new_tokens)


def placeholder(prompt_tokens: int, lengths: Sequence[int]) -> Group:
    """A group with episodes of these lengths, in which every token is 1, for working out shapes and sizes."""
    episodes = []
    for length in lengths:
        ones = np.ones(length, np.int32)
        episodes.append(Episode(ones, ones, ones, ones > 0, finished=True, reward=0.0, status="graded"))
    return Group(Problem([], ""), 0, np.ones(prompt_tokens, np.int32), episodes=episodes)


def _level(episode: Episode) -> int:
    return 1 if episode.status == "graded" and episode.reward > 0 else _LEVELS.get(episode.status, 3)
