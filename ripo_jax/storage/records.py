"""The files of a run's folder, as records and rows. It needs no JAX."""

import contextlib
import datetime
import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from etils import epath

from ripo_jax import storage
from ripo_jax.core.errors import UserError
from ripo_jax.storage import locks

FORMAT_VERSION = 1


def read_record(run: epath.Path) -> dict[str, Any]:
    file = run / "config.json"
    with storage.explained(run):
        if not storage.exists(file):
            raise UserError(f"{run} is not the folder of a run: it has no config.json.")
        data = file.read_bytes()
    try:
        record = json.loads(data)
        newer = record["format_version"] > FORMAT_VERSION and record["config"]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file} is not the record of a run. Choose another folder.") from error
    if newer:
        raise UserError(f"{run} was written by a newer ripo_jax. Upgrade to open it.")
    return record


def write_record(run: epath.Path, record: Mapping[str, Any]) -> None:
    storage.replace(run / "config.json", json.dumps(record, indent=2) + "\n")


def editing_evaluations(run: epath.Path) -> contextlib.AbstractContextManager[None]:
    """The lock for reading `eval.jsonl` and writing it anew, which training and several `eval`s may do at once."""
    return locks.held(run / "eval")


def new_aside(run: epath.Path) -> epath.Path:
    """Makes a folder for results that no longer hold."""
    folder = run / "superseded" / datetime.datetime.now(datetime.UTC).strftime("%Y%m%dT%H%M%S.%f")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def read_rows(file: epath.Path) -> list[dict[str, Any]]:
    """The rows of a file of JSON Lines, if it exists. A last line that a kill cut short is left out."""
    with storage.explained(file):
        lines = file.read_bytes().split(b"\n")[:-1] if storage.exists(file) else []
    return [_row(file, number, line) for number, line in enumerate(lines, 1) if line.strip()]


def _row(file: epath.Path, number: int, line: bytes) -> dict[str, Any]:
    try:
        row = json.loads(line)
    except ValueError:
        row = None
    if not isinstance(row, dict):
        raise UserError(f"{file}, line {number} is not a JSON object. Mend that line or remove it.")
    return row


def as_lines(rows: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(_finite(row), ensure_ascii=False, default=str) + "\n" for row in rows)


def _finite(value: Any) -> Any:
    """The value with None for NaN and infinity, which JSON lacks."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
