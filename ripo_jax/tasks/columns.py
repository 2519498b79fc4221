"""Finds the prompt and the answer among a row's columns."""

import contextlib
import dataclasses
import decimal
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, get_args

from ripo_jax.errors import UserError
from ripo_jax.tasks import extraction
from ripo_jax.tasks.problem import AnswerFormat, Problem, Row

_PROMPT_NAMES = ("prompt", "problem", "question", "query", "messages")
_ANSWER_NAMES = ("reward_model", "answer", "final_answer", "ground_truth")
_RARER_ANSWER_NAMES = (
    "gold",
    "answers",
    "expected_answer",
    "target",
    "solution",
)  # an own reward finds them in `extra`
_RESPONSE_NAMES = ("response", "completion")
_FORMAT = "answer_format"

_SURROGATE = re.compile("[\ud800-\udfff]")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content)["']\s*:""")
_GSM8K_ENDING = re.compile(r"(?:^|\s)#### *(.*)\s*\Z")


@dataclasses.dataclass(frozen=True)
class Layout:
    """How rows become problems. Its fields are the `task` keys of the same names."""

    answer_format: AnswerFormat = "boxed"
    instruction: str = ""
    prompt_column: str = ""
    answer_column: str = ""
    need_answers: bool = True  # false with a user's own reward

    def problem(self, row: Row) -> Problem:
        with _named(row) as columns:
            key, prompt = _require(columns, self._prompt_names, "task.prompt_column")
            return self._with_answer(_messages(prompt, self.instruction), columns, key)

    def response(self, row: Row) -> tuple[str, Problem, bool]:
        """A stored response, its problem, and whether it was finished. The prompt may be missing."""
        with _named(row) as columns:
            response_key, response = _require(columns, _RESPONSE_NAMES)
            if not isinstance(response, str):
                raise UserError("the response must be text.")
            rest = {key: value for key, value in columns.items() if key != response_key}
            # A run stores `prompt` and `answer`, whatever its source called them.
            key, prompt = _find(rest, [*self._prompt_names, "prompt"])
            layout = dataclasses.replace(self, answer_column="") if {"answer", "status"} <= set(rest) else self
            given = isinstance(prompt, list) and prompt
            messages = _messages(prompt, "") if given else [_turn(prompt if isinstance(prompt, str) else "")]
            problem = layout._with_answer(messages, rest, key)
            if self.need_answers and not problem.answer:
                raise UserError("the answer is empty, so there is nothing to grade against.")
            if isinstance(extra := _find(columns, ["extra"])[1], dict):
                problem = dataclasses.replace(problem, extra=extra)
            finished = _text(_find(columns, ["finished"])[1]).lower() or "true"
            if finished not in ("true", "false", "1", "0"):
                raise UserError(f"finished must be true or false, not {finished[:40]!r}.")
            return response, problem, finished in ("true", "1")

    def identity(self, keys: list[str]) -> list[str]:
        """The columns that tell two problems apart. A user's own reward may read any, so there all of them do."""
        wanted = {_fold(name) for name in (*self._prompt_names, *self._answer_names, _FORMAT)}
        wanted |= {name.partition(".")[0] for name in wanted}
        return [key for key in keys if not self.need_answers or _fold(key) in wanted]

    @property
    def _prompt_names(self) -> Sequence[str]:
        return self.prompt_column.split(",") if self.prompt_column else _PROMPT_NAMES

    @property
    def _answer_names(self) -> Sequence[str]:
        usual = _ANSWER_NAMES + (_RARER_ANSWER_NAMES if self.need_answers else ())
        return self.answer_column.split(",") if self.answer_column else usual

    def _with_answer(self, messages: list[dict[str, str]], columns: dict[str, Any], prompt_key: str | None) -> Problem:
        key: str | None
        if self.need_answers or self.answer_column:
            key, value = _require(columns, self._answer_names, "task.answer_column")
        else:
            key, value = _find(columns, self._answer_names)
        if isinstance(value, dict) and (inner := _find(value, ["ground_truth"]))[0]:
            value = inner[1]
        values = value if isinstance(value, list) else [value]
        if self.need_answers and any(isinstance(item, dict | list) for item in values):
            raise UserError(f"the answer in {key} must be text, a number, or a list of those that are each right.")
        golds = [_text(item) for item in values]
        if self.need_answers:  # a worked solution may stand for its answer
            golds = [gold.count("\\boxed") == 1 and extraction.final_answer(gold, "boxed") or gold for gold in golds]
        _check_unicode("answer", golds)

        answer_format: Any = _text(_find(columns, [_FORMAT])[1]).lower() or self.answer_format
        if answer_format not in get_args(AnswerFormat):
            raise UserError(f"{_FORMAT} must be {' or '.join(get_args(AnswerFormat))}, not {answer_format[:40]!r}.")
        extra = {name: item for name, item in columns.items() if name not in (prompt_key, key)}
        answer = list(filter(None, golds)) if isinstance(value, list) else golds[0]
        return Problem(messages, answer, answer_format, extra)


