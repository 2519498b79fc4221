"""A bounded sample of the logged groups, for the page's browser."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ripo_jax.reporting.experiments import shown
from ripo_jax.reporting.runs import Row, Run
from ripo_jax.rewards import scores

MOST_GROUPS = 120
MOST_GROUPS_OF_A_RUN = 60
MOST_STEPS = 12
MOST_ANSWERS = 16
MOST_CHARACTERS = 4_000_000
LONGEST_TEXT = 8000
_REMARKS = {
    "no_answer": "no readable answer",
    "timeout": "grading timed out",
    "error": "grading failed",
    "outage": "the reward met an outage",
}


class Excerpt(NamedTuple):
    """A text, or its two ends: the final answer is at the end."""

    start: str
    left_out: int
    end: str


@dataclasses.dataclass(frozen=True)
class Answer:
    text: Excerpt
    right: bool  # where that is not defined: above the lowest reward of its group
    absent: bool
    remarks: list[str]


@dataclasses.dataclass(frozen=True)
class Group:
    run: Run
    step: int
    preview: str  # the prompt from where it leaves the chat template
    prompt: Excerpt
    gold: Excerpt
    right: int
    size: int
    kept: bool
    answers: list[Answer]  # right ones first; of a large group, only some


@dataclasses.dataclass(frozen=True)
class Sample:
    groups: list[Group]
    steps_shown: int
    steps_logged: int


def sample(runs: Sequence[Run]) -> Sample:
    """The first groups of evenly spaced steps. A step's groups are logged in random order, so none is favoured."""
    logged = {run: steps for run in runs if (steps := run.logged_steps)}
    quota = min(MOST_GROUPS_OF_A_RUN, max(1, MOST_GROUPS // max(len(logged), 1)))
    characters = MOST_CHARACTERS // (quota * max(len(logged), 1))
    groups = []
    for run, steps in logged.items():
        places = np.linspace(len(steps) - 1, 0, min(len(steps), MOST_STEPS, quota)).round().astype(int)
        chosen = [(steps[i], rows) for i in places for rows in _read(run, steps[i])[: quota // len(places)]]
        preamble = _preamble({rows[0]["prompt"] for _, rows in chosen})
        groups += [_group(run, step, rows, preamble, characters) for step, rows in chosen]
    return Sample(groups, len({(group.run, group.step) for group in groups}), sum(map(len, logged.values())))


def _read(run: Run, step: int) -> list[list[Row]]:
    groups: dict[int, list[Row]] = {}
    for row in run.rollouts(step):
        groups.setdefault(row["group"], []).append(row)
    return list(groups.values())


def _preamble(prompts: set[str]) -> int:
    """The length of the whole lines and special tokens that all of these begin with."""
    same = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*prompts, strict=False))
    start = "".join(column[0] for column in same) if len(prompts) > 1 else ""
    return max(start.rfind("\n"), start.rfind(">")) + 1


def _group(run: Run, step: int, rows: list[Row], preamble: int, characters: int) -> Group:
    marked = list(zip(rows, _are_right(rows, run.lowest_right), strict=True))
    right, wrong = ([pair for pair in marked if pair[1] == kind] for kind in (True, False))
    shown_right = right[: max(MOST_ANSWERS // 2, MOST_ANSWERS - len(wrong))]
    chosen = shown_right + wrong[: MOST_ANSWERS - len(shown_right)]
    limit = min(LONGEST_TEXT, characters // (len(chosen) + 2))
    answers = [
        Answer(_excerpt(row.get("transcript") or row["response"], limit), good, row["reward"] is None, _remarks(row))
        for row, good in chosen
    ]
    prompt = _excerpt(rows[0]["prompt"], limit)
    gold = _excerpt(shown(rows[0].get("answer")), limit)
    preview = rows[0]["prompt"][preamble : preamble + 200]
    return Group(run, step, preview, prompt, gold, len(right), len(rows), rows[0].get("kept", True), answers)


def _are_right(rows: list[Row], lowest_right: float | None) -> list[bool]:
    rewards = [row["reward"] for row in rows]
    if lowest_right is None:
        lowest = min((reward for reward in rewards if reward is not None), default=0)
        return [reward is not None and reward > lowest for reward in rewards]
    grades = [scores.Grade(row["reward"], row.get("status", "graded")) for row in rows]
    return [grade.reward is not None and scores.is_right(grade, lowest_right) for grade in grades]


def _remarks(row: Row) -> list[str]:
    remarks = [
        "no reward" if row["reward"] is None else f"reward {row['reward']:.4g}",
        f"{row['length']:,} token{'s' * (row['length'] != 1)}" if "length" in row else "",
        "" if row.get("finished", True) else "cut off by the limit",
        _REMARKS.get(row.get("status", ""), ""),
    ]
    return [remark for remark in remarks if remark]


def _excerpt(text: str, limit: int) -> Excerpt:
    if len(text) <= limit:
        return Excerpt(text, 0, "")
    half = math.ceil(limit / 2)
    return Excerpt(text[: limit - half], len(text) - limit, text[len(text) - half :])
