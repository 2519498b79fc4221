"""Rows from data files."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from ripo_jax.errors import UserError

Rows = Iterator[tuple[str, Any]]  # where each row stands, for messages, and the row


def read(path: Path) -> Rows:
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        raise UserError(f"{path}: cannot read {path.suffix or 'such'} files. Supported: {', '.join(SUFFIXES)}.")
    try:
        yield from reader(path)
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"Could not read {path}: {error}") from error


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}).") from error


def _json_lines(path: Path) -> Rows:
    with path.open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                yield f"{path}, line {number}", _parse(line.strip(), path, number)


def _json(path: Path) -> Rows:
    rows = _parse(path.read_text(encoding="utf-8-sig"), path, 1)
    if not isinstance(rows, list):
        raise UserError(f"{path} must hold a list of rows.")
    return ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))


def _parquet(path: Path) -> Rows:
    with pyarrow.parquet.ParquetFile(path) as file:
        rows = (row for batch in file.iter_batches(batch_size=4096) for row in batch.to_pylist())
        yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))


_READERS = {".parquet": _parquet, ".jsonl": _json_lines, ".json": _json}
SUFFIXES = tuple(_READERS)
