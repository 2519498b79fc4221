"""Rows from data files, local or in a bucket."""

import collections
import csv
import gzip
import io
import itertools
import json
import zlib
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


def kind(name: str) -> str:
    """The suffix that gives a file's format, which `.gz` may follow."""
    return PurePath(name.lower().removesuffix(".gz")).suffix


def read(name: str, identity: parquet.Identity | None = None, limit: int = MAX_ROW) -> Rows:
    """Streams rows of up to `limit` characters, except from a JSON list, which is read whole.

    With `identity`, rows that agree in the columns that it picks may come as one, with their count.
    """
    suffix, path = kind(name), storage.path(name)
    if suffix not in SUFFIXES:
        raise UserError(
            f"{name}: cannot read {suffix or 'such'} files. Supported: {', '.join(SUFFIXES)}, each also with .gz."
        )
    with storage.explained(path):
        if not path.exists():
            raise UserError(f"There is no file {name}.")
        if suffix == ".json" and path.stat().length > MAX_JSON_BYTES:
            raise _too_much_json(name)
        stored: Any
        stream: Any
        with path.open("rb") as stored, gzip.open(stored) if name.lower().endswith(".gz") else stored as stream:
            try:
                if suffix == ".parquet":
                    yield from (_measured(row, limit) for row in parquet.rows(stream, name, identity))
                else:
                    reader = {".json": _json, ".csv": _table, ".tsv": _table}.get(suffix, _json_lines)
                    with io.TextIOWrapper(stream, encoding="utf-8-sig") as text:
                        yield from reader(text, name, limit)
            except UnicodeDecodeError as error:
                raise UserError(f"{name} is not UTF-8 text. Save it as UTF-8.") from error
            except (pyarrow.ArrowException, gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise UserError(f"Could not read {name}: {error}") from error


def _too_much_json(name: str) -> UserError:
    return UserError(f"{name} is over {MAX_JSON_BYTES:,} bytes, the limit for JSON. Use JSON Lines or Parquet.")


def _too_large(where: str, limit: int) -> UserError:
    hint = "\nProgramming problems, read with --config.task.reward=code, may be longer." if limit == MAX_ROW else ""
    return UserError(f"{where}: the row has more than {limit:,} characters, which is the limit.{hint}")


def _measured(row: Row, limit: int) -> Row:
    size, pending = 0, [row.value]
    while pending:
        item = pending.pop()
        size += len(item) if isinstance(item, str | bytes) else 1
        if size > limit:
            raise _too_large(row.where, limit)
        if isinstance(item, dict | list | tuple):
            pending.extend(item.values() if isinstance(item, dict) else item)
    return row


def _lines(text: IO[str], name: str, limit: int) -> Iterator[str]:
    """Never holds more of a line than the limit."""
    for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
        if len(line.removesuffix("\n")) > limit:
            raise _too_large(f"{name}, line {number}", limit)
        yield line


def _parse(text: str, name: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{name}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}).") from error
    except (RecursionError, ValueError) as error:
        raise UserError(f"{name}, from line {first_line}: JSON nested too deeply, or too long a number.") from error


def _json_lines(text: IO[str], name: str, limit: int) -> Rows:
    for number, line in enumerate(_lines(text, name, limit), 1):
        if line.strip():
            yield Row(f"{name}, line {number}", _parse(line.strip(), name, number))


def _json(text: IO[str], name: str, limit: int) -> Rows:
    whole = text.read(MAX_JSON_BYTES + 1)
    if len(whole) > MAX_JSON_BYTES:  # once unzipped
        raise _too_much_json(name)
    first_line = whole.lstrip().partition("\n")[0].rstrip()
    if first_line.startswith("{") and first_line.endswith("}"):  # `datasets` and pandas write JSON Lines under .json
        return _json_lines(io.StringIO(whole), name, limit)
    rows = _parse(whole, name, 1)
    if not isinstance(rows, list):
        raise UserError(f"{name} must hold a list of rows.")
    return (_measured(Row(f"{name}, row {number}", row), limit) for number, row in enumerate(rows, 1))


def _table(text: IO[str], name: str, limit: int) -> Rows:
    """Every cell stays text, as it was typed. Columns with no name are left out."""
    records = _records(_lines(text, name, limit), name, limit)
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
            yield _measured(Row(where, {key: cell for key, cell in zip(header, cells, strict=False) if key}), limit)


def _records(lines: Iterator[str], name: str, limit: int) -> Iterator[tuple[str, list[str]]]:
    """The rows that are not blank, split by the separator that the header has most of."""
    first, header = next(((number, line) for number, line in enumerate(lines, 1) if line.strip()), (1, ""))
    separator = max(",;\t|", key=header.count)
    if header.strip().lower() == f"sep={separator}".strip():  # Excel's way to declare it
        header = "\n"
    csv.field_size_limit(max(limit, csv.field_size_limit()))
    reader = csv.reader(itertools.chain([header], lines), delimiter=separator, skipinitialspace=True, strict=True)
    number = first
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield f"{name}, line {number}", cells
            number = first + reader.line_num
    except csv.Error as error:
        raise UserError(f"{name}, line {number}: not valid CSV ({error}). Check its double quotes.") from error
