"""Results as plain text, for the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ripo_jax.evaluation import tables
from ripo_jax.evaluation.tables import Row, Step
from ripo_jax.rewards import scores


def training(rows: Sequence[Row], record: Mapping[str, Any]) -> str:
    """The scores before training, at the best step and at the last."""
    steps = tables.of_training(rows, record)
    if not steps:
        return ""
    shown = {f"{label} (step {step})": steps[step] for label, step in tables.highlights(steps).items()}
    every = [row for step in shown.values() for row in step.values()]
    accuracy = all(map(tables.is_accuracy, every))
    lines = []
    for label, step in shown.items():
        lines.append(_averages(label, step, accuracy))
        if not accuracy and all(map(tables.passes, every)):
            lines.append(_line("  pass@1", [100 * row["pass_at"]["1"] for row in step.values()], ".1f"))
    return "\n".join([_aligned(steps[max(steps)], lines, accuracy), *_notes(every)])


def one_step(rows: Sequence[Row]) -> str:
    """All that one evaluation measured."""
    step = {row["source"]: row for row in rows}
    accuracy = all(map(tables.is_accuracy, rows))
    lines = [_averages(f"step {rows[0]['step']}", step, accuracy)]
    if all(map(tables.passes, rows)):
        lines += [_line(f"pass@{k}", [100 * row["pass_at"][k] for row in rows], ".1f") for k in rows[0]["pass_at"]]
    lines.append(_line("mean length", [row["length_mean"] for row in rows], ".0f"))
    lines.append(_line("truncated", [row["truncated_share"] for row in rows], ".0%"))
    lines.append(_line("no answer", [row["no_answer_share"] for row in rows], ".0%"))
    if any(left_out := [row.get("left_out_share", 0) for row in rows]):
        lines.append(_line("left out", left_out, ".1%"))
    if any(failed := [row["grading_timeouts"] + row["grading_errors"] for row in rows]):
        lines.append(_line("not graded", failed, ".0f"))
    return "\n".join([_aligned(step, lines, accuracy), *_notes(rows)])


def _notes(rows: Sequence[Row]) -> list[str]:
    return ([] if all(map(tables.passes, rows)) else [scores.NO_RIGHT]) + tables.omissions(rows)


def _line(label: str, values: list[float], spec: str) -> list[str]:
    return [label, *(f"{value:{spec}}" for value in [*values, np.mean(values)])]


def _averages(label: str, step: Step, accuracy: bool) -> list[str]:
    figures = [(row["avg"], *row["avg_interval"]) for row in step.values()]
    figures.append((tables.mean(step), *tables.mean_interval(step)))
    cells = ([f"{100 * x:.1f}" if accuracy else f"{x:.3f}" for x in cell] for cell in figures)
    return [label, *(f"{value} [{low}, {high}]" for value, low, high in cells)]


def _aligned(step: Step, lines: list[list[str]], accuracy: bool) -> str:
    samples = next(iter(step.values()))["samples"]
    cells = [["", *step, "mean"], *lines]
    if len(step) == 1:  # the mean would repeat the only column
        cells = [line[:-1] for line in cells]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    body = ["  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]) for line in cells]
    title = "Held-out accuracy (mean reward × 100)" if accuracy else "Held-out mean reward"
    return "\n".join([f"{title}: avg@{samples}, with 95% intervals over problems", *body])
