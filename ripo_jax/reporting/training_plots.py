"""Plots of `metrics.jsonl`: curves by step, each paper's diagnostic, and the time."""

import collections
import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import numpy as np

from ripo_jax.reporting.experiments import Experiment
from ripo_jax.reporting.plots import Bars, Line, Plot, pooled
from ripo_jax.reporting.runs import ReportedRun, Row, named
from ripo_jax.rewards import scores

MOST_POINTS = 150
_Curve = tuple[str, str, Literal["linear", "share", "log"]]  # title, y label, y axis
_ALWAYS: dict[str, _Curve] = {
    "reward": ("Reward", "Mean reward", "linear"),
    "cross_entropy": ("Loss on the demonstrations", "Nats per token", "linear"),
    "entropy": ("Entropy", "Nats per token", "linear"),
    "grad_norm": ("Gradient norm", "Norm before clipping", "log"),
    "length_mean": ("Answer length", "Mean tokens", "linear"),
}
_UNLESS_ZERO: dict[str, _Curve] = {
    "truncated_share": ("Cut off by the limit", "Share of answers", "share"),
    "no_answer_share": ("No readable answer", "Share of answers", "share"),
    "mixed_groups": ("Groups with mixed rewards", "Share of groups", "share"),
    "kl": ("Movement within a step", "KL(old ‖ current)", "log"),
    "kl_ref": ("Distance from the reference", "KL term", "log"),
    "hinge_active": ("DisCO's constraint active", "Share of updates", "share"),
    "routing_gap": ("Routed otherwise by the trainer", "Share of tokens and layers", "share"),
    "expert_load_max": ("The busiest expert", "Multiple of an even load", "linear"),
    "value_loss": ("The critic's loss", "Value loss", "log"),
    "grading_timeouts": ("Grading timed out", "Answers", "linear"),
    "grading_errors": ("Grading failed", "Answers", "linear"),
    "grading_outages": ("Grading met an outage", "Answers", "linear"),
    "lost_episodes": ("The environment failed", "Episodes", "linear"),
    "left_out_share": ("Left out of their groups", "Share of answers", "share"),
    "skipped_updates": ("Updates with no finite gradient", "Updates", "linear"),
}
_BY_NAME = {  # each has a plot for every name: how its title begins, and its caption
    "reward_by_source": ("Reward on", "The mean over that source's answers."),
    "length_by_source": ("Answer length on", "The mean number of tokens in that source's answers."),
    "reward_parts": ("Reward part", "Without its weight, over the answers that have it."),
}
_MOST_NAMES = 24  # a reward may name a part after each row
# The trainer's other single numbers. Any further one is an own objective's.
_NOT_PLOTTED = {
    *("step", "reward_min", "reward_max", "length_min", "length_max", "response_tokens", "sampling_rounds", "loss"),
    *("logp_gap", "learning_rate", "epoch", "tool_calls", "tool_errors", "reply_tokens"),
    *("staleness_mean", "staleness_max", "carried_share", "tokens_per_pass"),
    *("seconds", "seconds_rollout", "seconds_grading", "seconds_saving", "seconds_update", "seconds_compiling"),
}
_BOUNDS = {"high": "upper bound", "low": "lower bound", "dual": "dual bound"}


def steps_per_point(experiments: Sequence[Experiment]) -> int:
    return max(1, math.ceil(max(run.last_step for each in experiments for run in each.runs) / MOST_POINTS))


def curves(experiments: Sequence[Experiment]) -> list[Plot]:
    width = steps_per_point(experiments)
    plots = []
    marks = _marks(experiments)
    caption = "An upright line marks a change of the reward, tool or objective." if marks else ""
    for key, (title, unit, axis) in (_ALWAYS | _UNLESS_ZERO).items():
        lines = _lines(experiments, partial(_binned, key, width))
        if lines and (key in _ALWAYS or _any_value(lines)):
            plots.append(Plot(key, title, caption, "Step", unit, lines, y_axis=axis, marks=marks))
    for key, (title, about) in _BY_NAME.items():
        for i, name in enumerate(_names(experiments, key), 1):
            if lines := _lines(experiments, partial(_binned, key, width, name=name)):
                plots.append(Plot(_file(key, i, name), f"{title} {name}", about, "Step", "Mean", lines, marks=marks))
    for i, key in enumerate(_own_metrics(experiments), 1):
        if lines := _lines(experiments, partial(_binned, key, width)):
            plots.append(Plot(_file("own", i, key), key, "An own objective's metric.", "Step", key, lines, marks=marks))
    return plots


