"""A source's problems as token ids, and the order in which a run takes them."""

import dataclasses
import hashlib
import json
import logging
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ripo_jax.config import Config, Task
from ripo_jax.core.errors import UserError
from ripo_jax.core.problem import Problem
from ripo_jax.models.tokenizer import Tokenizer
from ripo_jax.storage.hub import DataSets
from ripo_jax.tasks import formats, overlap, sources

_log = logging.getLogger(__name__)
_CHAT_FORMAT = re.compile(r"\s*(?:<s>|<bos>)?(?:<[|｜][^<>]{1,40}[|｜]>|<start_of_turn>|\[INST\])")


class Prompt(NamedTuple):
    number: int
    problem: Problem
    text: str  # as the model sees it
    tokens: np.ndarray


def row_format(task: Task, tokenizer: Tokenizer | None = None, trusted: bool = False) -> sources.RowFormat:
    found = sources.RowFormat(task.answer_format, task.instruction, task.prompt_column, task.answer_column, task.reward)
    return dataclasses.replace(found, is_templated=tokenizer.is_templated, trusted=trusted) if tokenizer else found


class Prompts:
    def __init__(
        self,
        name: str,
        tokenizer: Tokenizer,
        config: Config,
        limit: int,
        source: sources.Source | None = None,
        data_sets: DataSets | None = None,
        trusted: bool = False,
    ) -> None:
        """Reads the source `name`, unless it is given. Prompts of more than `limit` tokens are dropped and counted.

        `trusted` is as in `sources.RowFormat`.
        """
        self.name = name
        task = config.task
        if source is None:
            _log.info("Reading %s.", name)
            source = sources.load(name, row_format(task, tokenizer, trusted), data_sets)
            _report_flaws(name, source)
        self._seed = config.seed
        self._own_reward = row_format(task).own_reward
        self._instruction = task.instruction
        texts = []
        encoded = []
        for problem in source.problems:
            text, ids = tokenizer.prompt(problem.messages, task.system_prompt, problem.template_arguments)
            texts.append(text)
            encoded.append(np.array(ids, np.int32))
        _report_templated(name, source.problems, texts)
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
        return fingerprint(((prompt.tokens.tolist(), prompt.problem) for prompt in self), self._own_reward)

    def take(self, position: int, count: int) -> list[Prompt]:
        """`count` prompts from `position` on, in an endless stream that has each once an epoch, freshly shuffled."""
        size = len(self._prompts)
        count = max(count, 0)
        epochs = range(position // size, (position + count) // size + 1)
        order = np.concatenate([np.random.default_rng([self._seed, epoch]).permutation(size) for epoch in epochs])
        return [self._prompts[i] for i in order[position % size :][:count]]


def fingerprint(prompts: Iterable[tuple[list[int], Problem]], own_reward: bool) -> str:
    """Of each prompt's tokens, and of all that its answers are graded by. Runs store it, so it must stay."""
    digest = hashlib.sha256()
    for tokens, problem in prompts:
        graded_by = problem.extra if own_reward else problem.answer_format
        digest.update(json.dumps([tokens, problem.answer, graded_by], default=str).encode())
    return digest.hexdigest()


def _report_flaws(name: str, source: sources.Source) -> None:
    for reason, tally in source.dropped.items():
        _log.info("%s: dropped %d rows with %s, as in %s.", name, tally.count, reason, tally.examples[0])
    for reason, tally in source.doubtful.items():
        _log.warning("%s: %d rows have %s, as in %s.", name, tally.count, reason, tally.examples[0])


def _report_templated(name: str, problems: list[Problem], texts: list[str]) -> None:
    whole = [problem.prompt == text for problem, text in zip(problems, texts, strict=True)]
    if any(whole):
        _log.info(
            "%s: %d prompts are in the model's chat format, and get no instruction or system turn.", name, sum(whole)
        )
    if foreign := sum(not own and bool(_CHAT_FORMAT.match(p.prompt)) for p, own in zip(problems, whole, strict=True)):
        _log.warning(
            "%s: %d prompts look templated, but are no whole prompt for this model, and stay text.", name, foreign
        )
