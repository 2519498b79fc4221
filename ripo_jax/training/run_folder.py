"""A run's folder: its record in `config.json`, its metrics and its answers. The first host alone writes them."""

import dataclasses
import datetime
import importlib.metadata
import json
import logging
import os
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, Self

from ripo_jax import config as configs
from ripo_jax import hosts, locks, storage
from ripo_jax.errors import UserError
from ripo_jax.records import FORMAT_VERSION, as_lines, read_record, read_rows
from ripo_jax.reporting import trackers
from ripo_jax.training.branching import Parent
from ripo_jax.version import __version__

_log = logging.getLogger(__name__)
VISIBLE_WITHIN_SECONDS = 70  # NFS remembers for up to a minute that a folder did not exist
_FIXED_FACTS = {
    "data_fingerprint": "The problems of task.train, or their tokens, have",
    "objective_source": "The objective's file, whose text is in config.json, has",
}
_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "tokenizers", "math-verify")


class RunFolder:
    """Creating one only reads. Entering it makes the folder, and locks it against a second run."""

    def __init__(self, path: str | os.PathLike[str], config: configs.Config) -> None:
        self.path = storage.path(path)
        self._config = config
        self._lock: locks.FileLock | locks.Lease | None = None
        self._trackers: trackers.Trackers | None = None
        self.record = self._earlier_record()

    @hosts.on_leader
    def _earlier_record(self) -> dict[str, Any]:
        """What an earlier run of this experiment left here. Empty if it saved nothing to go on from."""
        with storage.explained(self.path):
            has_record = (self.path / "config.json").exists()
            has_results = read_rows(self.path / "metrics.jsonl") or storage.names(self.path / "checkpoints")
        if has_results and not has_record:
            raise UserError(f"{self.path} has metrics or checkpoints, but no config.json. Choose another --workdir.")
        record = read_record(self.path) if has_record else {}
        if not has_results:
            return {}
        if changes := configs.differences(configs.stored(record["config"]), self._config):
            raise UserError(
                f"{self.path} holds another experiment: {'; '.join(changes.values())}.\n"
                f"Restore those keys to resume it, or branch it with --workdir=NEW --from={self.path}:STEP."
            )
        return record

    @property
    def milestones(self) -> list[int]:
        """Every `checkpoint.keep_every` that this run has had, so that a resume without the key deletes none."""
        return sorted({*self.record.get("milestones", ()), self._config.checkpoint.keep_every} - {0})

    def check(self, facts: Mapping[str, Any]) -> None:
        """Compares what the config points to with what it pointed to when the run began."""
        for fact, what in _FIXED_FACTS.items():
            if self.record and self.record[fact] != facts[fact]:
                raise UserError(
                    f"{what} changed since the run in {self.path} began.\n"
                    f"Undo that to resume it, or branch it with --workdir=NEW --from={self.path}:STEP."
                )
        if self.record and self.record["reward_source"] != facts["reward_source"]:
            _log.warning("The file of task.reward has changed. Finished steps stand, and later ones use the new one.")
        if self.record and self.record.get("tool_fingerprint") != facts["tool_fingerprint"]:
            _log.warning("The tool's file or corpus has changed. Finished steps stand, and later ones use the new one.")

    def begin(self, step: int, facts: Mapping[str, Any], parent: Parent | None = None) -> None:
        """Writes the record, and makes way for the steps after `step`. A branch inherits the results up to there."""
        self._prepare(step, facts, parent)
        if not all(hosts.gather(self._is_visible)):
            raise UserError(f"Not every host sees {self.path}. Give --workdir a gs:// path or a shared file system.")

    def _is_visible(self) -> bool:
        deadline = time.monotonic() + VISIBLE_WITHIN_SECONDS
        while not (visible := "config.json" in storage.names(self.path)) and time.monotonic() < deadline:
            time.sleep(1)
        return visible

    @hosts.on_leader
    def _prepare(self, step: int, facts: Mapping[str, Any], parent: Parent | None) -> None:
        record = {
            "format_version": FORMAT_VERSION,
            "id": self.record.get("id") or uuid.uuid4().hex,
            "config": dataclasses.asdict(self._config),
            "versions": {"ripo-jax": __version__} | {name: importlib.metadata.version(name) for name in _PACKAGES},
            "milestones": self.milestones,
            **facts,
        }
        with storage.explained(self.path):
            # A folder with no steps may be taken by another model, for which an evaluation of step 0 does not hold.
            earlier = read_record(self.path) if (self.path / "config.json").exists() else record
            same_model = earlier.get("model_location") == record["model_location"]
            self._supersede(step if self.record or (same_model and not parent) else -1)
            storage.replace(self.path / "config.json", json.dumps(record, indent=2) + "\n")
            (self.path / "rollouts").mkdir(exist_ok=True)
            if parent:
                storage.replace(self.path / "eval.jsonl", as_lines(parent.evaluations))
                storage.replace(self.path / "metrics.jsonl", as_lines(parent.metrics))
            project = self._config.log.wandb_project
            self._trackers = trackers.Trackers(self.path, step, project, record["id"], self._config.flat())

    def _supersede(self, step: int) -> None:
        """Moves aside all that was logged after `step`."""
        aside = self.path / "superseded" / datetime.datetime.now(datetime.UTC).strftime("%Y%m%dT%H%M%S.%f")
        files = [(f"rollouts/{name}", name.removesuffix(".jsonl")) for name in storage.names(self.path / "rollouts")]
        for folder in storage.names(self.path / "eval"):
            files += [(f"eval/{folder}/{name}", folder) for name in storage.names(self.path / "eval" / folder)]
        for name in (name for name, of in files if of.isdecimal() and int(of) > step and name.endswith(".jsonl")):
            (aside / name).parent.mkdir(parents=True, exist_ok=True)
            storage.move(self.path / name, aside / name)
        for name in ("eval.jsonl", "metrics.jsonl"):
            rows = read_rows(self.path / name)
            if later := [row for row in rows if row["step"] > step]:
                aside.mkdir(parents=True, exist_ok=True)
                storage.replace(aside / name, as_lines(later))
                _log.info("%d lines of %s have no checkpoint. They are now in %s.", len(later), name, aside)
            if name == "metrics.jsonl" or later:  # `eval` may be adding to the other just now
                storage.replace(self.path / name, as_lines(row for row in rows if row["step"] <= step))

    @hosts.on_leader
    def log(self, metrics: Mapping[str, Any], rollouts: list[dict[str, Any]]) -> None:
        with storage.explained(self.path):
            self.confirm()
            if rollouts:
                storage.replace(self.path / "rollouts" / f"{metrics['step']}.jsonl", as_lines(rollouts))
            storage.append(self.path / "metrics.jsonl", as_lines([metrics]).encode())
            self._track(metrics["step"], trackers.of_step(metrics))

    @hosts.on_leader
    def log_evaluation(self, step: int, rows: Sequence[Mapping[str, Any]]) -> None:
        with storage.explained(self.path):
            self._track(step, trackers.of_evaluation(rows))

    def _track(self, step: int, scalars: Mapping[str, float]) -> None:
        if self._trackers and scalars:
            self._trackers.log(step, scalars)

    @hosts.on_leader
    def write_report(self) -> None:
        from ripo_jax.reporting import report  # slow to import

        report.write([self.path], self.path / "report.html")

    @hosts.on_leader
    def metrics(self) -> list[dict[str, Any]]:
        """A row per step."""
        return read_rows(self.path / "metrics.jsonl")

    def confirm(self) -> None:
        """Raises, on the first host, if another run has taken the folder over."""
        if self._lock:
            self._lock.confirm()

    @hosts.on_leader
    def _acquire(self) -> None:
        self._lock = locks.acquire(self.path)

    def __enter__(self) -> Self:
        self._acquire()
        try:
            self.record = self._earlier_record()  # another run may have come and gone since
        except UserError:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._trackers:
            self._trackers.close()
        if self._lock:
            self._lock.release()
