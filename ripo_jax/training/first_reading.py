"""Opens runs whose sources were read by the first rules.

Such a run stored only a hash of its problems as they were read then. To tell an unchanged source that is now read
better from a changed one, this reads it that way once more. Nothing here may change.
"""

import json
import re
from collections.abc import Iterator

from ripo_jax.config import Config
from ripo_jax.core.errors import UserError
from ripo_jax.core.problem import Problem
from ripo_jax.models.tokenizer import Tokenizer
from ripo_jax.storage.hub import DataSets
from ripo_jax.tasks import code_rows as code
from ripo_jax.tasks import golds, prompts, sources
from ripo_jax.tasks import search_rows as search
from ripo_jax.tasks.columns import Columns, find, get, text
from ripo_jax.tasks.row_format import RowFormat

_PROMPTS = ("prompt", "problem", "question", "query", "messages")
_ANSWERS = ("reward_model", "answer", "final_answer", "ground_truth")
_RARER_ANSWERS = ("gold", "answers", "expected_answer", "target", "solution")


def fingerprint(config: Config, tokenizer: Tokenizer, data_sets: DataSets) -> str | None:
    """Of `task.train`. None if the first rules would have refused it."""
    task = config.task
    asked = prompts.row_format(config.task)
    try:
        texts = (
            (tokenizer.template.prompt(problem.messages, task.system_prompt), problem)
            for problem in _distinct(task.train, sources.format_of(task.train, asked), data_sets)
        )
        encoded = ((tokenizer.encode_prompt(shown), problem) for shown, problem in texts)
        fitting = (pair for pair in encoded if len(pair[0]) <= config.rollout.max_prompt_tokens)
        return prompts.fingerprint(fitting, asked.own_reward)
    except (UserError, TypeError, AttributeError):
        return None


def _distinct(name: str, layout: RowFormat, data_sets: DataSets) -> Iterator[Problem]:
    seen = set()
    with sources.numbers(layout):
        for row in sources.rows(name, layout, data_sets):
            try:
                problem = _problem(row.value, layout) if sources.is_wanted(row, name, layout) else None
            except code.MalformedTests:
                continue
            if problem and (problem.answer or layout.own_reward):
                parts = [problem.messages, problem.answer, problem.answer_format, layout.own_reward and problem.extra]
                if (key := hash(json.dumps(parts, default=str))) not in seen:
                    seen.add(key)
                    yield problem


def _problem(columns: Columns, layout: RowFormat) -> Problem:
    is_code = layout.task == "code"
    instruction = layout.instruction
    usual = code.prompt_names(columns, _PROMPTS) if is_code else _PROMPTS
    prompt_key, prompt = find(columns, layout.prompt_column.split(",") if layout.prompt_column else usual)
    turns = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    messages = [{"role": get(turn, "role").strip().lower(), "content": get(turn, "content")} for turn in turns]

    names = [*search.GOLD_NAMES * (layout.task == "search"), *_ANSWERS, *_RARER_ANSWERS * (not layout.own_reward)]
    usual = code.answer_names(columns, _ANSWERS) if is_code else names
    answer_key, value = find(columns, layout.answer_column.split(",") if layout.answer_column else usual)
    value = golds.ground_truth(value)
    extra = {k: v for k, v in columns.items() if k not in (prompt_key, answer_key)}
    if is_code:
        tests = code.tests(value, columns, skywork=False)
        problem = Problem(messages, tests, extra=code.without_bulk(extra))
        if isinstance(prompt, str) and tests:
            messages[-1]["content"] = code.prompt(prompt, columns, tests, instruct=not instruction)
    elif layout.task == "search":
        problem = Problem(messages, search.golds(value), extra=extra)
        if isinstance(prompt, str) and not instruction:
            messages[-1]["content"] = search.prompt(prompt)
    else:
        answer = golds.for_own_reward(value)
        if not layout.own_reward:
            answer = _only_box(answer) if isinstance(answer, str) else list(map(_only_box, answer))
        answer_format = text(get(columns, "answer_format")).lower() or layout.answer_format
        problem = Problem(messages, answer, answer_format, extra)  # type: ignore[arg-type]
    if instruction not in messages[-1]["content"]:
        messages[-1]["content"] += ("\n\n" if is_code else " ") + instruction
    return problem


def _only_box(gold: str) -> str:
    """What is in its box, if it has just one."""
    inside = re.split(r"\\(?:boxed|fbox)\s*\{", gold.replace("−", "-"))[1:]
    depth = 1
    for brace in re.finditer(r"(?s)\\.|[{}]", inside[-1]) if inside and gold.count("\\boxed") == 1 else ():
        if not (depth := depth + {"{": 1, "}": -1}.get(brace[0], 0)):
            return inside[-1][: brace.start()].strip() or gold
    return gold
