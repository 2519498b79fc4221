"""Finds a source's rows and turns them into distinct problems."""

import contextlib
import dataclasses
import difflib
import hashlib
import json
import logging
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from ripo_jax import hub
from ripo_jax.errors import UserError
from ripo_jax.tasks import arithmetic, columns, countdown, files, tfds
from ripo_jax.tasks.catalogue import BOX_INSTRUCTION, KNOWN, Known
from ripo_jax.tasks.code import rows as code
from ripo_jax.tasks.layout import Layout, WrongTask
from ripo_jax.tasks.problem import MAX_CODE_ROW, MAX_ROW, Problem, Row, Rows

__all__ = ["BOX_INSTRUCTION", "Layout", "Source", "WrongTask", "load", "responses"]

_log = logging.getLogger(__name__)
_GENERATED: dict[str, Callable[[], Rows]] = {
    "arithmetic": arithmetic.train,
    "arithmetic_test": arithmetic.test,
    **countdown.SOURCES,
}
_USUAL = Layout()
_MALFORMED_SHARE = 0.05  # scraped sets have a few such rows; more point to a mistake in the file


@dataclasses.dataclass(frozen=True)
class Source:
    problems: list[Problem]
    duplicates: int  # rows that repeat an earlier one's prompt and answer
    unanswered: int  # rows whose answer is empty, or that have no tests that can be run
    skipped: int = 0  # rows of the same file that belong to another task or set

    @property
    def rows(self) -> int:
        return len(self.problems) + self.duplicates + self.unanswered


def load(name: str, layout: Layout = _USUAL, data_sets: hub.DataSets | None = None) -> Source:
    """The distinct problems of a source, in its order. A known source has its own format, instruction and columns."""
    known = KNOWN.get(name)
    if known:
        layout = _known_layout(name, known, layout)
    problems: dict[bytes, Problem] = {}
    malformed: list[str] = []
    total = unanswered = skipped = 0
    with _numbers(layout):
        for row in _rows(name, layout, data_sets or hub.DataSets()):
            if layout.task == "code" and not _is_wanted(row, known):
                skipped += 1
                continue
            total += row.copies
            try:
                problem = layout.problem(row)
            except code.MalformedTests as error:
                malformed.append(str(error))
                continue
            if problem.answer or layout.own_reward:
                problems.setdefault(_identity(problem, layout), problem)
            else:
                unanswered += row.copies
    if len(malformed) > _MALFORMED_SHARE * total:
        raise UserError(f"{malformed[0]}\n{len(malformed)} of {total} rows have malformed tests.")
    if malformed:
        _log.warning("Dropped %d of %d rows for malformed tests. The first is %s", len(malformed), total, malformed[0])
        unanswered += len(malformed)
    if not problems:
        hint = f" {skipped} rows were skipped for their ability, which must be code, or their data_source."
        raise UserError(
            f"The source {name} has no problems{' with an answer' if unanswered else ''}.{hint if skipped else ''}"
        )
    if known and known.rows and known.rows != total:
        _log.warning("%s should have %d rows, but %s has %d.", name, known.rows, known.repo, total)
    return Source(list(problems.values()), total - unanswered - len(problems), unanswered, skipped)


def responses(file: str, layout: Layout) -> list[tuple[str, str, Problem | None, bool]]:
    """For each row: its place, its response, its problem, and whether the response was finished."""
    with _numbers(layout):
        return [(row.where, *layout.response(row)) for row in files.read(file, limit=_limit(layout))]


def _known_layout(name: str, known: Known, asked: Layout) -> Layout:
    """An own reward gets a known source's tests or gold answers in the form that the built-in one does."""
    if not asked.own_reward and asked.task != known.task:
        raise WrongTask(f"The source {name} has {known.task} problems, but task.reward is {asked.task}.", known.task)
    task = asked.task if known.task == "math" else known.task
    return Layout(known.answer_format, known.instruction, known.prompt_column, task=task)


def _numbers(layout: Layout) -> contextlib.AbstractContextManager[None]:
    return code.long_integers() if layout.task == "code" else contextlib.nullcontext()


def _limit(layout: Layout) -> int:
    return MAX_CODE_ROW if layout.task == "code" else MAX_ROW


def _is_wanted(row: Row, known: Known | None) -> bool:
    """Eurus-2 mixes maths with code, and four sets of code with each other."""
    found = row.value if isinstance(row.value, dict) else {}
    if known and known.data_source and found.get("data_source") != known.data_source:
        return False
    return columns.text(columns.get(found, "ability")).lower() in ("", "code")


def _identity(problem: Problem, layout: Layout) -> bytes:
    """An own reward may read any column, so there rows are the same only if all of them are."""
    parts = [problem.messages, problem.answer, problem.answer_format, problem.extra if layout.own_reward else None]
    return hashlib.sha256(json.dumps(parts, default=str).encode()).digest()


def _rows(name: str, layout: Layout, data_sets: hub.DataSets) -> Rows:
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
        for file in _files(name, data_sets):
            yield from files.read(file, identity, _limit(layout))


def _files(name: str, data_sets: hub.DataSets) -> list[str]:
    if known := KNOWN.get(name):
        repo, paths = known.repo, [known.file] if known.file else _split_files(data_sets, known.repo, "train", "test")
    elif name.startswith("hf:"):
        repo, _, split = name.removeprefix("hf:").partition(":")
        paths = _split_files(data_sets, repo, split or "train")
    elif "://" in name or Path(name).expanduser().is_file():
        return [name]
    else:
        close = difflib.get_close_matches(name.lower(), KNOWN, n=1, cutoff=0.75)
        raise UserError(
            f"The source {name!r} is not a file, nor hf:ID[:split], nor tfds:NAME[:split], nor a known name."
            f"{f' Did you mean {close[0]}?' if close else ''}\nKnown: {', '.join(KNOWN)}."
        )
    return [str(data_sets.file(repo, path)) for path in paths]


def _split_files(data_sets: hub.DataSets, repo: str, *splits: str) -> list[str]:
    """The files whose paths name the first of `splits` that any does. A repository that names none is all `train`."""
    listing = [PurePosixPath(path) for path in sorted(data_sets.listing(repo))]
    listing = [path for path in listing if files.kind(path.name) in files.SUFFIXES]
    listing = [path for path in listing if not path.name.startswith("dataset_")]

    def naming(pattern: str) -> list[PurePosixPath]:
        return [path for path in listing if re.search(rf"(^|[/_.-])({pattern})([/_.-]|$)", str(path))]

    chosen = next(filter(None, (naming(re.escape(split)) for split in splits)), [])
    if not chosen and "train" in splits and not naming("test|valid|validation|dev"):
        chosen = listing
    if not chosen or len({path.parent for path in chosen}) > 1:
        raise UserError(
            f"hf:{repo} has {'several sets of' if chosen else 'no'} files for the split {splits[0]!r}. After a colon, "
            f"name a split, FOLDER/SPLIT or a file. It has: {', '.join(map(str, listing[:8])) or 'no data files'}."
        )
    # The same rows may come in two formats.
    suffix = min((files.kind(path.name) for path in chosen), key=files.SUFFIXES.index)
    return [str(path) for path in chosen if files.kind(path.name) == suffix]
