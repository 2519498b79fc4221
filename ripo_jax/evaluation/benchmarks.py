"""What an evaluation measures: its problems and settings, and the figures that its samples give."""

import collections
import hashlib
import json
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ripo_jax.config import Config
from ripo_jax.errors import UserError
from ripo_jax.evaluation import statistics
from ripo_jax.prompts import Prompts
from ripo_jax.tokenizer import Tokenizer

_log = logging.getLogger(__name__)


class Benchmarks:
    """No problem is dropped for its length while the model's context has room for it, or the score would change."""

    def __init__(
        self, config: Config, tokenizer: Tokenizer, context: int, model: str | None, judged_by: Mapping[str, Any]
    ) -> None:
        """`model` tells these weights from others at the same path. `judged_by` is `Environment.settings`."""
        self.max_new_tokens = limit = config.eval.max_new_tokens or config.rollout.max_new_tokens
        if limit >= context:
            raise UserError(f"eval.max_new_tokens is {limit}, but the model's context is {context} tokens.")
        self.sources = [Prompts(name, tokenizer, config, context - limit) for name in config.task.eval_sources]
        self.max_tokens = limit + max((len(prompt.tokens) for source in self.sources for prompt in source), default=0)
        self.fingerprints = {source.name: source.fingerprint() for source in self.sources}
        task, how = config.task, config.eval
        self.settings: dict[str, Any] = {"samples": how.samples, "temperature": how.temperature, "top_p": how.top_p}
        self.settings |= {"max_new_tokens": limit, "require_think": task.require_think}
        self.settings |= {"require_finished": task.require_finished, **judged_by}
        self.settings |= {"seed": config.seed, "dtype": config.model.dtype}
        self._identity = [self.settings, model, task.timeout_s, task.memory_gb]
        for source in self.sources:
            if dropped := source.counts["overlong"]:
                _log.warning(
                    "%s loses %d problems, which leave no room for %d new tokens.", source.name, dropped, limit
                )
        if how.temperature == 0 and how.samples > 1:
            _log.warning("eval.temperature is 0, so all %d samples of a problem will be the same.", how.samples)

    def report_overlap(self, training: Prompts) -> dict[str, int]:
        shared = {source.name: len(source.shared_with(training)) for source in self.sources}
        for name, count in shared.items():
            if count:
                _log.warning("%d problems of %s are in %s too. `data` shows them.", count, name, training.name)
        return shared

    def file(self, source: Prompts, step: int) -> str:
        """For its samples, within the run's folder. Other settings or problems give another name."""
        digest = hashlib.sha256(json.dumps([self._identity, source.name, self.fingerprints[source.name]]).encode())
        label = re.sub(r"\W+", "_", source.name.rpartition("/")[2], flags=re.ASCII)[-40:]
        return f"eval/{step}/{label}-{digest.hexdigest()[:8]}.jsonl"

    def result(self, source: Prompts, step: int, samples: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """A line of `eval.jsonl`, for samples in the order of their problems. Any reward above 0 is a pass."""
        rewards = np.reshape([sample["reward"] for sample in samples], (len(source), -1))
        scores, count = rewards.mean(axis=1), rewards.shape[1]
        passes = {
            str(k): statistics.pass_at(k, (rewards > 0).sum(axis=1), count) for k in statistics.reported_ks(count)
        }
        lengths = [sample["length"] for sample in samples]
        statuses = collections.Counter(sample["status"] for sample in samples)
        return {
            "step": step,
            "source": source.name,
            "problems": len(source),
            "dropped": source.counts["overlong"],
            "samples": count,
            "avg": float(scores.mean()),
            "avg_interval": list(statistics.interval(scores)),
            "pass_at": {k: float(values.mean()) for k, values in passes.items()},
            "pass_at_interval": {k: list(statistics.interval(values)) for k, values in passes.items()},
            "length_mean": sum(lengths) / len(samples),
            "length_min": min(lengths),
            "length_max": max(lengths),
            "truncated_share": sum(not sample["finished"] for sample in samples) / len(samples),
            "no_answer_share": statuses["no_answer"] / len(samples),
            "grading_timeouts": statuses["timeout"],
            "grading_errors": statuses["error"],
            "scores": scores.tolist(),
            "fingerprint": self.fingerprints[source.name],
            "settings": self.settings,
            "file": self.file(source, step),
        }
