"""Samples answers to problems and grades them, for training and for evaluation. Each host does its share."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ripo_jax.cluster import hosts
from ripo_jax.core.episodes import Answer
from ripo_jax.core.errors import UserError
from ripo_jax.core.stopping import Stop
from ripo_jax.core.stopwatch import Stopwatch
from ripo_jax.environments.environment import Environment
from ripo_jax.models.tokenizer import Tokenizer
from ripo_jax.models.transformer import Transformer
from ripo_jax.rewards.scores import Grade
from ripo_jax.rollout.relay import ThroughLeader
from ripo_jax.rollout.turns import OneTurn, WithTool
from ripo_jax.sampler import drafts
from ripo_jax.sampler.drafts import Draft
from ripo_jax.sampler.sampler import Sampler
from ripo_jax.tasks.prompts import Prompt

_log = logging.getLogger(__name__)
_LONGEST_KEPT = 20_000  # characters of a gold answer or another column; a program's tests can run to millions
Enough = Callable[[np.ndarray], bool]  # from which groups are complete, whether sampling may stop


class Attempt(NamedTuple):
    answer: Answer
    grade: Grade
    ended: bool = True  # if not, it goes on in a later call, and has no grade yet


@dataclasses.dataclass(frozen=True)
class Attempter:
    sampler: Sampler
    tokenizer: Tokenizer
    environment: Environment
    stop: Stop
    max_new_tokens: int
    _warned: set[str] = dataclasses.field(default_factory=set)  # of these kinds of failed call

    def __call__(
        self,
        model: Transformer,
        prompts: Sequence[Prompt],
        size: int,
        key: jax.Array,
        watch: Stopwatch,
        *,
        draws: np.ndarray | None = None,
        strict: bool = True,
        begun: Sequence[Sequence[Attempt]] = (),
        enough: Enough | None = None,
    ) -> list[list[Attempt]]:
        """`size` attempts at each prompt, the same on every host. `draws` is as in `drafts.blank`.

        If `strict`, a reward that fails on all of them is an error. The first prompts' attempts go on from `begun`.
        Without `enough`, all attempts end.
        """
        hosts.gather(self.stop.poll)
        earlier = {q * size + g: attempt for q, group in enumerate(begun) for g, attempt in enumerate(group)}
        done = {number: attempt for number, attempt in earlier.items() if attempt.ended}
        tokens = [prompt.tokens.tolist() for prompt in prompts]
        lists = drafts.blank(tokens, size, self.max_new_tokens, self.sampler.sizes.slots, draws)
        lists = list(filter(None, ([draft for draft in group if draft.number not in done] for group in lists)))
        lists = lists[hosts.share()]
        for draft in itertools.chain(*lists):
            if draft.number in earlier:
                draft.continue_from(earlier[draft.number].answer)

        def own_share() -> dict[int, Attempt]:
            turns = self._turns(prompts, size)
            stream = self.sampler.stream(model, lists, key, turns)
            tally = np.isin(np.arange(len(prompts) * size), list(done)).reshape(-1, size)
            with watch("rollout"), contextlib.closing(stream):
                grades = self._submit(_until(enough, stream, tally, turns) if enough else stream, prompts, size)
            with watch("grading"):
                while any(hosts.gather(lambda: bool(concurrent.futures.wait(grades.values(), timeout=0.2).not_done))):
                    self.stop.poll()
            self._warn_of(turns.failures)
            own = {d.number: Attempt(d.answer(), Grade(0.0, "no_answer"), False) for d in itertools.chain(*lists)}
            return own | {n: Attempt(own[n].answer, grade.result()) for n, grade in grades.items()}

        new = dict(collections.ChainMap(*hosts.gather(own_share)))
        graded = [attempt.grade for attempt in new.values() if attempt.ended and self._is_graded(attempt.answer)]
        if strict and self.environment.grader.fails_throughout([grade.status for grade in graded], len(prompts) * size):
            first = next(grade.detail for grade in graded if grade.detail)
            raise UserError(f"task.reward failed on every answer that it was given. The first failure: {first}")
        _report_failures(graded)
        found = new | done
        return [[found[q * size + g] for g in range(size)] for q in range(len(prompts))]

    def score_of_nothing(self, prompt: Prompt) -> float | None:
        """The first host's, for `scores.wrong_score`."""
        return hosts.on_leader(self.environment.grader.score_of_nothing)(prompt.problem)

    def response(self, answer: Answer) -> str:
        """What the reward reads: all that the model wrote, and nothing that a tool did."""
        return self.tokenizer.response(answer.tokens[answer.sampled].tolist())

    def record(self, prompt: Prompt, attempt: Attempt) -> dict[str, Any]:
        """A row for people to read, and for `grade`."""
        answer = attempt.answer
        problem = prompt.problem
        row = {"prompt": prompt.text, "response": self.response(answer)}
        row |= {"transcript": self.tokenizer.decode(answer.tokens.tolist())} if answer.turns else {}
        return row | {
            "answer": problem.answer if _is_short(problem.answer) else None,
            "answer_format": problem.answer_format,
            "extra": {key: value for key, value in problem.extra.items() if _is_short(value)},
            **attempt.grade.as_row(),
            "length": int(answer.sampled.sum()),
            "finished": answer.finished,
        }

    def _turns(self, prompts: Sequence[Prompt], size: int) -> OneTurn:
        if not (tool := self.environment.tool):
            return OneTurn(self.tokenizer.stop_ids)
        limits = self.environment.config.tool
        kind = ThroughLeader if self.environment.tool_on_leader else WithTool
        return kind(tool, limits, self.tokenizer, lambda draft: prompts[draft.number // size].problem)

    def _warn_of(self, failures: list[str]) -> None:
        for failure in failures:
            if (kind := failure.partition(":")[0]) not in self._warned:
                self._warned.add(kind)
                _log.warning("A call of the tool failed: %s. tool_errors counts such calls.", failure[:300])

    def _is_graded(self, answer: Answer) -> bool:
        return answer.finished or not self.environment.config.task.require_finished

    def _submit(
        self, stream: Iterator[list[Draft]], prompts: Sequence[Prompt], size: int
    ) -> dict[int, concurrent.futures.Future[Grade]]:
        """Each answer goes to this host's graders as it ends, while the others are still being decoded."""
        ungraded: concurrent.futures.Future[Grade] = concurrent.futures.Future()
        ungraded.set_result(Grade(0.0, "no_answer"))
        grades = {}
        grader = self.environment.grader
        for ended in stream:
            self.stop.poll()
            for draft in ended:
                answer = draft.answer()
                problem = prompts[draft.number // size].problem
                graded = self._is_graded(answer)
                grades[draft.number] = grader.submit(self.response(answer), problem) if graded else ungraded
        return grades


def _is_short(value: Any) -> bool:
    return len(str(value)) <= _LONGEST_KEPT


def _until(enough: Enough, stream: Iterator[list[Draft]], tally: np.ndarray, turns: OneTurn) -> Iterator[list[Draft]]:
    """Cuts all hosts' streams at the same dispatch. Calls under way get their replies, so no answer is left parked."""
    while not enough(np.all(tally, axis=1)):
        yield (ended := next(stream))
        for numbers in hosts.gather(lambda: [draft.number for draft in ended]):
            tally.flat[numbers] = True
    while any(hosts.gather(lambda: bool(turns.pending))):
        yield [draft for draft, status in turns.replies(wait=True) if status == "ended"]


def _report_failures(grades: list[Grade]) -> None:
    if failed := [grade.detail for grade in grades if grade.status in ("error", "timeout")]:
        _log.warning("Grading failed on %d answers, which count as wrong. The first: %s", len(failed), failed[0])
    if lost := [grade.detail for grade in grades if grade.status == "outage"]:
        _log.warning("An outage left %d answers without a grade. The first: %s", len(lost), lost[0])
