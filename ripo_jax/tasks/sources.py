"""Finds a source's rows and turns them into distinct problems."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
from collections.abc import Callable

from ripo_jax.core.errors import UserError
from ripo_jax.core.problem import MAX_CODE_ROW, MAX_ROW, Problem, Row, Rows
from ripo_jax.storage import hub
from ripo_jax.tasks import arithmetic, columns, countdown, files, flaws, golds, places, tfds
from ripo_jax.tasks import code_rows as code
from ripo_jax.tasks.catalogue import BOX_INSTRUCTION, KNOWN, Known
from ripo_jax.tasks.row_format import RowFormat, WrongTask

__all__ = ["BOX_INSTRUCTION", "RowFormat", "Source", "WrongTask", "load", "responses"]

_log = logging.getLogger(__name__)
_GENERATED: dict[str, Callable[[], Rows]] = {
    "arithmetic": arithmetic.train,
    "arithmetic_test": arithmetic.test,
    **countdown.SOURCES,
}
_USUAL = RowFormat()
_MALFORMED = "malformed tests"
# Scraped sets have a few such rows; more point to a mistake in the file.
_FAULTY_SHARE = 0.05
_EXAMPLES = 3


@dataclasses.dataclass
class Tally:
    """Some rows that have one thing in common."""

    count: int = 0
    examples: list[str] = dataclasses.field(default_factory=list)

    def add(self, row: Row, example: str) -> None:
        self.count += row.copies
        self.examples += [example][: _EXAMPLES - len(self.examples)]


@dataclasses.dataclass(frozen=True)
class Source:
    problems: list[Problem]
    duplicates: int  # rows that repeat an earlier one's prompt and answer
    dropped: dict[str, Tally]  # rows that no answer could win, by the reason
    doubtful: dict[str, Tally]  # rows that were kept, but may not mean what they say
    skipped: int = 0  # rows of the same file that belong to another task or set

    @property
    def unanswered(self) -> int:
        return sum(tally.count for tally in self.dropped.values())

    @property
    def rows(self) -> int:
        return len(self.problems) + self.duplicates + self.unanswered


def load(name: str, layout: RowFormat = _USUAL, data_sets: hub.DataSets | None = None) -> Source:
    """The distinct problems of a source, in its order. A known source has its own format, instruction and columns."""
    known = KNOWN.get(name)
    layout = layout_of(name, layout)
    data_sets = data_sets or hub.DataSets()
    way = functools.cache(lambda: layout.way_of_choices(rows(name, layout, data_sets)))
    problems: dict[bytes, Problem] = {}
    dropped: dict[str, Tally] = {}
    doubtful: dict[str, Tally] = {}
    total = skipped = 0
    is_typed = False  # whether someone may have written the file by hand
    with numbers(layout):
        for row in rows(name, layout, data_sets):
            if not is_wanted(row, name, layout):
                skipped += 1
                continue
            total += row.copies
            try:
                problem, flaw, doubt = layout.read(row, way)
            except code.MalformedTests as error:
                dropped.setdefault(_MALFORMED, Tally()).add(row, str(error))
                continue
            is_benchmark = known and known.rows and problem.answer  # its score is over all of its problems
            if flaw and not is_benchmark and not (layout.trusted and flaw == flaws.DAMAGED_GOLD):
                dropped.setdefault(flaw, Tally()).add(row, _example(row, problem, flaw))
                continue
            problems.setdefault(_identity(problem, layout), problem)
            if not known and (doubt := flaw or _doubt(row, problem, layout) or doubt):
                doubtful.setdefault(doubt, Tally()).add(row, _example(row, problem, doubt))
                is_typed = is_typed or row.origin != "arrow"
    source = Source(list(problems.values()), 0, dropped, doubtful, skipped)
    if not known and not layout.trusted:
        _check_backslashes(source, total, is_typed)
    _check(name, source, total)
    return dataclasses.replace(source, duplicates=total - source.rows)


def responses(file: str, layout: RowFormat) -> list[tuple[str, str, Problem | None, bool]]:
    """For each row: its place, its response, its problem, and whether the response was finished."""
    with numbers(layout):
        found = list(files.read(file, limit=_limit(layout), usual=layout.usual_columns()))
        way = functools.cache(lambda: layout.way_of_choices(iter(found)))
        return [(row.where, *layout.response(row, way)) for row in found]


def layout_of(name: str, asked: RowFormat) -> RowFormat:
    """An own reward gets a known source's tests or gold answers in the form that the built-in one does."""
    if not (known := KNOWN.get(name)):
        return asked
    if not asked.own_reward and asked.task != known.task:
        raise WrongTask(f"The source {name} has {known.task} problems, but task.reward is {asked.task}.", known.task)
    task = asked.task if known.task == "math" else known.task
    return RowFormat(known.answer_format, known.instruction, known.prompt_column, task=task, trusted=asked.trusted)


