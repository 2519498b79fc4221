"""A plot as numbers, before it is drawn."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np


@dataclasses.dataclass(frozen=True)
class Line:
    """The mean over seeds at each x, and their range. NaN leaves a gap."""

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
    mean, low, high = (np.ma.filled(reduce(axis=0), np.nan) for reduce in (values.mean, values.min, values.max))
    whole = values.count(axis=0) == np.count_nonzero(values.count(axis=1))
    return [Line(number, label, np.array(x, float), mean, low, high, whole)]
