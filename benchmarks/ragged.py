"""The sampler alone, on answers that ignore stop tokens and run to given lengths."""

import functools
from typing import Any

import jax
import numpy as np

from benchmarks import entry, timing
from ripo_jax.config import Config
from ripo_jax.models import weights
from ripo_jax.sampler.sampling import Sampling
from ripo_jax.training.trainer import Trainer


def measure(config: Config, job: dict[str, Any]) -> dict[str, Any]:
    with Trainer(config, devices=jax.devices()[:1]) as trainer:
        placed = trainer.model
    model = weights.load(placed.files, placed.arch, placed.mesh, placed.dtype)
    sampler = trainer.layout.sampler(placed.mesh, Sampling(placed.tokenizer.size, stop_ids=()))
    counts: dict[str, int] = {}

    def generate(lengths: np.ndarray) -> None:
        answers = sampler.generate(model, job["prompts"][: len(lengths)], 1, lengths[:, None], jax.random.key(0))
        counts.update(tokens=sum(len(answer.tokens) for (answer,) in answers))
        counts.update(decode_steps=sampler.counts["decode_steps"])

    # Answers that end one by one take the batch through all its sizes. One more than the slots hold is prefilled alone.
    warm_up = functools.partial(generate, np.arange(1, sampler.slots + 2))
    works = {"ours": functools.partial(generate, np.array(job["lengths"]))}
    return timing.after_warm_up(warm_up, works, job["repeats"])["ours"] | counts


if __name__ == "__main__":
    entry.in_place_of_training(measure)
