"""The arithmetic and the bytes that a model needs, for lower bounds and utilisation."""

import math

import numpy as np

from ripo_jax.models import weights
from ripo_jax.models.architecture import Architecture
from ripo_jax.models.transformer import MATRICES


def forward_flops(arch: Architecture, prompts: np.ndarray, answers: np.ndarray) -> float:
    """For prompts of lengths [Q], each computed once, and their answers of lengths [Q, G]."""
    prompts = prompts.astype(float)
    inputs = answers - 1.0
    matrices = sum(math.prod(weights.table(arch)[name].shape) for name in MATRICES)
    pairs = np.sum(prompts * (prompts + 1) / 2) + np.sum(inputs * prompts[:, None] + inputs * (inputs + 1) / 2)
    attention = 4 * arch.layers * arch.heads * arch.head_dim * pairs
    return float(
        2 * matrices * (prompts.sum() + inputs.sum()) + attention + 2 * arch.vocab * arch.embed * answers.sum()
    )


def cached_tokens_read(prompts: np.ndarray, answers: np.ndarray) -> float:
    """Over all decode steps, if a group is decoded together and reads its prompt once a step."""
    return float(np.sum((prompts - 1.0) * answers.max(axis=1)) + np.sum(answers * (answers + 1.0) / 2))


def weights_read(arch: Architecture) -> int:
    """The parameters that one decode step reads. Of an embedding that is not also the head it takes only a few rows."""
    return weights.count(arch) - (0 if arch.tied else arch.vocab * arch.embed)


def long_tailed(shape: tuple[int, ...], median: float, limit: int) -> np.ndarray:
    """Answer lengths: log-normal with σ = 0.8, capped at `limit`, and the same on every call."""
    return np.clip(np.random.default_rng(0).lognormal(math.log(median), 0.8, shape), 1, limit).astype(int)
