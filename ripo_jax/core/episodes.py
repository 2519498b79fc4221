"""The records that rollout, grading and training pass along. Token ids are the record; text is never encoded again."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class Answer:
    tokens: np.ndarray  # [n] int32, with the stop token if there was one
    logp: np.ndarray  # [n] float32, under the policy that drew them
    entropy: np.ndarray  # [n] float32, of the distributions they were drawn from
    sampled: np.ndarray  # [n] bool; false where the environment wrote the token, which then carries no loss
    finished: bool  # ended by the model and not by a limit
    turns: tuple[int, ...] = ()  # where the turn after each of a tool's replies begins
    failed_calls: int = 0
    carried: int = 0  # this many tokens at its start were drawn in earlier steps


@dataclasses.dataclass(frozen=True)
class Group:
    """One prompt and its graded answers."""

    problem: int  # its index in the training set
    prompt: np.ndarray  # [p] int32
    answers: list[Answer]
    rewards: np.ndarray  # [G] float32; NaN for an answer that is left out
    levels: np.ndarray  # [G] int, as in `objectives.Batch`
    right: np.ndarray | None = None  # [G] bool, if it is known what right means
