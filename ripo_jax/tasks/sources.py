"""Finds a source's rows and turns them into problems."""

import dataclasses
import decimal
import json
import math
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from ripo_jax import hub
from ripo_jax.errors import UserError
from ripo_jax.tasks import arithmetic, files
from ripo_jax.tasks.problem import AnswerFormat, Problem

BOX_INSTRUCTION = "Let's think step by step and output the final answer within \\boxed{}."

_SURROGATE = re.compile("[\ud800-\udfff]")
_PROMPT_COLUMNS = ("prompt", "problem", "question")
_ANSWER_COLUMNS = ("reward_model", "answer", "final_answer", "ground_truth")


@dataclasses.dataclass(frozen=True)
class _Known:
    rows: Callable[[], files.Rows]
    answer_format: AnswerFormat
    instruction: str = ""


def _hub_file(repo: str, name: str) -> Callable[[], files.Rows]:
    return lambda: files.read(hub.dataset_file(repo, name))


_KNOWN = {
    "arithmetic": _Known(arithmetic.rows, "last_number"),
    "dapo_math_17k": _Known(_hub_file("BytedTsinghua-SIA/DAPO-Math-17k", "data/dapo-math-17k.parquet"), "answer_line"),
    "gsm8k": _Known(_hub_file("openai/gsm8k", "main/train-00000-of-00001.parquet"), "boxed", BOX_INSTRUCTION),
    "deepscaler": _Known(
        _hub_file("agentica-org/DeepScaleR-Preview-Dataset", "deepscaler.json"), "boxed", BOX_INSTRUCTION
    ),
}


@dataclasses.dataclass(frozen=True)
class Source:
    problems: list[Problem]
    duplicates: int  # rows that repeat an earlier one's prompt and answer
    unanswered: int  # rows whose answer is empty


def load(name: str, answer_format: AnswerFormat = "boxed", instruction: str = "", need_answers: bool = True) -> Source:
    """The distinct problems of a source, in its order. A known source has its own format and instruction."""
    if known := _KNOWN.get(name):
        rows, answer_format, instruction = known.rows(), known.answer_format, known.instruction
    elif name.startswith("hf:"):
        rows = _hub_rows(name)
    elif Path(name).expanduser().is_file():
        rows = files.read(Path(name).expanduser())
    else:
        raise UserError(f"The source {name!r} is not a file, nor hf:ID[:split], nor one of: {', '.join(_KNOWN)}.")

    problems: dict[str, Problem] = {}
    total = unanswered = 0
    for where, row in rows:
        total += 1
        try:
            problem = _problem(row, answer_format, instruction, need_answers)
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        if need_answers and not problem.answer:
            unanswered += 1
        else:  # A user's own reward may read any column, so there rows are the same only if all of them are.
            identity = [problem.messages, problem.answer, None if need_answers else problem.extra]
            problems.setdefault(json.dumps(identity, default=str), problem)
    if not problems:
        raise UserError(f"The source {name} has no problems{' with an answer' if unanswered else ''}.")
    return Source(list(problems.values()), total - unanswered - len(problems), unanswered)


def _hub_rows(name: str) -> files.Rows:
    """The rows of the files whose path names the split. A repository whose files name none is all `train`."""
    repo, _, split = name.removeprefix("hf:").partition(":")
    split = split or "train"
    listing = [PurePosixPath(path) for path in sorted(hub.dataset_listing(repo))]
    listing = [path for path in listing if path.suffix in files.SUFFIXES and not path.name.startswith("dataset_")]

    def naming(pattern: str) -> list[PurePosixPath]:
        return [path for path in listing if re.search(rf"(^|[/_.-])({pattern})[/_.-]", str(path))]

    chosen = naming(re.escape(split))
    if not chosen and split == "train" and not naming("test|valid|validation|dev"):
        chosen = listing
    if not chosen or len({path.parent for path in chosen}) > 1:
        raise UserError(
            f"{name} has {'several sets of' if chosen else 'no'} files for the split {split!r}. Name another split, "
            f"or download the file that you want. It has: {', '.join(map(str, listing[:8])) or 'no data files'}."
        )
    suffix = min((path.suffix for path in chosen), key=files.SUFFIXES.index)  # the same rows may come in two formats
    for path in chosen:
        if path.suffix == suffix:
            yield from files.read(hub.dataset_file(repo, str(path)))


def _problem(row: Any, answer_format: AnswerFormat, instruction: str, need_answer: bool) -> Problem:
    if not isinstance(row, dict):
        raise UserError("a row must be an object with a prompt and an answer.")
    columns = {key.strip().lower(): key for key in row}
    prompt_key, answer_key = (
        next((columns[name] for name in names if name in columns), None) for names in (_PROMPT_COLUMNS, _ANSWER_COLUMNS)
    )
    if prompt_key is None or (need_answer and answer_key is None):
        wanted = _ANSWER_COLUMNS if prompt_key else _PROMPT_COLUMNS
        raise UserError(f"no column named {' or '.join(wanted)}. It has: {', '.join(row)}.")
    answer = row.get(answer_key)
    if isinstance(answer, dict) and "ground_truth" in answer:
        answer = answer["ground_truth"]
    extra = {key: value for key, value in row.items() if key not in (prompt_key, answer_key)}
    return Problem(_messages(row[prompt_key], instruction), _answer(answer), answer_format, extra)


def _messages(prompt: Any, instruction: str) -> list[dict[str, str]]:
    turns = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    if not all(isinstance(t, dict) and all(isinstance(t.get(key), str) for key in ("role", "content")) for t in turns):
        raise UserError("the prompt must be text, or a list of messages that each have a role and a content.")
    messages = [{"role": turn["role"], "content": turn["content"]} for turn in turns]
    if not messages or messages[-1]["role"] != "user" or not messages[-1]["content"].strip():
        raise UserError("the prompt is empty, or its last message is not the user's.")
    if any(_SURROGATE.search(message["content"]) for message in messages):
        raise UserError("the prompt has half of a UTF-16 surrogate pair, as when an emoji is cut in two.")
    if instruction and instruction not in messages[-1]["content"]:
        messages[-1]["content"] += f" {instruction}"
    return messages


def _answer(value: Any) -> str | list[str]:
    if isinstance(value, list):
        return [text for text in map(_text, value) if text]
    return _text(value)


def _text(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float):  # 142.0 is 142, and 1e-07 is written out: in LaTeX that e is Euler's number
        return format(decimal.Decimal(repr(value)).normalize(), "f")
    if isinstance(value, dict | list):
        return json.dumps(value, default=str)
    _, marker, final = str(value).rpartition("\n#### ")  # GSM8K's answers are worked solutions that end so
    return (final.replace(",", "") if marker else final).strip()
