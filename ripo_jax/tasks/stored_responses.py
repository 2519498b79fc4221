"""Reads rows that hold a response beside its problem, as a run stores them and `grade` takes them."""

import dataclasses
from typing import NamedTuple

from ripo_jax.core.errors import UserError
from ripo_jax.core.problem import Problem, Row
from ripo_jax.tasks import conversations, reading
from ripo_jax.tasks.columns import Columns, find, get, require, text
from ripo_jax.tasks.row_format import RowFormat

_RESPONSE_NAMES = ("response", "completion")


class Response(NamedTuple):
    where: str  # the file and line, for messages
    text: str
    problem: Problem | None  # None if a run found its answer too long to store
    finished: bool


def read(row: Row, row_format: RowFormat, way: reading.WayOfChoices) -> Response:
    """The row's response and its problem. The prompt may be missing."""
    with reading.columns_of(row, row_format) as all_columns:
        response_column, response = require(all_columns, _RESPONSE_NAMES)
        if not isinstance(response, str):
            raise UserError("the response must be text.")
        columns = {name: cell for name, cell in all_columns.items() if name != response_column}
        if "status" in columns and "answer" in columns:  # a run stores it as `answer`, whatever its source called it
            if columns["answer"] is None:
                return Response(row.where, response, None, finished=True)
            row_format = dataclasses.replace(row_format, answer_column="")

        prompt_column, prompt = find(columns, [*row_format.prompt_names(columns), "prompt"])
        if isinstance(prompt, list) and prompt:
            messages, reply = conversations.read(prompt_column, prompt, columns, row.origin == "arrow")
        else:
            messages = [conversations.user_turn(prompt if isinstance(prompt, str) else "")]
            reply = None
        options = None if row_format.own_reward else reading.options_of(columns, row_format)
        gold = reading.gold_of(columns, row_format, options, reply)
        problem = reading.problem_of(columns, row_format, prompt_column, messages, gold)
        if not row_format.own_reward and not problem.answer:
            raise UserError("the answer is empty, so there is nothing to grade against.")
        if isinstance(extra := get(columns, "extra"), dict):
            problem = dataclasses.replace(problem, extra=extra)
        finished = _is_finished(columns)

    if options and isinstance(found := way(), str):
        problem = dataclasses.replace(problem, answer=options.named_by(gold.cell).get(found, problem.answer))
    return Response(row.where, response, problem, finished)


def _is_finished(columns: Columns) -> bool:
    finished = text(get(columns, "finished")).lower() or "true"
    if finished not in ("true", "false", "1", "0"):
        raise UserError(f"finished must be true or false, not {finished[:40]!r}.")
    return finished in ("true", "1")
