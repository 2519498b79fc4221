"""A plot as numbers, before it is drawn."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np


@dataclasses.dataclass(frozen=True)
class Line:
    """One experiment's line in a plot: the mean over seeds at each x, and their range. NaN leaves a gap."""

    number: int  # of the experiment
    label: str
    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    whole: np.ndarray  # whether every seed has a value here
    whiskers: Sequence[Sequence[float]] = ()  # an interval at each x
    dotted: bool = False


@dataclasses.dataclass(frozen=True)
class Plot:
    """A line chart."""

    name: str  # of its file
    title: str
    caption: str
    x_label: str
    y_label: str
    lines: list[Line]
    x_axis: Literal["steps", "k", "decades", "share"] = "steps"
    y_axis: Literal["linear", "share", "log"] = "linear"  # log: only if the values are far apart
    level: float | None = None  # a height to mark
    marks: Sequence[tuple[int, float]] = ()  # an experiment's number, and an x at which its code was changed


@dataclasses.dataclass(frozen=True)
class Bars:
    """A chart of horizontal bars, each divided into parts."""

    name: str
    title: str
    caption: str
    x_label: str
    rows: list[str]
    parts: dict[str, list[float]]  # each has a length for every row


def pooled(number: int, label: str, seeds: Sequence[Mapping[float, float]]) -> list[Line]:
    """A line through each seed's values by x, or none if no value is finite."""
    x = sorted({place for seed in seeds for place in seed})
    values = np.ma.masked_invalid(np.array([[seed.get(place) for place in x] for seed in seeds], float))
    if not values.count():
        return []
    mean = np.ma.filled(values.mean(axis=0), np.nan)
    low = np.ma.filled(values.min(axis=0), np.nan)
    high = np.ma.filled(values.max(axis=0), np.nan)
    seeds_with_values = np.count_nonzero(values.count(axis=1))
    whole = values.count(axis=0) == seeds_with_values
    return [Line(number, label, np.array(x, float), mean, low, high, whole)]
