"""The `data` and `grade` commands. A config brings JAX with it, so all that needs one is imported late."""

import collections
import json
import logging
import os
import statistics
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ripo_jax.core import fields
from ripo_jax.core.errors import UserError
from ripo_jax.core.problem import Problem
from ripo_jax.rewards import scores
from ripo_jax.rewards.code import cases
from ripo_jax.rewards.grading import Grader, Reward
from ripo_jax.rewards.scores import Grade
from ripo_jax.tasks import catalogue, formats, overlap, sources

if TYPE_CHECKING:
    from ripo_jax.config import Config
    from ripo_jax.models.tokenizer import Tokenizer

_log = logging.getLogger(__name__)
_SECTIONS = ("model", "task", "code", "rollout")  # those that these commands read
_SHOWN = 500  # characters of an answer, which may be megabytes of tests


def data(given: Namespace) -> None:
    config = _config(given)
    tokenizer = _tokenizer(config)
    layout = _layout(config, tokenizer)
    try:
        source = sources.load(given.source, layout)
    except sources.WrongTask as error:
        if config:
            raise
        _log.info("Reading %s as --config.task.reward=%s does.", given.source, error.task)
        layout = replace(layout, task=error.task)
        source = sources.load(given.source, layout)
    if given.json:
        _print(json.dumps(_as_row(problem)) for problem in source.problems)
    else:
        _print(_summary(given.source, source, layout.task, config, tokenizer))


def grade(given: Namespace) -> None:
    config = _config(given)
    layout = _layout(config)
    reward = Reward()
    workers = 2
    require_finished = False
    if config:
        task = config.task
        reward = config.grading
        workers = task.workers
        require_finished = task.require_finished
        if (known := catalogue.KNOWN.get(task.train)) and "task.answer_format" not in given.overrides:
            layout = replace(layout, answer_format=known.answer_format)  # for rows that name none
    rows = sources.responses(given.file, layout)
    if not rows:
        raise UserError(f"{given.file} has no rows.")

    grades: list[Grade] = []
    with Grader(reward, min(workers, len(rows))) as grader:
        grader.wait_until_ready()

        def start(response: str, problem: Problem | None, finished: bool) -> Future[Grade] | Grade:
            if problem is None:
                return Grade(0.0, "error", "its answer was too long for the run to store")
            return grader.submit(response, problem) if finished or not require_finished else Grade(0.0, "no_answer")

        for where, started in [(row[0], start(*row[1:])) for row in rows]:
            grades.append(result := started if isinstance(started, Grade) else started.result())
            if result.detail:
                _log.warning("%s: not graded: %s", where, result.detail)
        problem = next((problem for _, _, problem, _ in rows if problem), None)
        wrong = scores.wrong_score(grades, lambda: grader.score_of_nothing(problem) if problem else 0.0)
    grades = [grade._replace(reward=grade.score(wrong)) for grade in grades]
    _print(json.dumps(grade.as_row()) for grade in grades)

    statuses = collections.Counter(result.status for result in grades)
    if statuses["outage"]:
        raise UserError(f"An outage left {statuses['outage']} responses without a grade.")
    if statuses["left_out"] == len(grades):
        raise UserError(scores.ALL_NONE)
    counted = [grade.reward for grade in grades if grade.status not in scores.ABSENT]
    _log.info(
        "Mean reward %.4f over %d responses. No readable answer: %d. Time-outs: %d. Errors: %d.",
        *(statistics.fmean(counted), len(counted)),
        *(statuses["no_answer"], statuses["timeout"], statuses["error"]),
    )
    if statuses["error"] == len(grades):
        raise UserError("Grading failed on every response.")


def _config(given: Namespace) -> "Config | None":
    """Overrides alone change the defaults, and need name neither a model nor a training set."""
    if not given.config and not given.overrides:
        return None
    from ripo_jax import config, config_files

    if given.config:
        return config_files.load(given.config, given.overrides)
    sections: dict[str, dict[str, str]] = {name: {} for name in _SECTIONS}
    for key, text in given.overrides.items():
        section, _, field = key.partition(".")
        if section not in sections:
            raise UserError(f"--config.{key} has no use here without --config. Keys under {', '.join(_SECTIONS)} do.")
        sections[section][field] = text
    base = config.Config()
    return replace(
        base, **{name: fields.build(type(getattr(base, name)), sections[name], f"{name}.") for name in sections}
    )


