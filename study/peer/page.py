"""Writes the comparison with TRL into the study's page."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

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
    if races := _by_seed(results, "race"):
        folder = page.with_suffix("")
        plots.save(lambda: _figure(races, _by_seed(results, "race_control")), folder / "trl.svg")
        parts["race plot"] = f"![Held-out accuracy of both trainers, by step and by time]({folder.name}/trl.svg)"
    page.write_text(filled(page.read_text() if page.exists() else "", parts))


def tables(results: Mapping[str, Result]) -> dict[str, str]:
    found = {"same tokens": _same_tokens([results[name] for name in same_tokens.CASES if name in results])}
    races, controls = _by_seed(results, "race"), _by_seed(results, "race_control")
    if len(races) >= seeds.FEWEST_SEEDS:
        found["race"] = _race(races)
        if len(controls) == len(races):
            found["race control"] = _control(races, controls)
    return found


def _by_seed(results: Mapping[str, Result], part: str) -> list[Result]:
    return sorted((result for result in results.values() if result["part"] == part), key=lambda result: result["seed"])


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
        ours, theirs = (_percent([race[side] for race in races], step) for side in _SIDES)
        lead = _lead(ours, theirs, paired=False)  # a seed draws other sums and tokens there
        seconds = [f"{statistics.fmean(_seconds(race[side], step) for race in races):.0f}" for side in _SIDES]
        compiling = statistics.fmean(sum(race["ours"]["seconds_compiling"][: int(step)]) for race in races)
        return [step, _listed(ours), _listed(theirs), lead, f"{seconds[0]} ({compiling:.0f})", seconds[1]]

    head = ["Step", "Accuracy by seed: ours", "TRL", "Ours less TRL's", "Seconds: ours (compiling)", "TRL"]
    return markdown(head, [row(step) for step in races[0]["ours"]["scores"] if step != "0"])


def _control(races: Sequence[Result], controls: Sequence[Result]) -> str:
    def row(step: str) -> list[str]:
        ours, shuffled = (_percent([race[side] for race in races], step) for side in _SIDES)
        whole = _percent(controls, step)
        return [step, _listed(whole), _lead(shuffled, whole, paired=True), _lead(ours, whole, paired=False)]

    head = ["Step", "Accuracy by seed: TRL with whole groups", "TRL as it is, less that", "Ours less that"]
    return markdown(head, [row(step) for step in controls[0]["scores"]])


def _percent(courses: Sequence[Result], step: str) -> np.ndarray:
    """The held-out scores, as [seed, sum]."""
    return 100 * np.array([course["scores"][step] for course in courses])


def _listed(scores: np.ndarray) -> str:
    return ", ".join(f"{x:.1f}" for x in scores.mean(axis=1))


def _lead(first: np.ndarray, second: np.ndarray, paired: bool) -> str:
    lead = first.mean() - second.mean()
    margin = seeds.margin_of_difference([first], [second], paired)
    return str(Effect(lead, lead - margin, lead + margin))


def _seconds(course: Result, step: str) -> float:
    return sum(course["seconds"][: int(step)])


def _figure(races: Sequence[Result], controls: Sequence[Result]) -> Figure:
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
    for control, race in zip(controls, races, strict=False):
        scores = {"0": race["trl"]["scores"]["0"], **control["scores"]}
        accuracy = [100 * statistics.fmean(by_sum) for by_sum in scores.values()]
        label = "TRL with whole groups" if control is controls[0] else None
        by_step.plot(list(map(int, scores)), accuracy, "--", color=colour(2), linewidth=1.2, label=label)
    by_step.set(xlabel="Step", ylabel="Held-out accuracy, %")
    by_time.set(xlabel="Seconds of training, with compiling")
    by_step.legend(loc="lower right")
    for axes in (by_step, by_time):
        axes.grid(axis="y", color="#e8eaed")
    return figure
