"""Finds a source's rows and turns them into distinct problems."""

import dataclasses
import difflib
import json
import logging
import re
from pathlib import Path, PurePosixPath

from ripo_jax import hub
from ripo_jax.errors import UserError
from ripo_jax.tasks import arithmetic, files, tfds
from ripo_jax.tasks.catalogue import BOX_INSTRUCTION, KNOWN
from ripo_jax.tasks.columns import Layout
from ripo_jax.tasks.problem import Problem, Rows

__all__ = ["BOX_INSTRUCTION", "Layout", "Source", "load"]

_log = logging.getLogger(__name__)
_GENERATED = {"arithmetic": arithmetic.train, "arithmetic_test": arithmetic.test}
_USUAL = Layout()


@dataclasses.dataclass(frozen=True)
class Source:
    problems: list[Problem]
    duplicates: int  # rows that repeat an earlier one's prompt and answer
    unanswered: int  # rows whose answer is empty

    @property
    def rows(self) -> int:
        return len(self.problems) + self.duplicates + self.unanswered


def load(name: str, layout: Layout = _USUAL) -> Source:
    """The distinct problems of a source, in its order. A known source has its own format, instruction and columns."""
    if known := KNOWN.get(name):
        layout = Layout(known.answer_format, known.instruction, need_answers=layout.need_answers)
    problems: dict[str, Problem] = {}
    total = unanswered = 0
    for row in _rows(name, layout):
        total += row.copies
        problem = layout.problem(row)
        if layout.need_answers and not problem.answer:
            unanswered += row.copies
        else:  # A user's own reward may read any column, so there rows are the same only if all of them are.
            extra = None if layout.need_answers else problem.extra
            identity = [problem.messages, problem.answer, problem.answer_format, extra]
            problems.setdefault(json.dumps(identity, default=str), problem)
    if not problems:
        raise UserError(f"The source {name} has no problems{' with an answer' if unanswered else ''}.")
    if known and known.rows and known.rows != total:
        _log.warning("%s should have %d rows, but %s has %d.", name, known.rows, known.repo, total)
    return Source(list(problems.values()), total - unanswered - len(problems), unanswered)


def _rows(name: str, layout: Layout) -> Rows:
    if name in _GENERATED:
        yield from _GENERATED[name]()
    elif name.startswith("tfds:"):
        yield from tfds.rows(name)
    else:
        for file in _files(name):
            yield from files.read(file, layout.identity)


def _files(name: str) -> list[str]:
    if known := KNOWN.get(name):
        repo, paths = known.repo, [known.file] if known.file else _split_files(known.repo, "train", "test")
    elif name.startswith("hf:"):
        repo, _, split = name.removeprefix("hf:").partition(":")
        paths = _split_files(repo, split or "train")
    elif "://" in name or Path(name).expanduser().is_file():
        return [name]
    else:
        close = difflib.get_close_matches(name.lower(), KNOWN, n=1, cutoff=0.75)
        raise UserError(
            f"The source {name!r} is not a file, nor hf:ID[:split], nor tfds:NAME[:split], nor a known name."
            f"{f' Did you mean {close[0]}?' if close else ''}\nKnown: {', '.join(KNOWN)}."
        )
    return [str(hub.dataset_file(repo, path)) for path in paths]


def _split_files(repo: str, *splits: str) -> list[str]:
    """The files whose paths name the first of `splits` that any does. A repository that names none is all `train`."""
    listing = [PurePosixPath(path) for path in sorted(hub.dataset_listing(repo))]
    listing = [path for path in listing if path.suffix in files.SUFFIXES and not path.name.startswith("dataset_")]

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
    suffix = min((path.suffix for path in chosen), key=files.SUFFIXES.index)  # the same rows may come in two formats
    return [str(path) for path in chosen if path.suffix == suffix]
