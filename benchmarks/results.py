"""What a part of the benchmark found, and how it is printed."""

import dataclasses
import statistics
from typing import Any, Literal

import numpy as np

Cell = float | list[float]  # one figure, or one for each repeat


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    value: float
    bound: Literal["at least", "at most"]
    limit: float

    @property
    def met(self) -> bool:
        return self.value >= self.limit if self.bound == "at least" else self.value <= self.limit


@dataclasses.dataclass(frozen=True)
class Result:
    about: str
    columns: dict[str, dict[str, Cell]]
    targets: list[Target]
    raw: dict[str, Any]  # as the measurements gave it

    def __str__(self) -> str:
        labels = dict.fromkeys(label for column in self.columns.values() for label in column)
        rows = [["", *self.columns]]
        rows += [[label, *(_cell(column.get(label)) for column in self.columns.values())] for label in labels]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        for target in self.targets:
            verdict = f"target: {target.bound} {_number(target.limit)}, {'met' if target.met else 'MISSED'}"
            lines.append(f"{target.name}: {_number(target.value)} ({verdict})")
        return "\n  ".join([self.about, *lines])


def ratio(top: dict[str, Cell], bottom: dict[str, Cell], label: str) -> float:
    return median(top[label]) / median(bottom[label])


def ratio_of_neighbours(top: dict[str, Cell], bottom: dict[str, Cell], label: str) -> float:
    """The median of each repeat's own ratio, from which a slow spell of the machine cancels."""
    return float(np.median(np.divide(top[label], bottom[label])))


def median(cell: Cell) -> float:
    return statistics.median(cell) if isinstance(cell, list) else cell


def _cell(cell: Cell | None) -> str:
    if cell is None:
        return "-"
    spread = f" ({_number(min(cell))} to {_number(max(cell))})" if isinstance(cell, list) and len(set(cell)) > 1 else ""
    return _number(median(cell)) + spread


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
