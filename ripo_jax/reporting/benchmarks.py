"""The benchmark table, and the paired differences between its rows."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Literal

from ripo_jax.evaluation import tables
from ripo_jax.evaluation.seeds import FEWEST_SEEDS
from ripo_jax.reporting import estimates
from ripo_jax.reporting.estimates import Estimate, Evaluated, Highlight
from ripo_jax.reporting.experiments import Experiment, differing, shown
from ripo_jax.reporting.runs import ReportedRun, Row
from ripo_jax.rewards.scores import NO_RIGHT


@dataclasses.dataclass(frozen=True)
class Entry:
    """A row of the table: a checkpoint's scores, or with `minus` its lead over another."""

    checkpoint: Highlight
    minus: Highlight | None
    cells: list[Estimate | None]  # one for each column

    @property
    def over(self) -> estimates.Over:
        return estimates.over(self.checkpoint, self.minus) if self.minus else estimates.over(self.checkpoint)

    def verdict(self, cell: Estimate) -> Literal["up", "down", ""]:
        """The sign of a lead that neither the seeds, nor the problems, nor the choice of a checkpoint explain."""
        if not self.minus or self.over != "seeds and problems" or cell.low is None or cell.high is None:
            return ""
        if self.checkpoint.chosen_among != self.minus.chosen_among:
            return ""
        return "up" if cell.low > 0 else "down" if cell.high < 0 else ""


@dataclasses.dataclass(frozen=True)
class Table:
    """The scores of all experiments, with a column for each benchmark."""

    columns: list[str]
    averaged: list[str]  # the sources of the last column, if that is their mean
    results: list[Entry]
    differences: list[Entry]
    percent: bool  # whether every mean reward is an accuracy
    notes: list[str]

    def number(self, value: float, signed: bool = False) -> str:
        sign = "+z" if signed else "z"
        return f"{100 * value:{sign}.1f}" if self.percent else f"{value:{sign}.3f}"


def protocol(row: Row) -> Row:
    """The settings of a line of `eval.jsonl` that its numbers depend on, other than by chance."""
    return {key: value for key, value in row["settings"].items() if key != "seed"}


def evaluated(experiments: Sequence[Experiment]) -> list[Evaluated]:
    found = []
    for experiment in experiments:
        alike: dict[str, dict[ReportedRun, dict[int, tables.Step]]] = {}
        for run in experiment.runs:
            if steps := tables.by_step(run.evaluations):
                alike.setdefault(json.dumps(_conditions(steps), sort_keys=True), {})[run] = steps
        for members in alike.values():
            label = experiment.label
            if len(alike) > 1:
                label += f" (seed {', '.join(shown(run.settings.get('seed')) for run in members)})"
            seeds = {run.settings.get("seed", 0): steps for run, steps in members.items()}
            settings, fingerprints = _conditions(next(iter(seeds.values())))
            found.append(Evaluated(experiment.number, label, settings, fingerprints, seeds))
    return found


def table(groups: Sequence[Evaluated]) -> Table | None:
    """Each group's last checkpoint is compared with its start, and its best and last with those of the first group."""
    if not groups:
        return None
    sources = list(dict.fromkeys(source for group in groups for source in group.fingerprints))
    common = [source for source in sources if all(source in group.fingerprints for group in groups)]
    averaged = common if len(common) > 1 else []
    columns = [[source] for source in sources]
    if averaged:
        columns.append(averaged)
    kinds = [_highlights(group) for group in groups]
    rows = [checkpoint for own in kinds for checkpoint in own.values()]
    pairs = [(own["last"], own["before"]) for own in kinds if own.keys() >= {"last", "before"}]
    pairs += [(_or_start(own, kind), _or_start(kinds[0], kind)) for kind in ("best", "last") for own in kinds[1:]]
    differences = [
        Entry(a, b, [estimates.difference(a, b, column) for column in columns]) for a, b in dict.fromkeys(pairs)
    ]
    notes = _notes(groups, rows, sources, averaged)
    if any(not entry.over for entry in differences):
        notes.append(f"A difference between two experiments has no interval until each has {FEWEST_SEEDS} seeds.")
    return Table(
        columns=[*sources, "Mean"] if averaged else sources,
        averaged=averaged,
        results=[Entry(row, None, [estimates.score(row, column) for column in columns]) for row in rows],
        differences=differences,
        percent=all(tables.is_accuracy(line) for row in rows for step in row.lines for line in step.values()),
        notes=notes,
    )


def _conditions(steps: Mapping[int, tables.Step]) -> tuple[Row, dict[str, str]]:
    lines = steps[max(steps)]
    return protocol(next(iter(lines.values()))), {source: row["fingerprint"] for source, row in lines.items()}


def _highlights(group: Evaluated) -> dict[str, Highlight]:
    marks = {seed: tables.highlights(steps) for seed, steps in group.seeds.items()}
    found = {}
    for kind in ("before", "best", "last"):
        if steps := {seed: marked[kind] for seed, marked in marks.items() if kind in marked}:
            lines = [group.seeds[seed][step] for seed, step in steps.items()]
            found[kind] = Highlight(group, kind, list(steps), list(steps.values()), lines)
    return found


def _or_start(checkpoints: Mapping[str, Highlight], kind: str) -> Highlight:
    return checkpoints.get(kind) or checkpoints["before"]


def _notes(groups: Sequence[Evaluated], rows: Sequence[Highlight], sources: list[str], mean: list[str]) -> list[str]:
    """Why some of the numbers cannot be compared."""
    notes = []
    if keys := differing([group.settings for group in groups]):
        each = []
        for group in groups:
            settings = ", ".join(f"{key}={shown(group.settings.get(key))}" for key in keys)
            each.append(f"{group.label}: {settings}")
        notes.append(f"These runs were evaluated under different settings. {'; '.join(each)}.")
    for source in sources:
        if len({group.fingerprints[source] for group in groups if source in group.fingerprints}) > 1:
            notes.append(f"The problems of {source} differ between runs. Such runs are not paired.")
    if mean and mean != sources:
        notes.append(f"The mean is over the benchmarks that every run has: {', '.join(mean)}.")
    for row in rows:
        if row.kind == "last" and (len(set(row.steps)) > 1 or len(row.steps) < len(row.of.seeds)):
            notes.append(f"The seeds of {row.of.label} were last evaluated at different steps.")
    lines = {
        group: [line for seed in group.seeds.values() for step in seed.values() for line in step.values()]
        for group in groups
    }
    if graded := [group.label for group, own in lines.items() if not all(map(tables.passes, own))]:
        notes.append(f"No pass@k is given for {', '.join(graded)}. {NO_RIGHT}")
    if doubtful := [group.label for group, own in lines.items() if any(map(tables.may_flatter, own))]:
        notes.append(f"Some scores of {', '.join(doubtful)} give ungraded answers 0. `eval` scores their samples anew.")
    return notes + tables.omissions([line for own in lines.values() for line in own])
