"""What a report reads of a run's folder."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from ripo_jax import fields, records, storage
from ripo_jax.errors import UserError

Row = dict[str, Any]
_EVALUATION_KEYS = ("step", "source", "samples", "avg", "pass_at", "scores", "fingerprint", "settings")


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    name: str
    path: epath.Path
    record: Row
    settings: Row  # the config, by dotted key
    trains: bool  # false for a folder in which a model was only evaluated
    metrics: list[Row]
    evaluations: list[Row]

    @property
    def last_step(self) -> int:
        return max((row["step"] for row in self.metrics), default=0)

    def column(self, key: str) -> np.ndarray:
        """A metric at each logged step; NaN where it is absent or not a finite number."""
        values = np.array([x if isinstance(x := row.get(key), int | float) else None for row in self.metrics], float)
        return np.where(np.isfinite(values), values, np.nan)

    def lists(self, *keys: str) -> np.ndarray | None:
        """Metrics that are lists, as [key, step, item], with NaN for null.

        A branch may have changed their length, so only the steps that agree with the last are taken.
        """
        rows = [row for row in self.metrics if all(isinstance(row.get(key), list) for key in keys)]
        rows = [row for row in rows if all(len(row[key]) == len(rows[-1][keys[0]]) for key in keys)]
        return np.array([[row[key] for row in rows] for key in keys], float) if rows else None


def load(folders: Sequence[str | os.PathLike[str]]) -> list[Run]:
    """A sweep's folder stands for the runs in it. A run that is named twice counts once."""
    paths = list({str(run): run for folder in folders for run in _runs_in(storage.path(folder))}.values())
    if not paths:
        raise UserError("A report needs the folder of at least one run.")
    return [_load(path, name) for path, name in zip(paths, _names(paths), strict=True)]


def checked_rows(file: epath.Path, keys: Sequence[str]) -> list[Row]:
    with storage.explained(file):
        rows = records.read_rows(file)
    for number, row in enumerate(rows, 1):
        if absent := [key for key in keys if key not in row]:
            raise UserError(f"{file}, row {number} has no {absent[0]}. Mend that row or remove it.")
    return rows


def _runs_in(folder: epath.Path) -> list[epath.Path]:
    with storage.explained(folder):
        names = [] if (folder / "config.json").exists() else sorted(storage.names(folder))
        return [folder / name for name in names if (folder / name / "config.json").exists()] or [folder]


def _load(path: epath.Path, name: str) -> Run:
    record = records.read_record(path)
    if not isinstance(record.get("config"), dict):
        raise UserError(f"{path / 'config.json'} is not the record of a run. Choose another folder.")
    with storage.explained(path):
        trains = (path / "metrics.jsonl").exists()
    metrics = checked_rows(path / "metrics.jsonl", ["step"])
    for row in metrics:
        row.pop("updates", None)  # most of the file, and not shown
    evaluations = checked_rows(path / "eval.jsonl", _EVALUATION_KEYS)
    return Run(name, path, record, fields.flatten(record["config"]), trains, metrics, evaluations)


def _names(paths: Sequence[epath.Path]) -> list[str]:
    """As few of the paths' last parts as tell them apart."""
    parts = [str(path).split("/") for path in paths]
    for count in range(1, max(map(len, parts))):
        if len(set(names := ["/".join(own[-count:]) for own in parts])) == len(paths):
            return names
    return [str(path) for path in paths]
