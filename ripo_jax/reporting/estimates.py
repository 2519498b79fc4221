"""A checkpoint's score over its seeds, its lead over another, and how sure each is."""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from ripo_jax.evaluation import seeds, tables
from ripo_jax.evaluation.statistics import interval
from ripo_jax.reporting.runs import Row

Over = Literal["seeds and problems", "problems", ""]  # what an interval takes as random; empty if there is none


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluated:
    """The seeds of an experiment that were evaluated alike: on the same problems, under the same settings."""

    number: int
    label: str
    settings: Row
    fingerprints: dict[str, str]  # by source
    seeds: dict[int, dict[int, tables.Step]]  # by seed and step


@dataclasses.dataclass(frozen=True, eq=False)
class Highlight:
    """An experiment's scores at one of `tables.highlights`, taken from each seed that has it."""

    of: Evaluated
    kind: str  # before, best or last
    seeds: list[int]
    steps: list[int]  # one for each seed
    lines: list[tables.Step]  # the same

    @property
    def is_trained(self) -> bool:
        """If not, all its seeds have one model."""
        return self.kind != "before"

    @property
    def chosen_among(self) -> set[int]:
        """Of how many checkpoints a seed's is the best. The more there are, the more luck flatters it."""
        if self.kind != "best":
            return {1}
        return {len(self.of.seeds[seed].keys() - {0}) for seed in self.seeds}

    @property
    def distinct_steps(self) -> list[int]:
        """Each seed's step, or the one that they share."""
        return self.steps if len(set(self.steps)) > 1 else self.steps[:1]

    def by_seed(self, source: str) -> np.ndarray:
        """[seed, problem], from the lowest seed up."""
        return np.array([step[source]["scores"] for step in self.lines], float)[np.argsort(self.seeds)]

    def scores(self, source: str) -> np.ndarray:
        """For each problem, the mean over the seeds; NaN if the reward left all its samples out."""
        return np.ma.masked_invalid(self.by_seed(source)).mean(0).filled(np.nan)

    def averages(self, sources: Sequence[str]) -> list[float]:
        """For each seed, the mean over these sources."""
        return [statistics.fmean(step[source]["avg"] for source in sources) for step in self.lines]


class Estimate(NamedTuple):
    """A score, and the ends of its 95% interval."""

    value: float
    low: float | None = None
    high: float | None = None


def over(*sides: Highlight) -> Over:
    """For a score, or the difference of two.

    With too few seeds, an interval over the problems still says something of one trained model. Between two it would be
    read as a verdict on their methods.
    """
    trained = [side for side in sides if side.is_trained]
    if trained and all(len(side.seeds) >= seeds.FEWEST_SEEDS for side in trained):
        return "seeds and problems"
    return "problems" if len(trained) < 2 else ""


def score(row: Highlight, sources: Sequence[str]) -> Estimate | None:
    """The mean over these sources, unless one is missing."""
    if not all(source in row.of.fingerprints for source in sources):
        return None
    value = statistics.fmean(row.averages(sources))
    if over(row) == "problems":
        return Estimate(value, *interval(*map(row.scores, sources)))
    margin = seeds.margin([row.by_seed(source) for source in sources])
    if all(tables.is_accuracy(step[source]) for step in row.lines for source in sources):
        return Estimate(value, max(value - margin, 0.0), min(value + margin, 1.0))
    return Estimate(value, value - margin, value + margin)


def difference(a: Highlight, b: Highlight, sources: Sequence[str]) -> Estimate | None:
    """None unless both have answered the very same problems."""
    ours = a.of.fingerprints
    theirs = b.of.fingerprints
    if not all(source in ours and ours[source] == theirs.get(source) for source in sources):
        return None
    by_problem = [a.scores(source) - b.scores(source) for source in sources]
    if any(np.isnan(values).all() for values in by_problem):
        return None
    value = statistics.fmean(map(np.nanmean, by_problem))
    if not over(a, b):
        return Estimate(value)
    if over(a, b) == "problems":
        return Estimate(value, *interval(*by_problem))

    paired = sorted(a.seeds) == sorted(b.seeds)

    def arrays(side: Highlight) -> list[np.ndarray]:
        if paired or side.is_trained:
            return [side.by_seed(source) for source in sources]
        return [side.scores(source)[None] for source in sources]  # one fixed model, however often it was evaluated

    margin = seeds.margin_of_difference(arrays(a), arrays(b), paired)
    return Estimate(value, value - margin, value + margin)
