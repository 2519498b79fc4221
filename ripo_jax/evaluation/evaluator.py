"""Samples a model on the benchmarks, keeping every sample, and goes on from what an interrupted evaluation left."""

import concurrent.futures
import logging
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.sharding import Mesh
from jax.typing import DTypeLike

from ripo_jax import hardware, hosts
from ripo_jax.config import Config
from ripo_jax.errors import UserError
from ripo_jax.evaluation import figures, tables
from ripo_jax.evaluation.benchmarks import Benchmarks
from ripo_jax.evaluation.figures import Sample
from ripo_jax.evaluation.samples import Store, brief
from ripo_jax.models import backends
from ripo_jax.models.architecture import Architecture
from ripo_jax.models.transformer import Transformer
from ripo_jax.prompts import Prompt, Prompts
from ripo_jax.rollout import sizes
from ripo_jax.rollout.attempts import Attempter
from ripo_jax.rollout.sampler import Sampler
from ripo_jax.rollout.sampling import Sampling
from ripo_jax.stopwatch import Stopwatch
from ripo_jax.tasks import scores
from ripo_jax.tasks.scores import Grade
from ripo_jax.tokenizer import Tokenizer

_log = logging.getLogger(__name__)
# Samples are stored after this many times the slots. More would lose less time to the longest answers, and more work
# to an interruption.
_FILLINGS = 4


def sampler(
    config: Config,
    benchmarks: Benchmarks,
    tokenizer: Tokenizer,
    arch: Architecture,
    mesh: Mesh,
    dtype: DTypeLike,
    resident: float,
) -> Sampler:
    """One with evaluation's settings, beside `resident` bytes on each device."""
    rollout, machines, cached = config.rollout, hardware.present([*mesh.devices.flat]), config.rollout.cache_tokens
    chosen = sizes.choose(
        arch,
        machines,
        dtype,
        answers=config.eval.samples * max(sum(map(len, benchmarks.sources)), 1),
        max_tokens=benchmarks.max_tokens,
        resident=resident,
        slots=rollout.slots,
        tensor=rollout.tensor,
        cache_tokens=cached and max(cached, benchmarks.max_tokens),
    )
    sampling = Sampling(tokenizer.size, tokenizer.stop_ids, config.eval.temperature, config.eval.top_p)
    attention = backends.choose("rollout", rollout.attention, machines.chip, arch.head_dim, dtype)
    return Sampler(arch, mesh, dtype, sampling, chosen, attention)


