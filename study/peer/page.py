"""Writes the comparison with TRL into the study's page."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure

from ripo_jax.evaluation import seeds
from ripo_jax.reporting.drawing import colour
from study import plots
from study.effects import Effect
from study.page import filled, markdown
from study.peer import same_tokens
from study.results import Result

_SIDES = {"ours": "ripo_jax", "trl": "TRL"}


def write(results: Mapping[str, Result], page: Path) -> None:
    parts = tables(results)
    if races := _races(results):
        folder = page.with_suffix("")
        folder.mkdir(parents=True, exist_ok=True)
        with matplotlib.style.context(["default", plots.STYLE]):
            _figure(races).savefig(folder / "trl.svg", metadata={"Date": None})
        parts["race plot"] = f"![Held-out accuracy of both trainers, by step and by time]({folder.name}/trl.svg)"
    page.write_text(filled(page.read_text() if page.exists() else "", parts))


def tables(results: Mapping[str, Result]) -> dict[str, str]:
    found = {"same tokens": _same_tokens([results[name] for name in same_tokens.CASES if name in results])}
    if len(races := _races(results)) >= seeds.FEWEST_SEEDS:
        found["race"] = _race(races)
    return found


def _races(results: Mapping[str, Result]) -> list[Result]:
    return [result for result in results.values() if result["part"] == "race"]


def _same_tokens(results: Sequence[Result]) -> str:
    def row(result: Result) -> list[str]:
        clipped = " / ".join(f"{100 * statistics.fmean(result['clipped'][side]):.2f}" for side in _SIDES)
        gaps = [f"{result['gaps'][key]:.1e}" for key in same_tokens.TOLERANCES]
        return [result["key"], f"{result['tokens']:,}", clipped, *gaps, "yes" if same_tokens.agrees(result) else "no"]

    head = ["Objective", "Tokens", "Clipped, %: ours / TRL", "Log-probs", "Gradient norms", "Weights", "Agree"]
    tolerances = ["*Tolerance*", "", "", *(f"{x:.0e}" for x in same_tokens.TOLERANCES.values()), ""]
    return markdown(head, [*map(row, results), tolerances])


def _race(races: Sequence[Result]) -> str:
    def row(step: str) -> list[str]:
        ours, theirs = (100 * np.array([race[side]["scores"][step] for race in races]) for side in _SIDES)
        lead = ours.mean() - theirs.mean()
        margin = seeds.margin_of_difference([ours], [theirs], paired=False)  # a seed draws other sums and tokens there
        by_seed = [", ".join(f"{x:.1f}" for x in scores.mean(axis=1)) for scores in (ours, theirs)]
        seconds = [f"{statistics.fmean(_seconds(race[side], step) for race in races):.0f}" for side in _SIDES]
        compiling = statistics.fmean(sum(race["ours"]["seconds_compiling"][: int(step)]) for race in races)
        difference = Effect(lead, lead - margin, lead + margin)
        return [step, *by_seed, str(difference), f"{seconds[0]} ({compiling:.0f})", seconds[1]]

    head = ["Step", "Accuracy by seed: ours", "TRL", "Ours less TRL's", "Seconds: ours (compiling)", "TRL"]
    return markdown(head, [row(step) for step in races[0]["ours"]["scores"] if step != "0"])


def _seconds(course: Result, step: str) -> float:
    return sum(course["seconds"][: int(step)])


def _figure(races: Sequence[Result]) -> Figure:
    """A line for each seed, since three are too few for a band."""
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for number, (side, name) in enumerate(_SIDES.items()):
        for race in races:
            steps = list(race[side]["scores"])
            accuracy = [100 * statistics.fmean(race[side]["scores"][step]) for step in steps]
            style = {"color": colour(number), "linewidth": 1.2, "marker": "o", "markersize": 3}
            by_step.plot(list(map(int, steps)), accuracy, label=name if race is races[0] else None, **style)
            by_time.plot([_seconds(race[side], step) for step in steps], accuracy, **style)
    by_step.set(xlabel="Step", ylabel="Held-out accuracy, %")
    by_time.set(xlabel="Seconds of training, with compiling")
    by_step.legend(loc="lower right")
    for axes in (by_step, by_time):
        axes.grid(axis="y", color="#e8eaed")
    return figure
