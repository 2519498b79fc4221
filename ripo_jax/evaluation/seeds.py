"""Intervals that take both the training seeds and the problems as random samples.

A mean score varies with the seeds that were run, and with the problems that were asked. The variance of the seeds' own
means covers the first, and with it all noise of one seed on one problem. The variance of the problems' means has that
noise too, so only its excess is added. Each part gets Student's t for its own degrees of freedom, since there may be
only three seeds. docs/reports.md has the formula, and its coverage in simulation.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

FEWEST_SEEDS = 3

Scores = Sequence[np.ndarray]  # for each benchmark, [seed, problem]; NaN where the reward left every sample out


def margin(scores: Scores) -> float:
    """Half the width of the 95% interval for the mean of the benchmarks' means."""
    return _margin([[_filled(benchmark) for benchmark in scores]])


def margin_of_difference(first: Scores, second: Scores, paired: bool) -> float:
    """The same for one method less another, on the same problems.

    `paired` says that the two have the same seeds, in the same order. Otherwise a side may be one fixed model.
    """
    ours = [_filled(benchmark) for benchmark in first]
    theirs = [-_filled(benchmark) for benchmark in second]
    return _margin([[a + b for a, b in zip(ours, theirs, strict=True)]] if paired else [ours, theirs])


def _margin(sides: Sequence[Scores]) -> float:
    """For the sum of the sides' means, where no two sides share a seed."""
    benchmarks = [_on_common_problems(parts) for parts in zip(*sides, strict=True)]

    of_seeds = []  # a variance and its degrees of freedom, for each side that has several seeds
    for side in zip(*benchmarks, strict=True):
        means = np.mean([scores.mean(axis=1) for scores in side], axis=0)
        if len(means) > 1:
            of_seeds.append((_variance_of_mean(means), len(means) - 1))

    of_problems = []  # the same, for each benchmark that has several problems
    noise = 0.0
    for parts in benchmarks:
        means = np.sum([scores.mean(axis=0) for scores in parts], axis=0)
        if len(means) > 1:
            of_problems.append((_variance_of_mean(means) / len(benchmarks) ** 2, len(means) - 1))
            noise += sum(map(_noise_in_mean, parts)) / len(benchmarks) ** 2

    seeds = _t(of_seeds) ** 2 * sum(variance for variance, _ in of_seeds)
    # A few seeds' means may tie by chance, and so hide the noise. Student's t allows for that on average, so a floor
    # of 1.96 standard errors, and not one, would make a 99% interval of it where seeds are alike.
    seeds = max(seeds, noise)
    problems = _t(of_problems) ** 2 * max(sum(variance for variance, _ in of_problems) - noise, 0.0)
    return math.sqrt(seeds + problems)


def _variance_of_mean(values: np.ndarray) -> float:
    return float(values.var(ddof=1)) / len(values)


def _noise_in_mean(scores: np.ndarray) -> float:
    """The variance that the mean gets from what neither the seed nor the problem explains."""
    seeds, problems = scores.shape
    if seeds == 1:
        return 0.0
    residuals = scores - scores.mean(axis=0) - scores.mean(axis=1, keepdims=True) + scores.mean()
    return float(np.square(residuals).sum()) / ((seeds - 1) * (problems - 1)) / scores.size


def _t(parts: Sequence[tuple[float, int]]) -> float:
    """Student's 97.5% quantile for a sum of variances, with Satterthwaite's degrees of freedom."""
    total = sum(variance for variance, _ in parts)
    if not total:
        return 0.0
    return float(stdtrit(1 / sum((variance / total) ** 2 / freedom for variance, freedom in parts), 0.975))


def _filled(scores: np.ndarray) -> np.ndarray:
    """A gap gets what the problem's and the seed's other scores predict. The problem's alone would make seeds alike."""
    missing = np.isnan(scores)
    if not missing.any():
        return scores
    known = np.ma.masked_array(scores, missing)
    # Least squares for seed + problem. With the problems' terms eliminated, one equation is left for each seed.
    present = (~missing).astype(float)
    equations = np.diag(present.sum(axis=1)) - (present / np.maximum(present.sum(axis=0), 1)) @ present.T
    leads = (known - known.mean(axis=0)).filled(0).sum(axis=1, keepdims=True)
    of_seed = np.linalg.lstsq(equations, leads, rcond=1e-10)[0]
    of_problem = (known - of_seed).mean(axis=0)
    return np.where(missing, of_seed + of_problem.filled(np.nan), scores)


def _on_common_problems(parts: Sequence[np.ndarray]) -> list[np.ndarray]:
    known = ~np.isnan(np.concatenate(parts)).any(axis=0)
    return [scores[:, known] for scores in parts]
