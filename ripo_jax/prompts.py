"""A source's problems as token ids, and the order in which a run takes them."""

import hashlib
import json
import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ripo_jax.config import Config
from ripo_jax.errors import UserError
from ripo_jax.tasks import sources
from ripo_jax.tasks.problem import Problem
from ripo_jax.tokenizer import Tokenizer

_log = logging.getLogger(__name__)


class Prompt(NamedTuple):
    number: int
    problem: Problem
    text: str  # as the model sees it
    tokens: np.ndarray


class Prompts:
    def __init__(self, name: str, tokenizer: Tokenizer, config: Config, limit: int) -> None:
        """Reads the source `name`. Prompts of more than `limit` tokens are dropped and counted."""
        _log.info("Reading %s.", name)
        self.name, task = name, config.task
        source = sources.load(name, task.answer_format, task.instruction, need_answers=task.reward == "math")
        self._seed, self._own_reward = config.seed, config.task.reward != "math"
        texts = [tokenizer.template.prompt(problem.messages, config.task.system_prompt) for problem in source.problems]
        encoded = [np.array(tokenizer.encode_prompt(text), np.int32) for text in texts]
        fitting = [row for row in zip(source.problems, texts, encoded, strict=True) if len(row[2]) <= limit]
        self._prompts = [Prompt(number, *row) for number, row in enumerate(fitting)]
        if not self._prompts:
            raise UserError(
                f"Every prompt of {name} is longer than rollout.max_prompt_tokens, which is {limit}. "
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
            *(name, *self.counts.values(), limit),
        )

    def __len__(self) -> int:
        return len(self._prompts)

    def __iter__(self) -> Iterator[Prompt]:
        return iter(self._prompts)

    def shared_with(self, other: "Prompts") -> list[Prompt]:
        """Those whose problem `other` has too."""
        theirs = {prompt.problem.prompt for prompt in other}
        return [prompt for prompt in self if prompt.problem.prompt in theirs]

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
