"""Rows from data files, local or in a bucket."""

import collections
import csv
import io
import itertools
import json
from collections.abc import Iterator
from pathlib import PurePath
from typing import IO, Any

import pyarrow

from ripo_jax import storage
from ripo_jax.errors import UserError
from ripo_jax.tasks import parquet
from ripo_jax.tasks.problem import MAX_ROW, Row, Rows

SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")  # the best first
MAX_JSON_BYTES = 500_000_000  # a JSON list is read whole


def read(name: str, identity: parquet.Identity | None = None) -> Rows:
    """With `identity`, rows that agree in the columns that it picks may come as one, with their count."""
    suffix, path = PurePath(name).suffix.lower(), storage.path(name)
    if suffix not in SUFFIXES:
        raise UserError(f"{name}: cannot read {suffix or 'such'} files. Supported: {', '.join(SUFFIXES)}.")
    with storage.explained(path):
        if not path.exists():
            raise UserError(f"There is no file {name}.")
        if suffix == ".json" and path.stat().length > MAX_JSON_BYTES:
            raise UserError(f"{name} is over {MAX_JSON_BYTES:,} bytes, the limit for JSON. Use JSON Lines or Parquet.")
        stream: Any
        with path.open("rb") as stream:
            try:
                if suffix == ".parquet":
                    yield from map(_measured, parquet.rows(stream, name, identity))
                else:
                    with io.TextIOWrapper(stream, encoding="utf-8-sig") as text:
                        yield from {".json": _json, ".csv": _table, ".tsv": _table}.get(suffix, _json_lines)(text, name)
            except UnicodeDecodeError as error:
                raise UserError(f"{name} is not UTF-8 text. Save it as UTF-8.") from error
            except pyarrow.ArrowException as error:
                raise UserError(f"Could not read {name}: {error}") from error


def _too_large(where: str) -> UserError:
    return UserError(f"{where}: the row has more than {MAX_ROW:,} characters, which is the limit.")


def _measured(row: Row) -> Row:
    if _size(row.value) > MAX_ROW:
        raise _too_large(row.where)
    return row


def _size(value: Any) -> int:
    size, pending = 0, [value]
    while pending and size <= MAX_ROW:
        item = pending.pop()
        size += len(item) if isinstance(item, str | bytes) else 1
        if isinstance(item, dict | list | tuple):
            pending.extend(item.values() if isinstance(item, dict) else item)
    return size


def _lines(text: IO[str], name: str) -> Iterator[str]:
    """Never holds more of a line than the limit."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW + 1), ""), 1):
        if len(line.removesuffix("\n")) > MAX_ROW:
            raise _too_large(f"{name}, line {number}")
        yield line


def _parse(text: str, name: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{name}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}).") from error
    except (RecursionError, ValueError) as error:
        raise UserError(f"{name}, from line {first_line}: JSON nested too deeply, or too long a number.") from error


def _json_lines(text: IO[str], name: str) -> Rows:
    for number, line in enumerate(_lines(text, name), 1):
        if line.strip():
            yield Row(f"{name}, line {number}", _parse(line.strip(), name, number))


def _json(text: IO[str], name: str) -> Rows:
    whole = text.read()
    first_line = whole.lstrip().partition("\n")[0].rstrip()
    if first_line.startswith("{") and first_line.endswith("}"):  # `datasets` and pandas write JSON Lines under .json
        return _json_lines(io.StringIO(whole), name)
    rows = _parse(whole, name, 1)
    if not isinstance(rows, list):
        raise UserError(f"{name} must hold a list of rows.")
    return (_measured(Row(f"{name}, row {number}", row)) for number, row in enumerate(rows, 1))


def _table(text: IO[str], name: str) -> Rows:
    """Every cell stays text, as it was typed. Columns with no name are left out."""
    records = _records(_lines(text, name), name)
    where, header = next(records, (name, []))
    header = [cell.strip() for cell in header]
    if twice := [key for key, count in collections.Counter(map(str.lower, header)).items() if key and count > 1]:
        raise UserError(f"{where}: two columns are named {twice[0]}.")
    while header and not header[-1]:
        header.pop()
    for where, cells in records:
        if len(cells) < len(header) or "".join(cells[len(header) :]).strip():
            raise UserError(
                f"{where}: the row has {len(cells)} cells, the header {len(header)} ({', '.join(header)[:200]}).\n"
                "The header must be the first row, and a cell with a separator or a line break needs double quotes."
            )
        if [cell.strip() for cell in cells[: len(header)]] != header:  # files that were joined repeat it
            yield _measured(Row(where, {key: cell for key, cell in zip(header, cells, strict=False) if key}))


def _records(lines: Iterator[str], name: str) -> Iterator[tuple[str, list[str]]]:
    """The rows that are not blank, split by the separator that the header has most of."""
    first, header = next(((number, line) for number, line in enumerate(lines, 1) if line.strip()), (1, ""))
    separator = max(",;\t|", key=header.count)
    if header.strip().lower() == f"sep={separator}".strip():  # Excel's way to declare it
        header = "\n"
    csv.field_size_limit(max(MAX_ROW, csv.field_size_limit()))
    reader = csv.reader(itertools.chain([header], lines), delimiter=separator, skipinitialspace=True, strict=True)
    number = first
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield f"{name}, line {number}", cells
            number = first + reader.line_num
    except csv.Error as error:
        raise UserError(f"{name}, line {number}: not valid CSV ({error}). Check its double quotes.") from error
