"""What is kept of a run: one line of `results.jsonl`."""

import statistics
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath

from ripo_jax import storage
from ripo_jax.core.errors import UserError
from ripo_jax.evaluation import tables
from ripo_jax.storage import records

Result = dict[str, Any]
FORMAT_VERSION = 1


def summary(run: epath.Path, curves: bool) -> Result:
    """Accuracy is pass@1, which counts right answers whatever the reward gives the wrong ones."""
    metrics = records.read_rows(run / "metrics.jsonl")
    evaluations = records.read_rows(run / "eval.jsonl")
    steps = len(metrics)
    widest = max(row["samples"] for row in evaluations)
    last = [row for row in evaluations if (row["step"], row["samples"]) == (steps, widest)]
    found = {"steps": steps, "pass_at": {k: [row["pass_at"][k] for row in last] for k in last[0]["pass_at"]}}
    if not curves:
        return rounded(found)
    if all(map(tables.is_accuracy, last)):  # the number of right samples, by source and problem
        found["right"] = [[round(score * widest) for score in row["scores"]] for row in last]
    during = [row for row in evaluations if row["samples"] == evaluations[0]["samples"]]
    norms = [update["grad_norm"] for row in metrics for update in row["updates"] if update["grad_norm"]]
    found["accuracy"] = {
        str(step): statistics.fmean(row["pass_at"]["1"] for row in during if row["step"] == step)
        for step in sorted({row["step"] for row in during})
    }
    found["entropy"] = [row["entropy"] for row in metrics]
    found["spike"] = max(norms) / statistics.median(norms) if norms else 1.0
    found["skipped_updates"] = sum(row["skipped_updates"] for row in metrics)
    if "clipped_low_by_decade" in metrics[0]:  # an own objective has no bounds
        tokens = np.array([row["tokens_by_decade"] for row in metrics], float)
        for bound in ("low", "high"):
            clipped = np.array([row[f"clipped_{bound}_by_decade"] for row in metrics], float)
            found[f"clipped_{bound}"] = float(np.nansum(clipped * tokens) / steps)
    for name in ("kl", "hinge_active", "effective_negatives", "sampling_rounds"):
        if values := [row[name] for row in metrics if isinstance(row.get(name), int | float)]:
            found[name] = statistics.fmean(values)
    return rounded(found)


def accuracy(result: Result, k: int = 1, levels: slice = slice(None)) -> float:
    """At the last step."""
    return float(np.mean(result["pass_at"][str(k)][levels]))


def read(file: Path) -> dict[str, Result]:
    """By key."""
    rows = records.read_rows(storage.path(file))
    if any(row.get("format_version") != FORMAT_VERSION for row in rows):
        raise UserError(f"{file} does not hold the results of a study, in format {FORMAT_VERSION}.")
    return {row["key"]: row for row in rows}


def append(file: Path, result: Result) -> None:
    """In one write, so that several processes can share the file."""
    storage.append(storage.path(file), records.as_lines([{"format_version": FORMAT_VERSION, **result}]).encode())


def rounded(value: Any, digits: int = 4) -> Any:
    if isinstance(value, dict):
        return {key: rounded(item, digits) for key, item in value.items()}
    if isinstance(value, list):
        return [rounded(item, digits) for item in value]
    return float(f"{value:.{digits}g}") if isinstance(value, float) else value