def diagnostics_notes(experiments: Sequence[Experiment]) -> list[str]:
    """Why some experiments have no line."""
    trained = [each for each in experiments if any(run.metrics and not run.is_supervised for run in each.runs)]
    notes = []
    if own := [each.label for each in trained if each.runs[0].has_own_objective]:
        notes.append(f"No clipping is shown for {', '.join(own)}: what an own objective clips is not known.")
    if graded := [each.label for each in trained if any(run.pass_mark is None for run in each.runs)]:
        notes.append(f"No difficulty is shown for {', '.join(graded)}. {scores.NO_RIGHT}")
    return notes


def diagnostics(experiments: Sequence[Experiment]) -> list[Plot]:
    """Over the whole of each run."""
    plots = []
    by_decade = partial(Plot, x_label="Token's probability when sampled", x_axis="decades")
    for bound, name in _BOUNDS.items():
        lines = _lines(experiments, partial(_clipping, bound))
        if bound != "dual" or _any_value(lines):
            title = f"Clipping at the {name}"
            caption = "Of the tokens of that probability, the share held there."
            plots.append(
                by_decade(f"clipped_{bound}", title, caption, y_label="Share clipped", lines=lines, y_axis="share")
            )
    lines = _lines(experiments, partial(_by_decade, "distance_by_decade"))
    caption = "RIPO's bounds allow every token the same distance."
    plots.append(by_decade("distance", "How far tokens move", caption, y_label="p·(r − 1)²", lines=lines, y_axis="log"))

    by_success = partial(Plot, x_label="Right answers in the group", x_axis="share")
    lines = _lines(experiments, _relative_weight)
    caption = "A group's share of Σ|dL/dlogp|. At 1 it weighs as much as the step's average mixed group."
    plots.append(by_success("weight", "Weight by difficulty", caption, y_label="Relative weight", lines=lines, level=1))
    lines = _lines(experiments, _group_shares)
    caption = "Of the groups that were trained on."
    plots.append(
        by_success("groups", "Groups by difficulty", caption, y_label="Share of groups", lines=lines, y_axis="share")
    )
    return [plot for plot in plots if plot.lines]


def time(experiments: Sequence[Experiment]) -> list[Bars]:
    timed = {each.label: [row for run in each.runs for row in _timed_steps(run)] for each in experiments}
    timed = {label: rows for label, rows in timed.items() if rows}
    if not timed:
        return []

    def means(key: str) -> np.ndarray:
        return np.array([sum(row.get(key) or 0 for row in rows) / len(rows) for rows in timed.values()])

    keys = dict.fromkeys(key for rows in timed.values() for row in rows for key in row if key.startswith("seconds_"))
    parts = {key.removeprefix("seconds_"): means(key) for key in keys}
    parts["other"] = np.maximum(means("seconds") - sum(parts.values()), 0)
    parts.pop("compiling", None)
    caption = "The mean of a step, without compiling. Grading counts only the wait after decoding."
    for each in experiments:
        if total := np.mean([np.nansum(run.column("seconds_compiling")) for run in each.runs]):
            caption += f" A run of {each.label} compiled for {total:.0f} s in its steps."
    lengths = {name: values.tolist() for name, values in parts.items()}
    return [Bars("time", "Where the time went", caption, "Seconds a step", [*timed], lengths)]


def _timed_steps(run: ReportedRun) -> list[Row]:
    """Where compiling was not timed apart, the first step is left out, since it has most of that."""
    return [row for row in run.metrics if row.get("seconds") and ("seconds_compiling" in row or row["step"] > 1)]