@contextlib.contextmanager
def _named(row: Row) -> Iterator[dict[str, Any]]:
    """The row's columns. Errors get its place."""
    try:
        if not isinstance(row.value, dict):
            raise UserError('a row must be an object with named columns, as in {"prompt": ..., "answer": ...}.')
        yield row.value
    except UserError as error:
        raise UserError(f"{row.where}: {error}") from None


def _fold(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split())


def _find(columns: dict[str, Any], names: Iterable[str]) -> tuple[str | None, Any]:
    """The first of `names` that is there, and its value. A dot reaches into a nested column."""
    keys = {_fold(key): key for key in columns}
    for name in names:
        if key := name if name in columns else keys.get(_fold(name)):
            return key, columns[key]
        outer, dot, inner = name.partition(".")
        nested = _find(columns, [outer])[1] if dot else None
        if isinstance(nested, dict) and (found := _find(nested, [inner]))[0]:
            return name, found[1]
    return None, None


def _require(columns: dict[str, Any], names: Sequence[str], setting: str = "") -> tuple[str, Any]:
    key, value = _find(columns, names)
    if key is None:
        hint = f"\n--config.{setting}=NAME names another." if setting else ""
        raise UserError(f"no column named {' or '.join(names)}. It has: {', '.join(columns)[:300] or 'none'}.{hint}")
    return key, value


def _turn(content: Any) -> dict[str, Any]:
    return {"role": "user", "content": content}


def _messages(prompt: Any, instruction: str) -> list[dict[str, str]]:
    if isinstance(prompt, str) and _MESSAGES_AS_TEXT.match(prompt):
        raise UserError("the prompt is a list of messages written out as text. Store it as a list, in JSON or Parquet.")
    turns = prompt if isinstance(prompt, list) else [_turn(prompt)]
    messages = [
        {key: _find(turn, [key])[1] if isinstance(turn, dict) else None for key in ("role", "content")}
        for turn in turns
    ]
    if not all(isinstance(part, str) for message in messages for part in message.values()):
        raise UserError("the prompt must be text, or a list of messages that each have a role and a content.")
    checked = [{"role": str(m["role"]).strip().lower(), "content": str(m["content"])} for m in messages]
    if not checked or checked[-1]["role"] != "user" or not checked[-1]["content"].strip():
        raise UserError("the prompt is empty, or its last message is not the user's.")
    _check_unicode("prompt", (part for message in checked for part in message.values()))
    if instruction and instruction not in checked[-1]["content"]:
        checked[-1]["content"] += f" {instruction}"
    return checked


def _check_unicode(what: str, texts: Iterable[str]) -> None:
    if any(map(_SURROGATE.search, texts)):
        raise UserError(f"the {what} has half of a UTF-16 surrogate pair, as when an emoji is cut in two.")


def _text(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float):  # 142.0 is 142, and 1e-07 is written out: in LaTeX that e is Euler's number
        return format(decimal.Decimal(repr(value)).normalize(), "f")
    if isinstance(value, dict | list):
        return json.dumps(value, default=str)
    text = (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()
    ending = _GSM8K_ENDING.search(text.rpartition("\n")[2])
    return re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", ending[1]) if ending else text
