"""Plots of `eval.jsonl`: each benchmark by step, and pass@k against k."""

import dataclasses
import re
import statistics
from collections.abc import Sequence

from ripo_jax.evaluation import tables
from ripo_jax.reporting.benchmarks import Table, protocol
from ripo_jax.reporting.estimates import Evaluated
from ripo_jax.reporting.experiments import Experiment, differing, shown
from ripo_jax.reporting.plots import Line, Plot, pooled
from ripo_jax.reporting.runs import ReportedRun, Row


def curves(groups: Sequence[Evaluated], table: Table) -> list[Plot]:
    """The table's columns by step, its mean first. There are none until some model has been trained."""
    if not any(step for group in groups for seed in group.seeds.values() for step in seed):
        return []
    sources = table.columns[:-1] if table.averaged else table.columns
    chosen = [("mean", "Mean of the benchmarks", table.averaged)] if table.averaged else []
    chosen += [(_file_name(source, sources), source, [source]) for source in sources]
    plots = []
    for name, title, used in chosen:
        having = [group for group in groups if group.fingerprints.keys() >= set(used)]
        lines = [line for group in having for line in _by_step(group, used)]
        counts = {group.settings.get("samples") for group in having}
        unit = f"avg@{counts.pop() or 'k'}" if len(counts) == 1 else "avg@k"
        plots.append(Plot(f"avg_{name}", title, "", "Step", unit, lines, y_axis="share" if table.percent else "linear"))
    return plots


def pass_at_k(experiments: Sequence[Experiment]) -> list[Plot]:
    """For each source, the evaluation with the most samples after training, and dotted, the one before."""
    rows = [row for each in experiments for run in each.runs for row in run.evaluations]
    sources = list(dict.fromkeys(row["source"] for row in rows))
    plots = []
    for source in sources:
        chosen = [(each, _richest(each.runs, source, trained)) for each in experiments for trained in (True, False)]
        chosen = [(each, seeds) for each, seeds in chosen if seeds]
        if lines := [line for each, seeds in chosen for line in _by_k(each, seeds)]:
            name = f"pass_at_k_{_file_name(source, sources)}"
            plots.append(Plot(name, source, _caption(chosen), "k", "pass@k", lines, "k", "share"))
    return plots


def _by_step(group: Evaluated, sources: Sequence[str]) -> list[Line]:
    seeds: list[dict[float, float]] = [
        {step: statistics.fmean(lines[source]["avg"] for source in sources) for step, lines in seed.items()}
        for seed in group.seeds.values()
    ]
    return pooled(group.number, group.label, seeds)


def _richest(runs: Sequence[ReportedRun], source: str, trained: bool) -> list[Row]:
    """The line with the most samples, then the latest step, then the newest; and its like from the other seeds."""

    def is_wanted(row: Row) -> bool:
        return row["source"] == source and bool(row["step"]) == trained and bool(tables.passes(row))

    seeds = [[row for row in reversed(run.evaluations) if is_wanted(row)] for run in runs]
    if not any(seeds):
        return []
    top = max((row for rows in seeds for row in rows), key=lambda row: (row["samples"], row["step"]))
    alike = ([row for row in rows if _conditions(row) == _conditions(top)] for rows in seeds)
    return [rows[0] for rows in alike if rows]


def _conditions(row: Row) -> tuple[int, str, Row]:
    return row["step"], row["fingerprint"], protocol(row)


def _by_k(experiment: Experiment, seeds: Sequence[Row]) -> list[Line]:
    start = seeds[0]["step"] == 0 and experiment.runs[0].trains
    values: list[dict[float, float]] = [{int(k): value for k, value in row["pass_at"].items()} for row in seeds]
    intervals = seeds[0].get("pass_at_interval") if len(seeds) == 1 and not start else None
    whiskers = [intervals[k] for k in sorted(seeds[0]["pass_at"], key=int)] if intervals else []
    label = f"{experiment.label}, before" if start else experiment.label
    lines = pooled(experiment.number, label, values)
    return [dataclasses.replace(line, whiskers=whiskers, dotted=start) for line in lines]


def _caption(chosen: Sequence[tuple[Experiment, Sequence[Row]]]) -> str:
    """Which evaluation each solid line shows, and whether the lines can be compared."""
    labels: dict[str, list[str]] = {}
    for each, seeds in chosen:
        if seeds[0]["step"]:
            label = each.label
            if len(seeds) < len(each.runs):
                label += f" ({len(seeds)} of {len(each.runs)} seeds)"
            labels.setdefault(f"Step {seeds[0]['step']}, {seeds[0]['samples']} samples", []).append(label)
    parts = [f"{text}: {', '.join(names)}." for text, names in labels.items()]
    settings = [protocol(seeds[0]) for _, seeds in chosen]
    for key in differing(settings):
        if key != "samples":  # pass@k is unbiased for any number of them
            values = dict.fromkeys(shown(own.get(key)) for own in settings)
            parts.append(f"The lines differ in {key} ({', '.join(values)}).")
    if len({seeds[0]["fingerprint"] for _, seeds in chosen}) > 1:
        parts.append("The lines differ in their problems.")
    return " ".join(parts)


def _file_name(source: str, sources: Sequence[str]) -> str:
    """Safe on any file system, and numbered since two sources may give the same letters."""
    return f"{sources.index(source) + 1}_{re.sub('[^A-Za-z0-9]+', '_', source)[-40:].strip('_')}"