def _marks(experiments: Sequence[Experiment]) -> list[tuple[int, float]]:
    found = (
        (each.number, change["step"] + 0.5)
        for each in experiments
        for run in each.runs
        for change in run.record.get("changes", ())
        if change["what"] != "metrics"
    )
    return list(dict.fromkeys(found))


def _file(kind: str, number: int, name: str) -> str:
    """A plot's name, which is safe on any file system."""
    return f"{kind}_{number}_{re.sub('[^A-Za-z0-9]+', '_', name)[:40]}"


def _names(experiments: Sequence[Experiment], key: str) -> list[str]:
    """The commonest names in one of the metrics `_BY_NAME`."""
    rows = (row for each in experiments for run in each.runs for row in run.metrics)
    counts = collections.Counter(name for row in rows for name in named(row, key))
    return sorted(name for name, _ in counts.most_common(_MOST_NAMES))


def _own_metrics(experiments: Sequence[Experiment]) -> list[str]:
    rows = (row for each in experiments for run in each.runs if run.has_own_objective for row in run.metrics)
    keys = dict.fromkeys(key for row in rows for key, value in row.items() if isinstance(value, int | float))
    return [key for key in keys if key not in _NOT_PLOTTED and key not in _ALWAYS | _UNLESS_ZERO]


def _lines(experiments: Sequence[Experiment], values: Callable[[ReportedRun], dict[float, float]]) -> list[Line]:
    return [line for each in experiments for line in pooled(each.number, each.label, [*map(values, each.runs)])]


def _any_value(lines: Sequence[Line]) -> bool:
    return any(np.nan_to_num(line.mean).any() for line in lines)


def _binned(key: str, width: int, run: ReportedRun, name: str | None = None) -> dict[float, float]:
    """The mean of each `width` steps, placed at their middle."""
    values = run.column(key, name)
    bins = np.array([(row["step"] - 1) // width for row in run.metrics], int)
    used, place = np.unique(bins, return_inverse=True)
    means = _quotient(np.bincount(place, np.nan_to_num(values)), np.bincount(place, np.isfinite(values)))
    return dict(zip((used * width + (width + 1) / 2).tolist(), means.tolist(), strict=True))


def _clipping(bound: str, run: ReportedRun) -> dict[float, float]:
    return {} if run.has_own_objective else _by_decade(f"clipped_{bound}_by_decade", run)


def _by_decade(key: str, run: ReportedRun) -> dict[float, float]:
    """Each step weighs as much as its share of tokens in that decade."""
    if (lists := run.lists(key, "tokens_by_decade")) is None:
        return {}
    values, tokens = np.where(np.isfinite(lists).all(axis=0), lists, 0)
    return dict(enumerate(_quotient((values * tokens).sum(0), tokens.sum(0)).tolist()))


def _relative_weight(run: ReportedRun) -> dict[float, float]:
    """The weight that groups got, over what they would have got if each weighed as its step's average mixed group."""
    if run.pass_mark is None or (lists := run.lists("weight_by_success", "groups_by_success")) is None:
        return {}
    weight, groups = np.nan_to_num(lists)
    average = _quotient(weight[:, 1:-1].sum(1), groups[:, 1:-1].sum(1))
    known = average > 0
    return _by_share(_quotient(weight[known].sum(0), average[known] @ groups[known]))


def _group_shares(run: ReportedRun) -> dict[float, float]:
    if run.pass_mark is None or (lists := run.lists("groups_by_success")) is None:
        return {}
    return _by_share(_quotient(np.nansum(lists[0], axis=0), np.nansum(lists)))


def _by_share(values: np.ndarray) -> dict[float, float]:
    """From 0 to G right answers, as a share of G, so that group sizes can differ."""
    return dict(zip(np.linspace(0, 1, len(values)).tolist(), values.tolist(), strict=True))


def _quotient(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / np.where(whole > 0, whole, np.nan)
