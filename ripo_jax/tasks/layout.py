"""Turns a row into a problem of one task."""

import contextlib
import dataclasses
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, get_args

from ripo_jax.errors import UserError
from ripo_jax.tasks import extraction
from ripo_jax.tasks.code import rows as code
from ripo_jax.tasks.columns import Columns, find, fold, get, require, text
from ripo_jax.tasks.problem import AnswerFormat, Problem, Row
from ripo_jax.tasks.search import rows as search

TASKS = ("math", "code", "search", "countdown")

_PROMPT_NAMES = ("prompt", "problem", "question", "query", "messages")
_ANSWER_NAMES = ("reward_model", "answer", "final_answer", "ground_truth")
_RARER_ANSWER_NAMES = ("gold", "answers", "expected_answer", "target", "solution")  # for an own reward, in `extra`
_RESPONSE_NAMES = ("response", "completion")
_FORMAT = "answer_format"

_SURROGATE = re.compile("[\ud800-\udfff]")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content)["']\s*:""")
_GSM8K_ENDING = re.compile(r"(?:^|\s)#### *(.*)\s*\Z")


class WrongTask(UserError):
    """The source is for another of the built-in rewards."""

    def __init__(self, cause: str, task: str) -> None:
        super().__init__(f"{cause}\nFor {task} problems, set --config.task.reward={task}.")
        self.task = task


@dataclasses.dataclass(frozen=True)
class Layout:
    """How rows become problems. The first four fields are the `task` keys of the same names."""

    answer_format: AnswerFormat = "boxed"
    instruction: str = ""
    prompt_column: str = ""
    answer_column: str = ""
    task: str = "math"  # `task.reward`: one of TASKS, or anything else for a user's own

    @property
    def own_reward(self) -> bool:
        return self.task not in TASKS

    def problem(self, row: Row) -> Problem:
        with self._named(row) as columns:
            key, prompt = require(columns, self._prompt_names(columns), "task.prompt_column")
            messages = _messages(prompt)
            problem = self._with_answer(messages, columns, key)
            turn = messages[-1]
            if self.task == "code" and isinstance(prompt, str) and isinstance(problem.answer, str) and problem.answer:
                turn["content"] = code.prompt(prompt, columns, problem.answer, instruct=not self.instruction)
                _check_unicode("prompt", [turn["content"]])
            elif self.task == "search" and isinstance(prompt, str) and not self.instruction:
                turn["content"] = search.prompt(prompt)
            if self.instruction not in turn["content"]:
                turn["content"] += ("\n\n" if self.task == "code" else " ") + self.instruction
            return problem

    def response(self, row: Row) -> tuple[str, Problem | None, bool]:
        """A stored response, its problem, and whether it was finished. The prompt may be missing.

        There is no problem if a run found its answer too long to store.
        """
        with self._named(row) as columns:
            response_key, response = require(columns, _RESPONSE_NAMES)
            if not isinstance(response, str):
                raise UserError("the response must be text.")
            rest = {key: value for key, value in columns.items() if key != response_key}
            if "status" in rest and rest.get("answer", "") is None:
                return response, None, True
            # A run stores `prompt` and `answer`, whatever its source called them.
            key, prompt = find(rest, [*self._prompt_names(rest), "prompt"])
            layout = dataclasses.replace(self, answer_column="") if {"answer", "status"} <= set(rest) else self
            given = isinstance(prompt, list) and prompt
            messages = _messages(prompt) if given else [_turn(prompt if isinstance(prompt, str) else "")]
            problem = layout._with_answer(messages, rest, key)
            if not self.own_reward and not problem.answer:
                raise UserError("the answer is empty, so there is nothing to grade against.")
            if isinstance(extra := get(columns, "extra"), dict):
                problem = dataclasses.replace(problem, extra=extra)
            finished = text(get(columns, "finished")).lower() or "true"
            if finished not in ("true", "false", "1", "0"):
                raise UserError(f"finished must be true or false, not {finished[:40]!r}.")
            return response, problem, finished in ("true", "1")

    def identity(self, keys: list[str]) -> list[str]:
        """The columns that tell two maths problems apart. An own reward may read any, so there all of them do."""
        wanted = {fold(name) for name in (*self._prompt_names({}), *self._answer_names({}), _FORMAT)}
        wanted |= {name.partition(".")[0] for name in wanted}
        return [key for key in keys if self.own_reward or fold(key) in wanted]

    def _prompt_names(self, columns: Columns) -> Sequence[str]:
        if self.prompt_column:
            return self.prompt_column.split(",")
        return code.prompt_names(columns, _PROMPT_NAMES) if self.task == "code" else _PROMPT_NAMES

    def _answer_names(self, columns: Columns) -> Sequence[str]:
        if self.answer_column:
            return self.answer_column.split(",")
        if self.task == "code":
            return code.answer_names(columns, _ANSWER_NAMES)
        first = search.GOLD_NAMES if self.task == "search" else ()
        return (*first, *_ANSWER_NAMES, *(() if self.own_reward else _RARER_ANSWER_NAMES))

    def _with_answer(self, messages: list[dict[str, str]], columns: Columns, prompt_key: str | None) -> Problem:
        key: str | None
        if self.own_reward and not self.answer_column:
            key, value = find(columns, self._answer_names(columns))
        else:
            key, value = require(columns, self._answer_names(columns), "task.answer_column")
        if isinstance(value, dict) and (inner := find(value, ["ground_truth"]))[0]:
            value = inner[1]
        extra = {name: item for name, item in columns.items() if name not in (prompt_key, key)}
        if self.task == "code":
            return Problem(messages, code.tests(value, columns), extra=code.without_bulk(extra))
        if not self.own_reward and code.are_tests(value):
            raise UserError(f"the answer in {key} is a program's tests.")
        if self.task == "search":
            _check_unicode("answer", golds := search.golds(value))
            return Problem(messages, golds, extra=extra)

        answer_format: Any = text(get(columns, _FORMAT)).lower() or self.answer_format
        if answer_format not in get_args(AnswerFormat):
            raise UserError(f"{_FORMAT} must be {' or '.join(get_args(AnswerFormat))}, not {answer_format[:40]!r}.")
        return Problem(messages, self._golds(key, value), answer_format, extra)

    def _golds(self, key: str | None, value: Any) -> str | list[str]:
        values = value if isinstance(value, list) else [value]
        golds = [text(item) if isinstance(item, dict | list) else _after_hashes(text(item)) for item in values]
        if not self.own_reward:
            if any(isinstance(item, dict | list) for item in values):
                raise UserError(f"the answer in {key} must be text, a number, or a list of those that are each right.")
            # A worked solution may stand for its answer.
            golds = [gold.count("\\boxed") == 1 and extraction.final_answer(gold, "boxed") or gold for gold in golds]
        _check_unicode("answer", golds)
        return list(filter(None, golds)) if isinstance(value, list) else golds[0]

    @contextlib.contextmanager
    def _named(self, row: Row) -> Iterator[Columns]:
        """The row's columns. Errors get its place, and the task that it seems to be for."""
        if not isinstance(row.value, dict):
            raise UserError(
                f'{row.where}: a row must be an object with named columns, as in {{"prompt": ..., "answer": ...}}.'
            )
        try:
            yield row.value
        except UserError as error:
            task = "code" if code.recognised(row.value) else "search" if search.recognised(row.value) else self.task
            if task != self.task and not self.own_reward:
                raise WrongTask(f"{row.where}: {error}", task) from None
            raise type(error)(f"{row.where}: {error}") from None


