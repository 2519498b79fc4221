"""Fills in the HTML page."""

import base64
import datetime
import hashlib
import importlib.resources
from collections.abc import Mapping, Sequence

import jinja2
import numpy as np

from ripo_jax.reporting import answers, drawing, remarks, training_plots
from ripo_jax.reporting.benchmarks import Table
from ripo_jax.reporting.experiments import Experiment, described, differing, shown
from ripo_jax.reporting.plots import Bars, Plot
from ripo_jax.reporting.runs import ReportedRun

_RECENT_STEPS = 10


def render(experiments: Sequence[Experiment], table: Table | None, plots: Mapping[str, Sequence[Plot | Bars]]) -> str:
    """Everything is escaped but the page's own style and script, and matplotlib's SVG, which escapes its own text."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"colour": drawing.colour, "svg": drawing.inline, "shown": shown}
    environment.filters |= {"recent_reward": _recent_reward, "duration": _duration}
    runs = [run for experiment in experiments for run in experiment.runs]
    script = _asset("page.js")
    settings = {run: described(run) for run in runs}
    # The keys that every run has come first, or those of single objectives would bury them.
    changed = sorted(differing([*settings.values()]), key=lambda key: any(key not in own for own in settings.values()))

    def values(experiment: Experiment, key: str) -> list[str]:
        return [*dict.fromkeys(shown(settings[run][key]) for run in experiment.runs if key in settings[run])]

    return environment.from_string(_asset("page.html")).render(
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        written=datetime.datetime.now(datetime.UTC),
        experiments=experiments,
        runs=runs,
        recent_steps=_RECENT_STEPS,
        remarks=[(run, text) for run in runs for text in remarks.on_run(run.record, run.metrics) + run.remarks],
        diagnostics_notes=training_plots.diagnostics_notes(experiments),
        table=table,
        plots=plots,
        steps_per_point=training_plots.steps_per_point(experiments),
        changed={key: [values(experiment, key) for experiment in experiments] for key in changed},
        common={key: value for key, value in settings[runs[0]].items() if key not in changed},
        sample=answers.sample(runs),
    )


def _asset(name: str) -> str:
    return importlib.resources.files("ripo_jax.reporting").joinpath(name).read_text(encoding="utf-8")


def _recent_reward(run: ReportedRun) -> str:
    rewards = run.column("reward")[-_RECENT_STEPS:]
    return f"{np.nanmean(rewards):.3f}" if np.isfinite(rewards).any() else "–"


def _duration(run: ReportedRun) -> str:
    seconds = np.nansum(run.column("seconds"))
    if seconds >= 3600:
        return f"{seconds / 3600:.1f} h"
    if seconds >= 60:
        return f"{seconds / 60:.1f} min"
    return f"{seconds:.1f} s" if seconds else "–"
