"""Accuracy, entropy and pass@k, for a few methods at a time."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ripo_jax.reporting.drawing import colour
from study import plan
from study.effects import Table
from study.results import Result, accuracy

Curve = Callable[[Result], Mapping[float, float]]
_STYLE: dict[str, object] = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "study",
    "text.parse_math": False,
}
_OBJECTIVES = {
    "RIPO and its baselines": ("ripo", "grpo", "dapo", "gspo", "gmpo", "dcpo", "gppo", "clip_cov"),
    "DisCO and its baselines": ("disco", "grpo", "dapo static", "disco_b", "grpo_er", "dr_grpo", "trpa", "gpg"),
    "Newer objectives": ("ripo", "grpo", "ripo kl", "cispo", "dppo", "sapo", "rloo"),
    "Extensions and their parents": ("ripo", "disco", "ripo_disco", "disco graded", "disco radius", "disco_b ratio"),
}
_ABLATIONS = {
    "RIPO's δ_low/δ_high": ("ripo", *plan.ABLATIONS["ripo"]),
    "PPO's clips": ("ppo", *plan.ABLATIONS["ppo"]),
    "DisCO-b's variants": ("disco_b", "disco_b ratio", *plan.ABLATIONS["disco_b ratio"], "disco_b regulariser"),
}


def _accuracy(run: Result) -> dict[float, float]:
    return {int(step): 100 * value for step, value in run["accuracy"].items()}


def _entropy(run: Result) -> dict[float, float]:
    return dict(enumerate(run["entropy"], 1))


def _pass_at(run: Result) -> dict[float, float]:
    return {int(k): 100 * accuracy(run, k) for k in run["pass_at"]}


_COLUMNS: list[tuple[str, str, Curve]] = [
    ("Step", "Held-out accuracy, %", _accuracy),
    ("Step", "Entropy, nats a token", _entropy),
    ("k", "pass@k at the last step, %", _pass_at),
]


def draw(table: Table, folder: Path) -> dict[str, str]:
    """Returns what each file shows, by its name."""
    own = [name for name in table if ":" in name]
    objectives = _OBJECTIVES | ({"Own objectives": (*plan.REAL, *own)} if own else {})
    files = {}
    for kind, groups in {"objectives": objectives, "ablations": _ABLATIONS}.items():
        rows = {title: found for title, names in groups.items() if (found := [x for x in names if x in table])}
        if rows:
            save(functools.partial(_figure, table, rows), folder / f"{kind}.svg")
            files[f"{kind}.svg"] = f"Accuracy, entropy and pass@k of the {kind}"
    return files


def save(figure: Callable[[], Figure], file: Path) -> None:
    """Makes the figure in the study's style. The same results give the same bytes."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.style.context(["default", _STYLE]):
        figure().savefig(file, metadata={"Date": None})


def _figure(table: Table, rows: Mapping[str, list[str]]) -> Figure:
    figure = Figure(figsize=(11, 2.9 * len(rows)), layout="constrained")
    for row, (title, methods) in zip(figure.subplots(len(rows), 3, squeeze=False), rows.items(), strict=True):
        for axes, (x_label, y_label, curve) in zip(row, _COLUMNS, strict=True):
            for number, method in enumerate(methods):
                _line(axes, [curve(run) for run in table[method].values()], colour(number), method)
            axes.set(xlabel=x_label, ylabel=y_label)
            axes.grid(axis="y", color="#e8eaed")
        row[0].set_title(title, loc="left", fontweight="bold")
        row[2].set_xscale("log", base=2)
        row[2].xaxis.set_major_formatter("{x:g}")
        row[2].legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def _line(axes: Axes, seeds: list[Mapping[float, float]], tint: str, label: str) -> None:
    x = list(seeds[0])
    values = np.array([list(seed.values()) for seed in seeds])
    axes.fill_between(x, values.min(axis=0), values.max(axis=0), color=tint, alpha=0.1, linewidth=0)
    axes.plot(x, values.mean(axis=0), color=tint, linewidth=1.3, label=label)
