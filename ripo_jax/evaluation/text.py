"""Results as plain text, for the terminal."""

from collections.abc import Sequence

import numpy as np

from ripo_jax.evaluation import tables
from ripo_jax.evaluation.tables import Row, Step


def training(rows: Sequence[Row]) -> str:
    """Accuracy before training, at the best step and at the last."""
    final = min(rows, key=lambda row: -row["step"], default={})  # the first to reach the last step is training's own
    steps = tables.by_step(row for row in rows if row["settings"] == final["settings"])
    if not steps:
        return ""
    shown = [_averages(f"{label} (step {step})", steps[step]) for label, step in tables.highlights(steps).items()]
    return _aligned(steps[max(steps)], shown)


def one_step(rows: Sequence[Row]) -> str:
    """All that one evaluation measured."""
    step = {row["source"]: row for row in rows}

    def line(label: str, values: list[float], spec: str) -> list[str]:
        return [label, *(f"{value:{spec}}" for value in [*values, np.mean(values)])]

    lines = [_averages(f"step {rows[0]['step']}", step)]
    lines += [line(f"pass@{k}", [100 * row["pass_at"][k] for row in rows], ".1f") for k in rows[0]["pass_at"]]
    lines.append(line("mean length", [row["length_mean"] for row in rows], ".0f"))
    for label in ("truncated", "no answer"):
        lines.append(line(label, [row[f"{label.replace(' ', '_')}_share"] for row in rows], ".0%"))
    if any(failed := [row["grading_timeouts"] + row["grading_errors"] for row in rows]):
        lines.append(line("not graded", failed, ".0f"))
    return _aligned(step, lines)


def _averages(label: str, step: Step) -> list[str]:
    figures = [(row["avg"], *row["avg_interval"]) for row in step.values()]
    figures.append((tables.mean(step), *tables.mean_interval(step)))
    return [label, *("{:.1f} [{:.1f}, {:.1f}]".format(*(100 * x for x in cell)) for cell in figures)]


def _aligned(step: Step, lines: list[list[str]]) -> str:
    samples = next(iter(step.values()))["samples"]
    cells = [line[: -1 if len(step) == 1 else None] for line in (["", *step, "mean"], *lines)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    body = ["  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]) for line in cells]
    return "\n".join([f"Held-out accuracy (mean reward × 100): avg@{samples}, with 95% intervals over problems", *body])
