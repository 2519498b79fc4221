"""pass@k, and intervals that treat the problems as the random sample. It needs NumPy alone."""

import math

import numpy as np

from ripo_jax.core.errors import UserError

LARGEST_K = 128
_RESAMPLES = 2000


def pass_at(k: int, right: np.ndarray, samples: int) -> np.ndarray:
    """For each problem, the chance that k of its samples hold a right one: 1 − C(n − c, k) / C(n, k).

    This estimates pass@k without bias (Chen et al., arXiv 2107.03374).
    """
    if not 1 <= k <= samples:
        raise UserError(f"pass@{k} needs at least {k} samples of each problem, but there are {samples}.")
    by_count = [1 - math.comb(samples - c, k) / math.comb(samples, k) for c in range(samples + 1)]
    return np.array(by_count)[right]


def pass_at_of_graded(k: int, right: np.ndarray, graded: np.ndarray) -> np.ndarray:
    """The same where only `graded` of a problem's samples count. With fewer than k, all are taken; with none, NaN."""
    chances = np.full(len(right), np.nan)
    for count in set(graded.tolist()) - {0}:
        chances[graded == count] = pass_at(min(k, count), right[graded == count], count)
    return chances


def reported_ks(samples: int) -> list[int]:
    """The powers of 2 that the samples allow, and their number itself."""
    return sorted({min(2**i, samples) for i in range(LARGEST_K.bit_length())})


def interval(*benchmarks: np.ndarray) -> tuple[float, float]:
    """A 95% percentile bootstrap interval for the mean of the benchmarks' means. Each array has a value per problem.

    Problems are resampled within each benchmark. Differences by problem give the paired interval of two runs. A
    problem whose value is NaN is left out.
    """
    rng = np.random.default_rng(0)
    means = np.zeros(_RESAMPLES)
    for benchmark in benchmarks:
        values = benchmark[~np.isnan(benchmark)]
        distinct, counts = np.unique(values, return_counts=True)
        times_drawn = rng.multinomial(len(values), counts / len(values), _RESAMPLES)  # [resample, distinct value]
        means += times_drawn @ distinct / len(values)
    low, high = np.percentile(means / len(benchmarks), [2.5, 97.5])
    return float(low), float(high)
