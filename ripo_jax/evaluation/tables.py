"""The papers' table, from the lines of `eval.jsonl`: a column for each benchmark, and their mean."""

import collections
import json
import statistics
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ripo_jax.evaluation.statistics import interval

Row = dict[str, Any]
Step = dict[str, Row]  # one step's lines, by source


def by_step(rows: Iterable[Row]) -> dict[int, Step]:
    """The largest table whose steps can be compared: they have the same settings, sources and problems.

    Of equal choices the newest is taken. So a one-off evaluation never displaces a run's curve.
    """
    protocols: dict[str, dict[int, Step]] = collections.defaultdict(lambda: collections.defaultdict(dict))
    for row in rows:
        protocols[json.dumps(row["settings"], sort_keys=True)][row["step"]][row["source"]] = row
    if not protocols:
        return {}
    steps = max(reversed(protocols.values()), key=len)

    def having(wanted: Step) -> dict[int, Step]:
        return {
            step: {source: lines[source] for source in wanted}
            for step, lines in sorted(steps.items())
            if all(lines.get(source, {}).get("fingerprint") == row["fingerprint"] for source, row in wanted.items())
        }

    return max(
        (having(steps[step]) for step in sorted(steps, reverse=True)),
        key=lambda found: len(found) * len(found[max(found)]),
    )


def mean(step: Step) -> float:
    return statistics.fmean(row["avg"] for row in step.values())


def mean_interval(step: Step) -> tuple[float, float]:
    return interval(*(np.array(row["scores"]) for row in step.values()))


def highlights(steps: Mapping[int, Step]) -> dict[str, int]:
    """The steps to show: before training, the best trained one by `mean` (DisCO's protocol), and the last."""
    trained = [step for step in steps if step]
    shown = {"before": 0} if 0 in steps else {}
    return shown | ({"best": max(trained, key=lambda step: mean(steps[step])), "last": trained[-1]} if trained else {})