def _tokenizer(config: "Config | None") -> "Tokenizer | None":
    if not (config and config.model.path):
        return None
    from ripo_jax.models import tokenizer
    from ripo_jax.storage import hub

    return tokenizer.Tokenizer(hub.ModelFiles(config.model.path))


def _layout(config: "Config | None", tokenizer: "Tokenizer | None" = None) -> sources.RowFormat:
    if config is None:
        return sources.RowFormat()
    from ripo_jax.tasks import prompts

    return prompts.row_format(config.task, tokenizer)


def _as_row(problem: Problem) -> dict[str, Any]:
    row = {"prompt": problem.prompt if len(problem.messages) == 1 else problem.messages, "answer": problem.answer}
    return row | ({"chat_template_kwargs": problem.template_arguments} if problem.template_arguments else {})


def _summary(
    name: str, source: sources.Source, task: str, config: "Config | None", tokenizer: "Tokenizer | None"
) -> Iterator[str]:
    problems = source.problems
    first = problems[0]
    text = problems[0].prompt
    copies = collections.Counter(json.dumps(problem.messages) for problem in problems)
    yield f"Source:          {name}"
    yield f"Rows:            {source.rows}"
    if source.skipped:
        yield f"Other rows:      {source.skipped}, skipped: of another task or set"
    yield f"Duplicates:      {source.duplicates}, merged"
    yield f"{'No usable tests:' if task == 'code' else 'No answer:':17}{source.unanswered}, dropped"
    yield from _tallies(source.dropped)
    yield f"Problems:        {len(problems)}"
    if source.doubtful:
        yield f"Doubtful:        {sum(tally.count for tally in source.doubtful.values())}, kept"
        yield from _tallies(source.doubtful)
    yield f"Same prompt:     {len(problems) - len(copies)}, kept: each repeats a prompt, but differs in what is graded"
    if task == "code":
        counts = [len(cases.parse(str(problem.answer))) for problem in problems]
        yield f"Tests:           median {statistics.median(counts):g}, most {max(counts)}"
    elif task not in ("search", "countdown"):
        yield f"Answer format:   {', '.join(dict.fromkeys(problem.answer_format for problem in problems))}"
    yield f"Other columns:   {', '.join(first.extra) or 'none'}"

    system_prompt = config.task.system_prompt if config else "default"
    heading = "First prompt (with --config, as the model will see it):"
    if config and tokenizer:
        from ripo_jax.tasks import prompts

        limit = config.rollout.max_prompt_tokens
        fitting = prompts.Prompts(name, tokenizer, config, limit, source)
        lengths = [len(prompt.tokens) for prompt in fitting]
        shown = next(iter(fitting))
        first = shown.problem
        text = shown.text
        heading = "First prompt, as the model will see it:"
        yield f"Overlong:        {fitting.counts['overlong']} over {limit} tokens, dropped, which leaves {len(fitting)}"
        yield f"Prompt tokens:   median {statistics.median(lengths):g}, longest {max(lengths)}"
    elif task == "math" and (warning := formats.mismatch(name, problems, system_prompt)):
        _log.warning(warning)
    if config:
        yield from _overlaps(name, problems, config)
    answer = first.answer if isinstance(first.answer, str) else "  or  ".join(first.answer)
    if len(answer) > _SHOWN:
        answer = f"{answer[:_SHOWN]}... ({len(answer):,} characters)"
    yield f"\n{heading}\n{text}\n\nIts answer: {answer}"


def _tallies(by_reason: dict[str, sources.Tally]) -> Iterator[str]:
    for reason, tally in by_reason.items():
        yield f"  {tally.count} with {reason}"
        yield from (f"    {example}" for example in tally.examples)


def _overlaps(name: str, problems: list[Problem], config: "Config") -> Iterator[str]:
    task = config.task
    for other in dict.fromkeys([task.train, *task.eval_sources]):
        if other in ("", name):
            continue
        try:
            theirs = sources.load(other, _layout(config)).problems
        except UserError as error:
            yield f"Also in {other}: unknown. {str(error).splitlines()[0]}"
            continue
        found = overlap.shared(problems, theirs, task.instruction)
        yield f"Also in {other}: {len(found)}"
        yield from (f"  {' '.join(problems[i].prompt.split())[:300]}" for i in found[:3])


def _print(lines: Iterable[str]) -> None:
    try:
        for line in lines:
            print(line, flush=True)
    except BrokenPipeError:  # the reader, such as `head`, has all it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(0)
