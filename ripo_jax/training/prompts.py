"""The training problems as token ids, and the order in which a run takes them."""

import hashlib
import json
import logging
from typing import NamedTuple

import numpy as np

from ripo_jax.config import Config
from ripo_jax.errors import UserError
from ripo_jax.tasks.problem import Problem
from ripo_jax.tasks.sources import Source
from ripo_jax.tokenizer import Tokenizer

_log = logging.getLogger(__name__)


class Prompt(NamedTuple):
    number: int
    problem: Problem
    text: str  # as the model sees it
    tokens: np.ndarray


class Prompts:
    def __init__(self, source: Source, tokenizer: Tokenizer, config: Config) -> None:
        self._seed, self._own_reward = config.seed, config.task.reward != "math"
        limit = config.rollout.max_prompt_tokens
        texts = [tokenizer.template.prompt(problem.messages, config.task.system_prompt) for problem in source.problems]
        encoded = [np.array(tokenizer.encode_prompt(text), np.int32) for text in texts]
        fitting = [row for row in zip(source.problems, texts, encoded, strict=True) if len(row[2]) <= limit]
        self._prompts = [Prompt(number, *row) for number, row in enumerate(fitting)]
        if not self._prompts:
            raise UserError(
                f"Every prompt of {config.task.train} is longer than rollout.max_prompt_tokens, which is {limit}. "
                f"The shortest has {min(map(len, encoded))} tokens."
            )
        self.counts = {
            "problems": len(self._prompts),
            "duplicates": source.duplicates,
            "unanswered": source.unanswered,
            "overlong": len(encoded) - len(self._prompts),
        }
        _log.info(
            "%s: %d problems. Dropped: %d duplicates, %d with no answer, %d over %d tokens.",
            *(config.task.train, *self.counts.values(), limit),
        )

    def __len__(self) -> int:
        return len(self._prompts)

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for prompt in self._prompts:
            extra = prompt.problem.extra if self._own_reward else None
            digest.update(json.dumps([prompt.tokens.tolist(), prompt.problem.answer, extra], default=str).encode())
        return digest.hexdigest()

    def take(self, position: int, count: int) -> list[Prompt]:
        """`count` prompts from `position` on, in an endless stream that has each once an epoch, freshly shuffled."""
        size = len(self._prompts)
        epochs = range(position // size, (position + count - 1) // size + 1)
        order = np.concatenate([np.random.default_rng([self._seed, epoch]).permutation(size) for epoch in epochs])
        return [self._prompts[i] for i in order[position % size :][:count]]
