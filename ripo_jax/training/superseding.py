"""Moves aside the results in a run's folder that no longer hold. For the first host alone."""

import functools
import logging

from etils import epath

from ripo_jax import storage
from ripo_jax.storage import records
from ripo_jax.storage.records import as_lines, read_rows

_log = logging.getLogger(__name__)


def set_aside(run: epath.Path, after: int) -> None:
    """All that was logged after this step; with -1, the evaluations of the untrained model too."""
    aside = functools.cache(lambda: records.new_aside(run))

    def split(name: str) -> None:
        if not storage.exists(run / name):
            return
        rows = read_rows(run / name)
        if later := [row for row in rows if row["step"] > after]:
            storage.replace(aside() / name, as_lines(later))
            _log.info(
                "%d lines of %s have no checkpoint or model any more. They are now in %s.", len(later), name, aside()
            )
        storage.replace(run / name, as_lines(row for row in rows if row["step"] <= after))

    files = [(f"rollouts/{name}", name.removesuffix(".jsonl")) for name in storage.names(run / "rollouts")]
    for folder in storage.names(run / "eval"):
        files += [(f"eval/{folder}/{name}", folder) for name in storage.names(run / "eval" / folder)]
    for name, step in files:
        if step.isdecimal() and int(step) > after and name.endswith(".jsonl"):
            (aside() / name).parent.mkdir(parents=True, exist_ok=True)
            storage.move(run / name, aside() / name)
    split("metrics.jsonl")  # which also drops a line that a kill cut short
    if any(row["step"] > after for row in read_rows(run / "eval.jsonl")):
        with records.editing_evaluations(run):
            split("eval.jsonl")
