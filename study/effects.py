"""Measures of a run, their intervals over seeds, and what an interval says of a claim."""

import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import scipy.stats

from study.results import Result, accuracy

Table = Mapping[str, Mapping[int, Result]]  # by method and seed
Measure = Callable[[Result], float]
Verdict = Literal["supported", "contradicted", "inconclusive"]


def points(result: Result) -> float:
    return 100 * accuracy(result)


def points_at_64(result: Result) -> float:
    return 100 * accuracy(result, 64)


def gain(result: Result) -> float:
    """From the first evaluation during training to the last."""
    curve = list(result["accuracy"].values())
    return 100 * (curve[-1] - curve[0])


def fall(result: Result) -> float:
    """From the best evaluation during training to the last."""
    curve = list(result["accuracy"].values())
    return 100 * (max(curve) - curve[-1])


def hard(result: Result) -> float:
    return 100 * accuracy(result, levels=slice(2, None))


def easy(result: Result) -> float:
    return 100 * accuracy(result, levels=slice(2))


def entropy_kept(result: Result) -> float:
    """Over the last three steps, in percent of the first step's."""
    return 100 * statistics.fmean(result["entropy"][-3:]) / result["entropy"][0]


def spike(result: Result) -> float:
    return result["spike"]


class Effect(NamedTuple):
    """A mean over seeds, and the ends of its 95% interval."""

    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        return "{:z.1f} [{:z.1f}, {:z.1f}]".format(*self).replace("-", "−")


def interval(values: Sequence[float]) -> Effect:
    """Student's 95% interval for the mean."""
    mean = statistics.fmean(values)
    half = scipy.stats.t.ppf(0.975, len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values))
    return Effect(mean, mean - half, mean + half)


def effect(table: Table, measure: Measure, method: str, less: str | None = None, relative: bool = False) -> Effect:
    """A method's measure, perhaps less another's on the same seed, and perhaps in percent of the first's mean."""
    values = np.array([measure(result) for result in table[method].values()])
    others = np.array([measure(table[less][seed]) if less else 0 for seed in table[method]])
    return interval(((values - others) * (100 / values.mean() if relative else 1)).tolist())


def verdict(found: Effect, above: float = -math.inf, below: float = math.inf) -> Verdict:
    """On the claim that the effect lies between the two."""
    if above < found.low and found.high < below:
        return "supported"
    return "contradicted" if found.high < above or found.low > below else "inconclusive"


def joint(verdicts: Iterable[Verdict]) -> Verdict:
    """On a claim that all of several things hold."""
    found = set(verdicts)
    if "contradicted" in found:
        return "contradicted"
    return "inconclusive" if "inconclusive" in found else "supported"
