"""A source's problems as token ids, and the order in which a run takes them."""

import hashlib
import json
import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ripo_jax.config import Config, Task
from ripo_jax.errors import UserError
from ripo_jax.hub import DataSets
from ripo_jax.tasks import formats, overlap, sources
from ripo_jax.tasks.problem import Problem
from ripo_jax.tokenizer import Tokenizer

_log = logging.getLogger(__name__)


class Prompt(NamedTuple):
    number: int
    problem: Problem
    text: str  # as the model sees it
    tokens: np.ndarray


def layout(task: Task) -> sources.Layout:
    return sources.Layout(task.answer_format, task.instruction, task.prompt_column, task.answer_column, task.reward)


class Prompts:
    def __init__(
        self,
        name: str,
        tokenizer: Tokenizer,
        config: Config,
        limit: int,
        source: sources.Source | None = None,
        data_sets: DataSets | None = None,
    ) -> None:
        """Reads the source `name`, unless it is given. Prompts of more than `limit` tokens are dropped and counted."""
        self.name, task = name, config.task
        if source is None:
            _log.info("Reading %s.", name)
            source = sources.load(name, layout(task), data_sets)
        self._seed, self._own_reward, self._instruction = config.seed, layout(task).own_reward, task.instruction
        texts = [tokenizer.template.prompt(problem.messages, config.task.system_prompt) for problem in source.problems]
        encoded = [np.array(tokenizer.encode_prompt(text), np.int32) for text in texts]
        fitting = [row for row in zip(source.problems, texts, encoded, strict=True) if len(row[2]) <= limit]
        self._prompts = [Prompt(number, *row) for number, row in enumerate(fitting)]
        if not self._prompts:
            raise UserError(
                f"Every prompt of {name} is longer than rollout.max_prompt_tokens, or the context, allows: {limit}. "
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
        if task.reward == "math" and (warning := formats.mismatch(name, source.problems, task.system_prompt)):
            _log.warning(warning)

    def __len__(self) -> int:
        return len(self._prompts)

    def __getitem__(self, number: int) -> Prompt:
        return self._prompts[number]

    def __iter__(self) -> Iterator[Prompt]:
        return iter(self._prompts)

    def shared_with(self, other: "Prompts") -> list[Prompt]:
        """Those whose problem `other` has too, under whatever instruction and white space."""
        ours, theirs = ([prompt.problem for prompt in prompts] for prompts in (self, other))
        return [self._prompts[i] for i in overlap.shared(ours, theirs, self._instruction)]

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for prompt in self._prompts:
            graded_by = prompt.problem.extra if self._own_reward else prompt.problem.answer_format
            digest.update(json.dumps([prompt.tokens.tolist(), prompt.problem.answer, graded_by], default=str).encode())
        return digest.hexdigest()

    def take(self, position: int, count: int) -> list[Prompt]:
        """`count` prompts from `position` on, in an endless stream that has each once an epoch, freshly shuffled."""
        size, count = len(self._prompts), max(count, 0)
        epochs = range(position // size, (position + count) // size + 1)
        order = np.concatenate([np.random.default_rng([self._seed, epoch]).permutation(size) for epoch in epochs])
        return [self._prompts[i] for i in order[position % size :][:count]]
