"""Compares the answer format that prompts ask for with the one that is graded."""

import collections
import re
from collections.abc import Sequence

from ripo_jax.core.problem import AnswerFormat, Problem

_REQUESTS: dict[AnswerFormat, re.Pattern[str]] = {
    "boxed": re.compile(
        r"(?i)\\boxed|\banswers? (?:in|inside|within) (?:a|the) box|\bbox (?:your|the) (?:final )?answer"
    ),
    "answer_line": re.compile(
        r"""(?i)(?:\b(?:form|format|line|after|with|as|write|starting)\b[ :]{1,3}|["'`“*])(?:final )?answer:"""
    ),
    "last_number": re.compile(r"(?i)\b(?:only|just) (?:the|a) (?:final )?number\b(?! of)|\bnumber only\b|####"),
}


def mismatch(name: str, problems: Sequence[Problem], system_prompt: str = "default") -> str | None:
    """A warning if some prompts ask for another format than is graded, or if most ask for none and one is needed."""
    others: collections.Counter[tuple[str, str]] = collections.Counter()
    silent: collections.Counter[str] = collections.Counter()
    for problem in problems:
        turns = [m["content"] or "" for m in problem.messages if m["role"] != "system" or system_prompt == "default"]
        text = "\n".join([system_prompt, *turns])
        if _REQUESTS[problem.answer_format].search(text):
            continue
        if asked := next((kind for kind, request in _REQUESTS.items() if request.search(text)), None):
            others[asked, problem.answer_format] += 1
        elif problem.answer_format != "last_number":
            silent[problem.answer_format] += 1
    if silent.total() > len(problems) / 2:
        return (
            f"Warning: {silent.total()} of {len(problems)} prompts of {name} seem to ask for no answer format, but "
            f"{silent.most_common(1)[0][0]} is graded. task.instruction adds a sentence that asks for it."
        )
    if others:
        (wanted, graded), count = others.most_common(1)[0]
        return (
            f"Warning: {count} of {len(problems)} prompts of {name} ask for the answer format {wanted}, but {graded} "
            f"is graded, so right answers may score 0. Set task.answer_format={wanted}, or an answer_format column."
        )
    return None
