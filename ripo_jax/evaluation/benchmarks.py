"""What an evaluation measures: its problems and settings."""

import hashlib
import json
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ripo_jax.core.errors import UserError
from ripo_jax.planning.placed_model import PlacedModel
from ripo_jax.tasks.prompts import PromptReader, Prompts
from ripo_jax.tasks.sources import GIVEN

_log = logging.getLogger(__name__)


class Benchmarks:
    """The sources that an evaluation measures, and its settings.

    No problem is dropped for its length while the model's context has room for it, or the score would change.
    """

    def __init__(
        self, names: Sequence[str], reader: PromptReader, model: PlacedModel, judged_by: Mapping[str, Any]
    ) -> None:
        """`judged_by` is `Environment.settings`."""
        config = reader.config
        context = model.arch.max_positions
        self.max_new_tokens = limit = config.eval.max_new_tokens or config.rollout.max_new_tokens
        if limit >= context:
            raise UserError(f"eval.max_new_tokens is {limit}, but the model's context is {context} tokens.")
        self.sources = [reader.read(name, context - limit) for name in names]
        self.max_tokens = limit + max((len(group.prompt) for source in self.sources for group in source), default=0)
        self.fingerprints = {source.name: source.fingerprint() for source in self.sources}
        task = config.task
        how = config.eval
        self._before: dict[str, Any] = {"samples": how.samples, "temperature": how.temperature, "top_p": how.top_p}
        self._before |= {"max_new_tokens": limit, "require_think": task.require_think}
        self._before |= {"require_finished": task.require_finished}
        self._after: dict[str, Any] = {"seed": config.seed, "dtype": config.model.dtype}
        if model.tokenizer.undeclared_stop is not None:
            self._after["end_of_turn"] = model.tokenizer.undeclared_stop
        self.settings = {**self._before, **judged_by, **self._after}  # the names of files depend on this order
        self._identity = [model.files.stamp(), task.timeout_s, task.memory_gb]
        self._revisions = reader.data_sets.revisions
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
                hint = "" if GIVEN in name + training.name else " `data` shows them."
                _log.warning("%d problems of %s are in %s too.%s", count, name, training.name, hint)
        return shared

    def file(self, source: Prompts, step: int, judged_by: Mapping[str, Any] | None = None) -> str:
        """For its samples, within the run's folder. Other settings or problems give another name."""
        settings = self.settings if judged_by is None else {**self._before, **judged_by, **self._after}
        parts = [[settings, *self._identity], source.name, self.fingerprints[source.name]]
        digest = hashlib.sha256(json.dumps(parts).encode())
        label = re.sub(r"\W+", "_", source.name.rpartition("/")[2], flags=re.ASCII)[-40:]
        return f"eval/{step}/{label}-{digest.hexdigest()[:8]}.jsonl"

    def heading(self, source: Prompts, step: int) -> dict[str, Any]:
        """The part of a line of `eval.jsonl` that says what was measured."""
        return {
            "step": step,
            "source": source.name,
            "problems": len(source),
            "dropped": source.counts["overlong"],
            "samples": self.settings["samples"],
            "fingerprint": self.fingerprints[source.name],
            "settings": self.settings,
            "file": self.file(source, step),
        } | ({"data_revisions": self._revisions} if self._revisions else {})
