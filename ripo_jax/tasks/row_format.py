"""Turns a row into a problem of one task."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, get_args

from ripo_jax.core.errors import UserError
from ripo_jax.core.problem import AnswerFormat, Problem, Row, Rows
from ripo_jax.rewards.grading import TASKS
from ripo_jax.tasks import choices, conversations, flaws, golds
from ripo_jax.tasks import code_rows as code
from ripo_jax.tasks import search_rows as search
from ripo_jax.tasks.columns import Columns, decoded, find, fold, get, require, text
from ripo_jax.tasks.conversations import Message, check_unicode

_PROMPT_NAMES = ("prompt", "problem", "question", "query", "messages")
_ANSWER_NAMES = ("reward_model", "answer", "final_answer", "ground_truth")
_RARER_ANSWER_NAMES = ("gold", "answers", "expected_answer", "target", "solution")  # for an own reward, in `extra`
_RESPONSE_NAMES = ("response", "completion")
_FORMAT = "answer_format"
_REPLY = "the reply"

WayOfChoices = Callable[[], choices.Way | UserError]  # it reads the whole source, so only rows with options call it


class Reading(NamedTuple):
    problem: Problem
    flaw: str | None  # why it should not be trained on, as one of the reasons in `flaws`
    doubt: str | None = None  # or why it may be misread


class WrongTask(UserError):
    """The source is for another reward."""

    def __init__(self, cause: str, task: str) -> None:
        super().__init__(f"{cause}\nFor {task if task in TASKS else 'such'} problems, set --config.task.reward={task}.")
        self.task = task


@dataclasses.dataclass(frozen=True)
class RowFormat:
    """How rows become problems. The first four fields are the `task` keys of the same names."""

    answer_format: AnswerFormat = "boxed"
    instruction: str = ""
    prompt_column: str = ""
    answer_column: str = ""
    task: str = "math"  # `task.reward`: one of TASKS, or anything else for a user's own
    is_templated: Callable[[str], bool] = lambda prompt: False  # such a prompt is left as it is
    trusted: bool = False  # what looks damaged or ambiguous is kept, where it would be refused

    @property
    def own_reward(self) -> bool:
        return self.task not in TASKS

    def read(self, row: Row, way: WayOfChoices) -> Reading:
        with self._named(row) as columns:
            prompt_key, prompt = require(columns, self._prompt_names(columns), "task.prompt_column")
            messages, reply = conversations.read(prompt_key, prompt, columns, row.origin == "arrow")
            answer_key, value = self._answer(columns, reply)
            problem = self._problem(messages, columns, (prompt_key, answer_key), value)
            arguments = conversations.template_arguments(columns, row.origin == "arrow", self.trusted)
            problem = dataclasses.replace(problem, template_arguments=arguments)
            options = self._options(columns)
        is_whole = len(messages) == 1 and self.is_templated(problem.prompt)
        are_shown = bool(options and (is_whole or options.are_in(problem.prompt)))
        if letter := options and self._letter(options, are_shown, value, way):
            problem = dataclasses.replace(problem, answer=letter)
        if not is_whole:
            turn = next(message for message in reversed(messages) if message["role"] == "user")
            with self._named(row):
                listed = options if letter and not are_shown else None
                turn["content"] = self._worded(problem, listed, isinstance(prompt, str), columns)
        if self.task == "math" and flaws.lost_backslash(_gold_cell(value, problem)):
            return Reading(problem, flaws.DAMAGED_GOLD)
        if options and not (letter or are_shown or self.own_reward) and problem.answer and isinstance(way(), str):
            return Reading(problem, flaws.NO_OPTION)
        is_split = self.task == "math" and isinstance(problem.answer, list) and golds.is_list_as_text(value)
        return Reading(problem, self._why_unwinnable(problem, answer_key), flaws.ALTERNATIVES if is_split else None)

    def response(self, row: Row, way: WayOfChoices) -> tuple[str, Problem | None, bool]:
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
            messages = [conversations.user_turn(prompt if isinstance(prompt, str) else "")]
            reply = None
            if isinstance(prompt, list) and prompt:
                messages, reply = conversations.read(key, prompt, rest, row.origin == "arrow")
            answer_key, value = layout._answer(rest, reply)
            problem = self._problem(messages, rest, (key, answer_key), value)
            if not self.own_reward and not problem.answer:
                raise UserError("the answer is empty, so there is nothing to grade against.")
            if isinstance(extra := get(columns, "extra"), dict):
                problem = dataclasses.replace(problem, extra=extra)
            finished = text(get(columns, "finished")).lower() or "true"
            if finished not in ("true", "false", "1", "0"):
                raise UserError(f"finished must be true or false, not {finished[:40]!r}.")
            options = None if self.own_reward else self._options(columns)
        if options and isinstance(named := way(), str):
            problem = dataclasses.replace(problem, answer=options.named_by(value).get(named, problem.answer))
        return response, problem, finished in ("true", "1")

    def way_of_choices(self, rows: Rows) -> choices.Way | UserError:
        """In which the golds name their options, or else why that is not known."""

        def with_options() -> Iterator[tuple[str, choices.Options, Any]]:
            for row in rows:
                with self._named(row) as columns:
                    if options := self._options(columns):
                        yield row.where, options, self._answer(columns, None)[1]

        try:
            return choices.way_of(with_options())
        except UserError as error:
            return error

    def identity(self, keys: list[str]) -> list[str]:
        """The columns that tell two maths problems apart. An own reward may read any, so there all of them do."""
        others = (_FORMAT, *choices.NAMES, *choices.GOLD_NAMES, *conversations.ARGUMENT_NAMES)
        wanted = self.usual_columns() | set(map(fold, others))
        return [key for key in keys if self.own_reward or fold(key) in wanted]

    def usual_columns(self) -> set[str]:
        """The folded names that a prompt's column or an answer's may have."""
        names = {fold(name) for name in (*self._prompt_names({}), *self._answer_names({}))}
        return names | {name.partition(".")[0] for name in names}

    def _prompt_names(self, columns: Columns) -> Sequence[str]:
        if self.prompt_column:
            return self.prompt_column.split(",")
        usual = code.prompt_names(columns, _PROMPT_NAMES) if self.task == "code" else _PROMPT_NAMES
        return (*usual, *conversations.SHAREGPT_NAMES)

    def _answer_names(self, columns: Columns) -> Sequence[str]:
        if self.answer_column:
            return self.answer_column.split(",")
        if self.task == "code":
            return code.answer_names(columns, _ANSWER_NAMES)
        first = search.GOLD_NAMES if self.task == "search" else ()
        of_choices = choices.GOLD_NAMES if self.task == "math" and choices.of(columns) else ()
        return (*first, *_ANSWER_NAMES, *of_choices, *(() if self.own_reward else _RARER_ANSWER_NAMES))

    def _answer(self, columns: Columns, reply: Message | None) -> tuple[str | None, Any]:
        """Its column and its cell. The assistant's reply stands in where no column has one."""
        names = self._answer_names(columns)
        key, value = find(columns, names)
        if reply and not self.answer_column and self.task != "code" and not text(value):
            return _REPLY, reply["content"] or (self.own_reward and text(reply.get("tool_calls"))) or ""
        if key is None and (self.answer_column or not self.own_reward):
            require(columns, names, "task.answer_column")
        return key, value

    def _options(self, columns: Columns) -> choices.Options | None:
        return choices.of(columns) if self.task == "math" or self.own_reward else None

    def _letter(self, options: choices.Options, are_shown: bool, gold: Any, way: WayOfChoices) -> str | None:
        """Of the right option. None leaves the row as it is."""
        if are_shown and self.own_reward:
            return None
        if isinstance(named := way(), str):
            return options.named_by(gold).get(named)
        if are_shown or self.own_reward or self.trusted:
            return None
        raise named

    def _problem(
        self, messages: list[Message], columns: Columns, keys: tuple[str | None, str | None], value: Any
    ) -> Problem:
        """`keys` are the prompt's column and the answer's, and `value` is the answer's cell."""
        extra = {name: item for name, item in columns.items() if name not in keys}
        inner = golds.ground_truth(value)
        if self.task == "code":
            return Problem(messages, code.tests(inner, columns), extra=code.without_bulk(extra))
        if not self.own_reward and code.are_tests(inner):
            raise UserError(f"the answer in {keys[1]} is a program's tests.")
        if self.task == "search":
            check_unicode("answer", alternatives := search.golds(inner))
            return Problem(messages, alternatives, extra=extra)

        answer_format: Any = text(get(columns, _FORMAT)).lower() or self.answer_format
        if answer_format not in get_args(AnswerFormat):
            raise UserError(f"{_FORMAT} must be {' or '.join(get_args(AnswerFormat))}, not {answer_format[:40]!r}.")
        asked = Problem(messages, "").prompt
        answer = (
            golds.for_own_reward(inner) if self.own_reward else golds.for_built_in(keys[1], inner, asked, self.trusted)
        )
        check_unicode("answer", golds.listed(answer))
        return Problem(messages, answer, answer_format, extra)

    def _why_unwinnable(self, problem: Problem, answer_key: str | None) -> str | None:
        """Only an own reward knows what it can use, so its rows all stay."""
        if self.own_reward:
            return None
        if self.task == "code":
            return None if problem.answer else flaws.NO_TESTS
        if not (alternatives := golds.listed(problem.answer)):
            return flaws.EMPTY
        if self.task == "search":
            return flaws.PLACEHOLDER if all(map(flaws.is_cell_error, alternatives)) else None
        is_solution = answer_key == _REPLY or fold(answer_key or "") == "solution"
        found = [flaws.unwinnable(gold, problem.prompt, is_solution) for gold in alternatives]
        return found[0] if all(found) else None

    def _worded(self, problem: Problem, options: choices.Options | None, is_bare: bool, columns: Columns) -> str:
        """The user's turn with its options, with what the task adds to a bare statement, and with `instruction`."""
        content = problem.prompt
        if options:
            content += f"\n\n{options.lines()}"
        elif self.task == "code" and is_bare and isinstance(problem.answer, str) and problem.answer:
            content = code.prompt(content, columns, problem.answer, instruct=not self.instruction)
        elif self.task == "search" and is_bare and not self.instruction:
            content = search.prompt(content)
        check_unicode("prompt", [content])
        if self.instruction in content:
            return content
        return content + ("\n\n" if self.task == "code" or options else " ") + self.instruction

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
            if task == self.task and isinstance(error, golds.Structured):
                task = "YOUR_FILE.py:FUNCTION"
            if task != self.task and not self.own_reward:
                raise WrongTask(f"{row.where}: {error}", task) from None
            raise type(error)(f"{row.where}: {error}") from None


def _gold_cell(value: Any, problem: Problem) -> Any:
    """As it was stored, since trimming takes off a control character. Of a worked solution only the end counts."""
    cell = decoded(golds.ground_truth(value))
    return problem.answer if isinstance(cell, str) and cell.strip() != problem.answer else cell
