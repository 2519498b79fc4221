"""The benchmark table, and the paired differences between its rows."""

import dataclasses
import json
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ripo_jax.evaluation import tables
from ripo_jax.evaluation.statistics import interval
from ripo_jax.reporting.experiments import Experiment, differing, shown
from ripo_jax.reporting.runs import ReportedRun, Row
from ripo_jax.rewards.scores import NO_RIGHT


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluated:
    """The seeds of an experiment that were evaluated alike: on the same problems, under the same settings."""

    number: int
    label: str
    settings: Row
    fingerprints: dict[str, str]  # by source
    seeds: list[dict[int, tables.Step]]


class Estimate(NamedTuple):
    """A score, and the ends of its 95% interval."""

    value: float
    low: float
    high: float


@dataclasses.dataclass(frozen=True, eq=False)
class Highlight:
    """An experiment's scores at one of `tables.highlights`, taken from each seed that has it."""

    of: Evaluated
    kind: str  # before, best or last
    steps: list[int]  # one for each seed
    lines: list[tables.Step]  # the same

    @property
    def distinct_steps(self) -> list[int]:
        """Each seed's step, or the one that they share."""
        return self.steps if len(set(self.steps)) > 1 else self.steps[:1]

    def scores(self, source: str) -> np.ndarray:
        """For each problem, the mean over the seeds; NaN if the reward left all its samples out."""
        by_seed = np.array([step[source]["scores"] for step in self.lines], float)
        return np.ma.masked_invalid(by_seed).mean(0).filled(np.nan)

    def averages(self, sources: Sequence[str]) -> list[float]:
        """For each seed, the mean over these sources."""
        return [statistics.fmean(step[source]["avg"] for source in sources) for step in self.lines]


@dataclasses.dataclass(frozen=True)
class Entry:
    """A row of the table: a checkpoint's scores, or with `minus` its lead over another."""

    checkpoint: Highlight
    minus: Highlight | None
    cells: list[Estimate | None]  # one for each column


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
            seeds = list(members.values())
            settings, fingerprints = _conditions(seeds[0])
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
    return Table(
        columns=[*sources, "Mean"] if averaged else sources,
        averaged=averaged,
        results=[Entry(row, None, [_result(row, column) for column in columns]) for row in rows],
        differences=[Entry(a, b, [_difference(a, b, column) for column in columns]) for a, b in dict.fromkeys(pairs)],
        percent=all(tables.is_accuracy(line) for row in rows for step in row.lines for line in step.values()),
        notes=_notes(groups, rows, sources, averaged),
    )


def _conditions(steps: Mapping[int, tables.Step]) -> tuple[Row, dict[str, str]]:
    lines = steps[max(steps)]
    return protocol(next(iter(lines.values()))), {source: row["fingerprint"] for source, row in lines.items()}


def _highlights(group: Evaluated) -> dict[str, Highlight]:
    marks = [tables.highlights(seed) for seed in group.seeds]
    found = {}
    for kind in ("before", "best", "last"):
        steps = []
        lines = []
        for seed, marked in zip(group.seeds, marks, strict=True):
            if kind in marked:
                steps.append(marked[kind])
                lines.append(seed[marked[kind]])
        if steps:
            found[kind] = Highlight(group, kind, steps, lines)
    return found


def _or_start(checkpoints: Mapping[str, Highlight], kind: str) -> Highlight:
    return checkpoints.get(kind) or checkpoints["before"]


def _result(row: Highlight, sources: Sequence[str]) -> Estimate | None:
    if not all(source in row.of.fingerprints for source in sources):
        return None
    return Estimate(statistics.fmean(row.averages(sources)), *interval(*map(row.scores, sources)))


def _difference(a: Highlight, b: Highlight, sources: Sequence[str]) -> Estimate | None:
    """None unless both have answered the very same problems."""
    ours = a.of.fingerprints
    theirs = b.of.fingerprints
    if not all(source in ours and ours[source] == theirs.get(source) for source in sources):
        return None
    paired = [a.scores(source) - b.scores(source) for source in sources]
    if any(np.isnan(values).all() for values in paired):
        return None
    return Estimate(statistics.fmean(map(np.nanmean, paired)), *interval(*paired))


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
        group: [line for seed in group.seeds for step in seed.values() for line in step.values()] for group in groups
    }
    if graded := [group.label for group, own in lines.items() if not all(map(tables.passes, own))]:
        notes.append(f"No pass@k is given for {', '.join(graded)}. {NO_RIGHT}")
    if doubtful := [group.label for group, own in lines.items() if any(map(tables.may_flatter, own))]:
        notes.append(f"Some scores of {', '.join(doubtful)} give ungraded answers 0. `eval` scores their samples anew.")
    return notes + tables.omissions([line for own in lines.values() for line in own])
