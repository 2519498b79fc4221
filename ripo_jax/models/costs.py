"""The arithmetic and the bytes that a model needs, for lower bounds and utilisation."""

import math
from collections.abc import Iterable

import numpy as np

from ripo_jax.models import weights
from ripo_jax.models.architecture import Architecture
from ripo_jax.models.transformer import MATRICES, MLP, is_of_mlp


def forward_flops(arch: Architecture, prompts: np.ndarray, answers: np.ndarray) -> float:
    """For prompts of lengths [Q], each computed once, and their answers of lengths [Q, G]."""
    prompts = prompts.astype(float)
    inputs = answers - 1.0
    matrices = sum(math.prod(weights.table(arch)[name].shape) for name in MATRICES)
    matrices -= _idle(arch, MLP)

    def pairs(window: float) -> float:
        of_prompts = _pairs(prompts, window)
        return np.sum(of_prompts) + np.sum(_pairs(prompts[:, None] + inputs, window) - of_prompts[:, None])

    windowed = sum(arch.windowed)
    in_all_layers = (arch.layers - windowed) * pairs(math.inf) + windowed * pairs(arch.window or 0)
    attention = 4 * arch.heads * arch.head_dim * in_all_layers
    return float(
        2 * matrices * (prompts.sum() + inputs.sum()) + attention + 2 * arch.vocab * arch.embed * answers.sum()
    )


def _pairs(lengths: np.ndarray, window: float) -> np.ndarray:
    """Of a query and a key that it sees, in sequences of these lengths."""
    growing = np.minimum(lengths, window)
    return growing * (growing + 1) / 2 + (lengths - growing) * growing


def expert_parameters(arch: Architecture) -> int:
    """Those of all experts; 0 in a dense model."""
    table = weights.table(arch)
    return sum(math.prod(table[name].shape) for name in table if arch.experts and is_of_mlp(name))


def active_parameters(arch: Architecture) -> int:
    """All but those of the experts that a token does not visit."""
    return weights.count(arch) - _idle(arch, filter(is_of_mlp, weights.table(arch)))


def _idle(arch: Architecture, names: Iterable[str]) -> int:
    if not arch.experts:
        return 0
    whole = sum(math.prod(weights.table(arch)[name].shape) for name in names)
    return whole // arch.experts.count * (arch.experts.count - arch.experts.active)


def cached_tokens_read(prompts: np.ndarray, answers: np.ndarray) -> float:
    """Over all decode steps, if a group is decoded together and reads its prompt once a step."""
    return float(np.sum((prompts - 1.0) * answers.max(axis=1)) + np.sum(answers * (answers + 1.0) / 2))


def weights_read(arch: Architecture) -> int:
    """The parameters that a decode step may read. Of an embedding that is not also the head it takes a few rows."""
    return weights.count(arch) - (0 if arch.tied else arch.vocab * arch.embed)


def long_tailed(shape: tuple[int, ...], median: float, limit: int) -> np.ndarray:
    """Answer lengths: log-normal with σ = 0.8, capped at `limit`, and the same on every call."""
    return np.clip(np.random.default_rng(0).lognormal(math.log(median), 0.8, shape), 1, limit).astype(int)