def rows(name: str, layout: RowFormat, data_sets: hub.DataSets) -> Rows:
    if name in _GENERATED:
        yield from _GENERATED[name]()
    elif name.startswith("tfds:"):
        yield from tfds.rows(name)
    elif name and name not in KNOWN and code.has_folders(name):
        if layout.task != "code" and not layout.own_reward:
            raise WrongTask(f"{name} is a folder of programming problems.", "code")
        yield from code.folders(name)
    else:
        identity = None if layout.task in ("code", "search") else layout.identity  # merging holds every row
        for file in places.find(name, data_sets):
            yield from files.read(file, identity, _limit(layout), layout.usual_columns())


def numbers(layout: RowFormat) -> contextlib.AbstractContextManager[None]:
    return code.long_integers() if layout.task == "code" else contextlib.nullcontext()


def is_wanted(row: Row, name: str, layout: RowFormat) -> bool:
    """Eurus-2 mixes maths with code, and four sets of code with each other."""
    if layout.task != "code":
        return True
    found = row.value if isinstance(row.value, dict) else {}
    wanted = KNOWN.get(name, Known()).data_source
    if wanted and found.get("data_source") != wanted:
        return False
    return columns.text(columns.get(found, "ability")).lower() in ("", "code")


def _limit(layout: RowFormat) -> int:
    return MAX_CODE_ROW if layout.task == "code" else MAX_ROW


def _identity(problem: Problem, layout: RowFormat) -> bytes:
    """An own reward may read any column, so there rows are the same only if all of them are."""
    parts = [problem.messages, problem.template_arguments, problem.answer, problem.answer_format]
    return hashlib.sha256(json.dumps([parts, layout.own_reward and problem.extra], default=str).encode()).digest()


def _doubt(row: Row, problem: Problem, layout: RowFormat) -> str | None:
    if layout.task != "code" and flaws.lost_backslash(problem.messages):
        return flaws.DAMAGED_PROMPT
    doubt = flaws.doubt(golds.listed(problem.answer), row.origin) if layout.task == "math" else None
    if doubt == flaws.DECIMAL_COMMA and row.origin == "semicolons" and not layout.trusted:
        raise UserError(
            f"{_example(row, problem, doubt)} seems to have a decimal comma, as is usual where semicolons part cells.\n"
            "Write numbers with a decimal point and no other mark, as in 1234.5, and a list with spaces, as in 1, 5."
        )
    return doubt


def _example(row: Row, problem: Problem, flaw: str) -> str:
    if flaw in (flaws.EMPTY, flaws.NO_TESTS):
        return row.where
    if flaw in (flaws.DAMAGED_GOLD, flaws.DAMAGED_PROMPT):
        return f"{row.where}: {flaws.lost_backslash(row.value) or flaws.lost_backslash(problem.answer) or 'its answer'}"
    return f"{row.where}: {'  or  '.join(golds.listed(problem.answer))[:80]!r}"


def _check_backslashes(source: Source, total: int, is_typed: bool) -> None:
    """Published sets have such prompts too: a tenth of one edition of AIME 2025."""
    found = [source.dropped.get(flaws.DAMAGED_GOLD), source.doubtful.get(flaws.DAMAGED_PROMPT) if is_typed else None]
    tallies = list(filter(None, found))
    if (count := sum(tally.count for tally in tallies)) > _FAULTY_SHARE * total:
        raise UserError(
            f"{tallies[0].examples[0]} has become a control character, as has LaTeX in {count} of {total} rows.\n"
            "In JSON and in Python's strings the backslash must be doubled, as in \\\\frac and \\\\boxed."
        )


def _check(name: str, source: Source, total: int) -> None:
    malformed = source.dropped.get(_MALFORMED, Tally())
    if malformed.count > _FAULTY_SHARE * total:
        raise UserError(f"{malformed.examples[0]}\n{malformed.count} of {total} rows have malformed tests.")
    if malformed.count:
        first = malformed.examples[0]
        _log.warning("Dropped %d of %d rows for malformed tests. The first is %s", malformed.count, total, first)
    if not source.problems:
        why = "".join(f" {t.count} rows have {reason} ({t.examples[0]})." for reason, t in source.dropped.items())
        if source.skipped:
            why += f" {source.skipped} rows were skipped for their ability, which must be code, or their data_source."
        raise UserError(f"The source {name} has no problems{' with an answer' if source.dropped else ''}.{why}")
    if (known := KNOWN.get(name)) and known.rows and known.rows != total:
        _log.warning("%s should have %d rows, but %s has %d.", name, known.rows, known.repo, total)