def _turn(content: Any) -> dict[str, Any]:
    return {"role": "user", "content": content}


def _messages(prompt: Any) -> list[dict[str, str]]:
    if isinstance(prompt, str) and _MESSAGES_AS_TEXT.match(prompt):
        raise UserError("the prompt is a list of messages written out as text. Store it as a list, in JSON or Parquet.")
    turns = prompt if isinstance(prompt, list) else [_turn(prompt)]
    messages = [
        {key: get(turn, key) if isinstance(turn, dict) else None for key in ("role", "content")} for turn in turns
    ]
    if not all(isinstance(part, str) for message in messages for part in message.values()):
        raise UserError("the prompt must be text, or a list of messages that each have a role and a content.")
    checked = [{"role": str(m["role"]).strip().lower(), "content": str(m["content"])} for m in messages]
    if not checked or checked[-1]["role"] != "user" or not checked[-1]["content"].strip():
        raise UserError("the prompt is empty, or its last message is not the user's.")
    _check_unicode("prompt", (part for message in checked for part in message.values()))
    return checked


def _check_unicode(what: str, texts: Iterable[str]) -> None:
    if any(map(_SURROGATE.search, texts)):
        raise UserError(f"the {what} has half of a UTF-16 surrogate pair, as when an emoji is cut in two.")


def _after_hashes(gold: str) -> str:
    ending = _GSM8K_ENDING.search(gold.rpartition("\n")[2])
    return re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", ending[1]) if ending else gold
