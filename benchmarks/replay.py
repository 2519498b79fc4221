"""Recorded answers, drawn again by the real sampler: only the model's choice of token is overruled."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ripo_jax.models.tokenizer import Tokenizer
from ripo_jax.sampler.drafts import Draft, SharedPrompt
from ripo_jax.sampler.sampling import Sampling


class Recorded(NamedTuple):
    prompt: list[int]
    answers: list[list[int]]


def read(file: Path, tokenizer: Tokenizer) -> list[Recorded]:
    """From JSON lines that each have a `prompt` and its `responses`."""
    rows = map(json.loads, file.read_bytes().splitlines())
    return [Recorded(tokenizer.encode(row["prompt"]), list(map(tokenizer.encode, row["responses"]))) for row in rows]


@dataclasses.dataclass(frozen=True)
class _Replay(Sampling):
    texts: tuple[tuple[int, ...], ...] = ()  # each sample's prompt and answer

    def draw_at(
        self, logits: jax.Array, key: jax.Array, sample: jax.Array, position: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The real draw is still made, so that it costs what it would."""
        _, logp, entropy = super().draw_at(logits, key, sample, position)
        starts = jnp.asarray(np.cumsum([0, *map(len, self.texts)]))
        return jnp.asarray(np.concatenate(self.texts), jnp.int32)[starts[sample] + position + 1], logp, entropy


class Script:
    """Drafts for these groups, and the `sampling` that completes them. Each answer begins with `filler` random ids."""

    def __init__(self, groups: Sequence[Recorded], vocab: int, filler: int = 0) -> None:
        self._groups = groups
        self._filler = filler
        rng = np.random.default_rng(0)
        self.texts = tuple(
            (*group.prompt, *rng.integers(vocab, size=filler).tolist(), *answer)
            for group in groups
            for answer in group.answers
        )
        self.sampling = _Replay(vocab, stop_ids=(), texts=self.texts)

    def drafts(self) -> list[list[Draft]]:
        lists = []
        samples = iter(range(len(self.texts)))
        for group in self._groups:
            prompt = SharedPrompt(group.prompt)
            lists.append([Draft(prompt, next(samples), self._filler + len(answer)) for answer in group.answers])
            for draft in lists[-1]:
                filler = self.texts[draft.sample][len(group.prompt) :][: self._filler]
                draft.append(list(filler), [0.0] * self._filler, [0.0] * self._filler)
        return lists
