"""Writes the report of some runs."""

import os
from collections.abc import Sequence

from etils import epath

from ripo_jax import storage
from ripo_jax.core.errors import UserError
from ripo_jax.reporting import benchmarks, drawing, evaluation_plots, experiments, page, training_plots
from ripo_jax.reporting import paper as paper_tables
from ripo_jax.reporting.plots import Bars, Plot
from ripo_jax.reporting.runs import load


def write(
    runs: Sequence[str | os.PathLike[str]], out: str | os.PathLike[str], paper: str | os.PathLike[str] | None = None
) -> None:
    """Writes one HTML file to `out`, and to the folder `paper` the table as CSV and LaTeX and the plots as vectors.

    Any path may be local or begin with gs://. The runs may be in progress. The first is the baseline of the others.
    """
    file = storage.path(out)
    folder = storage.path(paper) if paper else None
    if storage.is_folder(file):
        raise UserError(f"{file} is a folder. Give --out the name of a file, as in {file / 'report.html'}.")
    pools = experiments.pool(load(runs))
    evaluated = benchmarks.evaluated(pools)
    table = benchmarks.table(evaluated)
    plots: dict[str, Sequence[Plot | Bars]] = {
        "evaluation": evaluation_plots.curves(evaluated, table) if table else [],
        "pass_at_k": evaluation_plots.pass_at_k(pools),
        "training": training_plots.curves(pools),
        "diagnostics": training_plots.diagnostics(pools),
        "time": training_plots.time(pools),
    }
    # JSON can hold half of a surrogate pair, and UTF-8 cannot.
    html = page.render(pools, table, plots).encode(errors="replace").decode()
    with storage.explained(file):
        _make_folder(file.parent)
        storage.replace(file, html)
    if folder:
        files = {name: text.encode() for name, text in paper_tables.files(table).items()} if table else {}
        for plot in (plot for section in plots.values() for plot in section):
            files |= drawing.files(plot)
        with storage.explained(folder):
            _make_folder(folder)
            for name, data in files.items():
                (folder / name).write_bytes(data)


def _make_folder(folder: epath.Path) -> None:
    if not storage.in_bucket(folder):  # a bucket has none to make
        folder.mkdir(parents=True, exist_ok=True)