class Evaluator:
    """It changes nothing that training uses. Every host makes the same calls."""

    def __init__(self, config: Config, benchmarks: Benchmarks, attempt: Attempter, run: epath.Path) -> None:
        self._benchmarks, self._attempt, self._store = benchmarks, attempt, Store(run)
        self._samples, self._every = config.eval.samples, config.eval.every
        self._task, self._grader = config.task, attempt.environment.grader
        # Training's steps count from 1. Every checkpoint gets the same draws, which sharpens their comparison.
        self._key = jax.random.fold_in(jax.random.key(config.seed), 0)

    def is_due(self, step: int, last: bool) -> bool:
        """During training: before the first step, every `eval.every`, and after the last."""
        return bool(self._every and self._benchmarks.sources) and (last or step % self._every == 0)

    def results(self, step: int | None = None) -> list[dict[str, Any]]:
        """The stored lines that have these benchmarks and settings, of one step or of all."""
        return [
            row
            for row in self._store.results()
            if step in (None, row["step"])
            and self._is_current(row)
            and any(
                row["file"].endswith(self._benchmarks.file(source, row["step"])) for source in self._benchmarks.sources
            )
        ]

    def missing(self, step: int) -> list[Prompts]:
        done = {row["source"] for row in self.results(step)}
        return [source for source in self._benchmarks.sources if source.name not in done]

    def evaluate(self, model: Transformer, step: int) -> list[dict[str, Any]]:
        """Completes the step's lines in `eval.jsonl`, and returns the new ones. The sources share the sampler."""
        if not self.missing(step):
            return []
        with self._store.locked(step, self._attempt.stop):
            files = {source: self._benchmarks.file(source, step) for source in self.missing(step)}
            found = {source: self._store.resume(file, self._samples) for source, file in files.items()}
            todo = [(s, prompt) for s in files for prompt in s if prompt.number >= len(found[s]) // self._samples]
            size = max(_FILLINGS * self._attempt.sampler.slots // self._samples, 1)
            for first in range(0, len(todo), size):
                _log.info("Evaluating step %d: %d problems to go.", step, len(todo) - first)
                for source, rows in self._sample(model, todo[first : first + size]).items():
                    self._store.append(files[source], rows)
                    found[source] += brief(rows)
            results = [self._result(source, step, samples) for source, samples in found.items()]
            self._store.record(results)
        _log.info("Step %d: %s.", step, ", ".join(f"{row['source']} {row['avg']:.3f}" for row in results))
        return results

    def catch_up(self) -> list[dict[str, Any]]:
        """Gives a line to each complete file of samples that has none, or one by other rules. It needs no model."""
        results, done = [], {(row["step"], row["source"]) for row in self.results()}
        for source in self._benchmarks.sources:
            name = self._benchmarks.file(source, 0).rpartition("/")[2]
            for step in (step for step in self._store.steps_with(name) if (step, source.name) not in done):
                with self._store.locked_if_free(step) as free:
                    samples = self._store.resume(self._benchmarks.file(source, step), self._samples) if free else []
                    if len(samples) == len(source) * self._samples:
                        results.append(self._result(source, step, samples))
                        self._store.record(results[-1:])
        return results

    def _is_current(self, row: dict[str, Any]) -> bool:
        if "wrong_score" in row:
            return row["pass_threshold"] == self._task.pass_threshold
        return self._task.pass_threshold is None and tables.holds_without_wrong_score(row, self._grader.reward.is_own)

    def _result(self, source: Prompts, step: int, samples: list[Sample]) -> dict[str, Any]:
        """The line for all of a source's samples. Raises a `UserError` if the reward cannot give one now."""
        file = self._benchmarks.file(source, step)
        if places := self._without_verdict(samples):
            again = hosts.on_leader(self._grade_again)(source, file, places)
            self._amend(file, samples, dict(zip(places, again, strict=True)))
            if left := self._without_verdict(samples):
                cause = next((grade.detail for grade in again if grade.detail), scores.ALL_NONE)
                raise UserError(
                    f"Step {step} has no result on {source.name}, since {len(left)} of its {len(samples)} samples "
                    f"could not be graded: {cause}\nThe samples are kept, and the same command grades them again."
                )
        grades = list(map(figures.grade_of, samples))
        wrong = self._attempt.wrong_score(grades, source[0])
        changed = {i: grade for i, grade in enumerate(grades) if grade.status in scores.WRONG and grade.reward != wrong}
        self._amend(file, samples, {i: grade._replace(reward=wrong) for i, grade in changed.items()})
        threshold = self._task.pass_threshold
        lowest_right = scores.lowest_right(scores.values(grades), self._grader.reward.is_own, threshold)
        measured = figures.of_samples(samples, self._samples, wrong, lowest_right)
        return self._benchmarks.heading(source, step) | measured | {"pass_threshold": threshold}

    def _without_verdict(self, samples: list[Sample]) -> list[int]:
        """The places of those that met an outage; or of all that the reward read, if it gave a number to none."""
        read = {i: s["status"] for i, s in enumerate(samples) if s["finished"] or not self._task.require_finished}
        all_left_out = all(sample["status"] == "left_out" for sample in samples)
        if all_left_out or self._grader.fails_throughout(list(read.values()), len(samples)):
            return list(read)
        return [i for i, status in read.items() if status == "outage"]

    def _grade_again(self, source: Prompts, file: str, places: list[int]) -> list[Grade]:
        rows = self._store.whole(file)
        grades = [self._grader.submit(rows[i]["response"], source[rows[i]["problem"]].problem) for i in places]
        while concurrent.futures.wait(grades, timeout=0.2).not_done:
            self._attempt.stop.poll()
        return [grade.result() for grade in grades]

    def _amend(self, file: str, samples: list[Sample], grades: dict[int, Grade]) -> None:
        changes = {i: grade.as_row() for i, grade in grades.items()}
        for i, change in changes.items():
            samples[i] |= change
        if changes:
            self._store.amend(file, changes)

    def _sample(self, model: Transformer, part: list[tuple[Prompts, Prompt]]) -> dict[Prompts, list[dict[str, Any]]]:
        # A sample's draws follow from its source, problem and index, whatever else is evaluated beside it.
        starts = [int(self._benchmarks.fingerprints[s.name][:7], 16) + p.number * self._samples for s, p in part]
        draws = np.add.outer(starts, np.arange(self._samples))
        prompts = [prompt for _, prompt in part]
        groups = self._attempt(model, prompts, self._samples, self._key, Stopwatch(), draws=draws, strict=False)
        rows: dict[Prompts, list[dict[str, Any]]] = {}
        for (source, prompt), group in zip(part, groups, strict=True):
            rows.setdefault(source, []).extend(
                {"problem": prompt.number, "sample": g, **self._attempt.record(prompt, attempt)}
                for g, attempt in enumerate(group)
            )
        return rows
