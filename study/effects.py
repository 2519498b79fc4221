"""Measures of a run, their intervals over seeds and problems, and what an interval says of a claim."""

import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from ripo_jax.evaluation import seeds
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


def hard_less_easy(result: Result) -> float:
    return hard(result) - easy(result)


def reach(result: Result) -> float:
    """How far pass@64 lies above the accuracy."""
    return points_at_64(result) - points(result)


def entropy_kept(result: Result) -> float:
    """Over the last three steps, in percent of the first step's."""
    return 100 * statistics.fmean(result["entropy"][-3:]) / result["entropy"][0]


def spike(result: Result) -> float:
    return result["spike"]


# The same measures from each problem's share of right samples, [..., level, problem]. Their mean is the measure.
_BY_PROBLEM: dict[Measure, Callable[[np.ndarray], np.ndarray]] = {
    points: lambda share: 100 * share,
    points_at_64: lambda share: 100.0 * (share > 0),
    reach: lambda share: 100 * ((share > 0) - share),
    hard: lambda share: 100 * share[..., 2:, :],
    # Twice, since each half of the levels is only half of the mean.
    hard_less_easy: lambda share: 200 * share * np.array([[-1], [-1], [1], [1]]),
}


class Effect(NamedTuple):
    """A mean over seeds, and the ends of its 95% interval."""

    mean: float
    low: float
    high: float
    lacks_problems: bool = False  # of a difference on the test problems, whose interval takes those as fixed

    def __str__(self) -> str:
        text = f"{self.mean:z.1f} [{self.low:z.1f}, {self.high:z.1f}]".replace("-", "−")
        return f"{text}†" if self.lacks_problems else text


def effect(table: Table, measure: Measure, method: str, less: str | None = None, relative: bool = False) -> Effect:
    """A method's measure, perhaps less another's on the same seed, and perhaps in percent of the first's mean.

    A difference gets an interval over seeds and problems together, if both methods' runs have scores by problem.
    """
    ours = list(table[method].values())
    theirs = [table[less][seed] for seed in table[method]] if less else []
    values = np.array(list(map(measure, ours)))
    scale = 100 / values.mean() if relative else 1
    if theirs:
        values = values - list(map(measure, theirs))

    has_problems = bool(theirs) and measure in _BY_PROBLEM and all("right" in run for run in ours + theirs)
    if has_problems:
        margin = seeds.margin_of_difference(_by_level(measure, ours), _by_level(measure, theirs), paired=True)
    else:
        margin = seeds.margin([values[:, None]])
    mean = values.mean()
    lacks_problems = bool(theirs) and not has_problems and measure not in (entropy_kept, spike)
    return Effect(scale * mean, scale * (mean - margin), scale * (mean + margin), lacks_problems)


def _by_level(measure: Measure, runs: Sequence[Result]) -> list[np.ndarray]:
    samples = max(map(int, runs[0]["pass_at"]))
    shares = np.array([run["right"] for run in runs]) / samples
    return list(_BY_PROBLEM[measure](shares).swapaxes(0, 1))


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
