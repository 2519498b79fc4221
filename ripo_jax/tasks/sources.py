"""A source's problems, from its name or from rows that are passed in Python."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ripo_jax.core.errors import UserError
from ripo_jax.core.problem import MAX_CODE_ROW, Row, Rows
from ripo_jax.core.source_names import GIVEN, GYM
from ripo_jax.storage import hub
from ripo_jax.tasks import (
    arithmetic,
    char_count,
    columns,
    countdown,
    files,
    gym,
    places,
    python_rows,
    reading,
    stored_responses,
    tfds,
)
from ripo_jax.tasks import code_rows as code
from ripo_jax.tasks.catalogue import BOX_INSTRUCTION, KNOWN, Known
from ripo_jax.tasks.reading import WrongTask
from ripo_jax.tasks.row_format import RowFormat
from ripo_jax.tasks.sifting import Sieve, Source
from ripo_jax.tasks.stored_responses import Response

__all__ = ["BOX_INSTRUCTION", "GIVEN", "RowFormat", "Source", "WrongTask", "from_rows", "load", "responses"]

_GENERATED: dict[str, Callable[[], Rows]] = {
    "arithmetic": arithmetic.train,
    "arithmetic_test": arithmetic.test,
    "char_count": char_count.train,
    "char_count_test": char_count.test,
    **countdown.SOURCES,
}
_USUAL = RowFormat()


def load(name: str, row_format: RowFormat = _USUAL, data_sets: hub.DataSets | None = None) -> Source:
    """The distinct problems of a source, in its order. A known source has its own format, instruction and columns."""
    row_format = format_of(name, row_format)
    data_sets = data_sets or hub.DataSets()
    return _sifted(name, lambda: rows(name, row_format, data_sets), row_format)


def from_rows(name: str, rows: Iterable[Mapping[Any, Any]], row_format: RowFormat = _USUAL) -> Source:
    """The distinct problems of rows in memory, as `load` would give them from JSON Lines. They are copied.

    `name` begins with `GIVEN`, and messages call the rows by the rest of it, as in "train, row 3".
    """
    return _sifted(name, python_rows.reader(name.removeprefix(GIVEN), rows, row_format.row_limit), row_format)


def sources_in(file: str) -> list[str]:
    """For each row of a file of responses, the source that a run named in it, if any."""
    with code.long_integers():
        values = [row.value if isinstance(row.value, dict) else {} for row in files.read(file, limit=MAX_CODE_ROW)]
    return [columns.text(row.get("source")) if "status" in row else "" for row in values]


def responses(file: str, row_format: RowFormat, wanted: Iterable[bool] | None = None) -> list[Response]:
    """The responses that a file holds, or those that are `wanted`, each with its problem."""
    with numbers(row_format):
        all_rows = files.read(file, limit=row_format.row_limit, usual=row_format.usual_columns())
        found = list(all_rows if wanted is None else itertools.compress(all_rows, wanted))
        way = reading.way_of_choices(lambda: iter(found), row_format)
        return stored_responses.read_all(found, row_format, way, file)


def format_of(name: str, asked: RowFormat) -> RowFormat:
    """The format in which a source is read: a known source's own, or else the one that was asked for."""
    known = Known(instruction=gym.INSTRUCTION, task="gym") if name.startswith(GYM) else KNOWN.get(name)
    if asked.task == "gym" and not name.startswith(GYM):
        raise WrongTask(f"The reward gym is only for sources gym:NAME, not {name}.", known.task if known else "math")
    if not known:
        return asked
    if not asked.own_reward and asked.task != known.task:
        raise WrongTask(f"The source {name} has {known.task} problems, but task.reward is {asked.task}.", known.task)
    # An own reward gets a known source's tests or search answers in the form that the built-in one does.
    task = asked.task if known.task == "math" else known.task
    own = RowFormat(known.answer_format, known.instruction, known.prompt_column, task=task, trusted=asked.trusted)
    return dataclasses.replace(own, is_sum=asked.is_sum, needs=asked.needs)


def rows(name: str, row_format: RowFormat, data_sets: hub.DataSets) -> Rows:
    """The rows of a source, as they are stored."""
    if name.startswith(GIVEN):
        raise UserError(
            f"This run's rows for {name.removeprefix(GIVEN)} were passed to ripo_jax.Trainer in Python, and are not "
            "stored with it.\nPass them to ripo_jax.Trainer again, or name a file that holds them."
        )
    if name in _GENERATED:
        yield from _GENERATED[name]()
    elif name.startswith(GYM):
        yield from gym.rows(name)
    elif name.startswith("tfds:"):
        yield from tfds.rows(name)
    elif name and name not in KNOWN and code.has_folders(name):
        if row_format.task != "code" and not row_format.own_reward:
            raise WrongTask(f"{name} is a folder of programming problems.", "code")
        yield from code.folders(name)
    else:
        # Merging repeats holds every row in memory, and these tasks have too much for that.
        identity = None if row_format.task in ("code", "search") else row_format.telling_columns
        for file in places.find(name, data_sets):
            yield from files.read(file, identity, row_format.row_limit, row_format.usual_columns())


def numbers(row_format: RowFormat) -> contextlib.AbstractContextManager[None]:
    """A block in which Python converts integers as long as this task's rows may have."""
    return code.long_integers() if row_format.task == "code" else contextlib.nullcontext()


def is_wanted(row: Row, name: str, row_format: RowFormat) -> bool:
    """Whether a row is of this task and set. Eurus-2 mixes maths with code, and four sets of code with each other."""
    if row_format.task != "code":
        return True
    found = row.value if isinstance(row.value, dict) else {}
    known = KNOWN.get(name)
    if known and known.data_source and found.get("data_source") != known.data_source:
        return False
    return columns.text(columns.get(found, "ability")).lower() in ("", "code")


def _sifted(name: str, read_rows: Callable[[], Rows], row_format: RowFormat) -> Source:
    """The source that the rows make. Those of multiple choice are read twice."""
    sieve = Sieve(name, row_format, reading.way_of_choices(read_rows, row_format))
    with numbers(row_format):
        for row in read_rows():
            if is_wanted(row, name, row_format):
                sieve.add(row)
            else:
                sieve.skip()
    return sieve.source()
