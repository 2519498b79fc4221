"""Rows from data files, local or in a bucket."""

import collections
import csv
import gzip
import io
import itertools
import json
import zlib
from collections.abc import Container, Iterator
from pathlib import PurePath
from typing import IO, Any

import pyarrow

from ripo_jax import storage
from ripo_jax.core.errors import UserError
from ripo_jax.core.problem import MAX_ROW, Row, Rows
from ripo_jax.tasks import parquet
from ripo_jax.tasks.columns import fold

SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".arrow")  # the best first
MAX_JSON_BYTES = 500_000_000  # a JSON list is read whole
_HEADER_WITHIN = 20  # lines of a table that are not blank


def kind(name: str) -> str:
    """The suffix that gives a file's format, which `.gz` may follow."""
    return PurePath(name.lower().removesuffix(".gz")).suffix


def read(name: str, identity: parquet.Identity | None = None, limit: int = MAX_ROW, usual: Container[str] = ()) -> Rows:
    """Streams rows of up to `limit` characters, except from a JSON list, which is read whole.

    With `identity`, rows that agree in the columns that it picks may come as one, with their count. A table's header
    is known by the `usual` names of columns, folded.
    """
    suffix = kind(name)
    path = storage.path(name)
    if suffix not in SUFFIXES:
        raise UserError(
            f"{name}: cannot read {suffix or 'such'} files. Supported: {', '.join(SUFFIXES)}, each also with .gz."
        )
    with storage.explained(path):
        if not storage.exists(path):
            raise UserError(f"There is no file {name}.")
        if suffix == ".json" and path.stat().length > MAX_JSON_BYTES:
            raise _too_much_json(name)
        stored: Any
        stream: Any
        is_zipped = name.lower().endswith(".gz")
        with path.open("rb") as stored, gzip.open(stored) if is_zipped else stored as stream:
            try:
                if suffix == ".parquet":
                    yield from (_measured(row, limit) for row in parquet.rows(stream, name, identity))
                elif suffix == ".arrow":
                    yield from (_measured(row, limit) for row in parquet.arrow(stream, name))
                else:
                    with io.TextIOWrapper(stream, encoding="utf-8-sig") as text:
                        if suffix in (".csv", ".tsv"):
                            yield from _table(text, name, limit, usual)
                        elif suffix == ".json":
                            yield from _json(text, name, limit)
                        else:
                            yield from _json_lines(text, name, limit)
            except UnicodeDecodeError as error:
                raise UserError(f"{name} is not UTF-8 text. Save it as UTF-8.") from error
            except (pyarrow.ArrowException, gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise UserError(f"Could not read {name}: {error}") from error


def _too_much_json(name: str) -> UserError:
    return UserError(f"{name} is over {MAX_JSON_BYTES:,} bytes, the limit for JSON. Use JSON Lines or Parquet.")


def too_large(where: str, limit: int) -> UserError:
    hint = "\nProgramming problems, read with --config.task.reward=code, may be longer." if limit == MAX_ROW else ""
    return UserError(f"{where}: the row has more than {limit:,} characters, which is the limit.{hint}")


def _measured(row: Row, limit: int) -> Row:
    """The row, unless its cells come to more than `limit` characters."""
    size = 0
    pending = [row.value]
    while pending:
        item = pending.pop()
        size += len(item) if isinstance(item, str | bytes) else 1
        if size > limit:
            raise too_large(row.where, limit)
        if isinstance(item, dict | list | tuple):
            pending.extend(item.values() if isinstance(item, dict) else item)
    return row


def _lines(text: IO[str], name: str, limit: int) -> Iterator[str]:
    """The lines of a text. It never holds more of one than the limit."""
    for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
        if len(line.removesuffix("\n")) > limit:
            raise too_large(f"{name}, line {number}", limit)
        yield line


def _parse(text: str, name: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        hint = " In JSON each backslash must be doubled, as in \\\\sqrt{2}." if "escape" in error.msg else ""
        raise UserError(f"{name}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}).{hint}") from error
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


def _table(text: IO[str], name: str, limit: int, usual: Container[str]) -> Rows:
    """The rows of CSV or TSV. Every cell stays text, as it was typed. Columns with no name are left out."""
    first, separator, lines = _from_header(_lines(text, name, limit), usual)
    records = _records(lines, first, separator, name, limit)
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
                "A cell with a separator or a line break needs double quotes."
            )
        if [cell.strip() for cell in cells[: len(header)]] != header:  # files that were joined repeat it
            named = {key: cell for key, cell in zip(header, cells, strict=False) if key}
            yield _measured(Row(where, named, origin="semicolons" if separator == ";" else ""), limit)


def _from_header(lines: Iterator[str], usual: Container[str]) -> tuple[int, str, Iterator[str]]:
    """The header's line number, the separator that it has most of, and the lines from it on.

    A title may stand above it, so it is the first of the early lines with the most usual names.
    """
    early: list[str] = []
    filled: list[int] = []  # the positions in `early` of the lines that could be the header
    while len(filled) < _HEADER_WITHIN and (line := next(lines, "")):
        if line.strip() and not line.lower().startswith("sep="):  # Excel may write that
            filled.append(len(early))
        early.append(line)
    if not filled:
        return 1, ",", lines

    def usual_names(position: int) -> int:
        line = early[position]
        names = {fold(cell.strip().strip('"')) for cell in line.split(_commonest_separator(line))}
        return sum(name in usual for name in names)

    header = max(filled, key=usual_names)
    declared = [line[4] for line in early[:header] if line.lower().startswith("sep=") and line[4:].strip("\n")]
    separator = declared[0] if declared else _commonest_separator(early[header])
    return header + 1, separator, itertools.chain(early[header:], lines)


def _commonest_separator(line: str) -> str:
    return max(",;\t|", key=line.count)


def _records(
    lines: Iterator[str], first: int, separator: str, name: str, limit: int
) -> Iterator[tuple[str, list[str]]]:
    """The rows that are not blank. `first` is the number of the first line."""
    csv.field_size_limit(max(limit, csv.field_size_limit()))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    number = first
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield f"{name}, line {number}", cells
            number = first + reader.line_num
    except csv.Error as error:
        raise UserError(f"{name}, line {number}: not valid CSV ({error}). Check its double quotes.") from error
