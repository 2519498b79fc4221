"""A run's folder: its record in `config.json`, its metrics and its answers. The first host alone writes them."""

import dataclasses
import datetime
import importlib.metadata
import json
import logging
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from etils import epath

from ripo_jax import config as configs
from ripo_jax import hosts, locks, storage
from ripo_jax.errors import UserError

_log = logging.getLogger(__name__)
FORMAT_VERSION = 1
_FIXED_FACTS = {
    "data_fingerprint": "The problems of task.train, or their tokens, have",
    "objective_source": "The objective's file, whose text is in config.json, has",
}
_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "tokenizers", "math-verify")


def read_record(run: epath.Path) -> dict[str, Any]:
    file = run / "config.json"
    with storage.explained(run):
        if not file.exists():
            raise UserError(f"{run} is not the folder of a run: it has no config.json.")
        data = file.read_bytes()
    try:
        record = json.loads(data)
        newer = record["format_version"] > FORMAT_VERSION and record["config"]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file} is not the record of a run. Choose another folder.") from error
    if newer:
        raise UserError(f"{run} was written by a newer ripo_jax. Upgrade to open it.")
    return record


def read_rows(file: epath.Path) -> list[dict[str, Any]]:
    """A last line that a kill cut short is left out."""
    return [json.loads(line) for line in file.read_bytes().split(b"\n")[:-1] if line.strip()] if file.exists() else []


class RunFolder:
    """Creating one only reads. Entering it makes the folder, and locks it against a second run."""

    def __init__(self, path: str | os.PathLike[str], config: configs.Config) -> None:
        self.path = storage.path(path)
        self._config = config
        self._lock: locks.FileLock | locks.Lease | None = None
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
        if changes := configs.differences(configs.check(record["config"]), self._config):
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
            _log.warning("The file of task.reward has changed. The run goes on with the new one.")

    def begin(self, step: int, facts: Mapping[str, Any], inherited: Sequence[dict[str, Any]] = ()) -> None:
        """Writes the record, and makes way for the steps after `step`. A branch inherits the metrics up to there."""
        self._prepare(step, facts, inherited)
        if not all(hosts.gather(lambda: "config.json" in storage.names(self.path))):
            raise UserError(f"Not every host sees {self.path}. Give --workdir a gs:// path or a shared file system.")

    @hosts.on_leader
    def _prepare(self, step: int, facts: Mapping[str, Any], inherited: Sequence[dict[str, Any]]) -> None:
        record = {
            "format_version": FORMAT_VERSION,
            "config": dataclasses.asdict(self._config),
            "versions": {name: importlib.metadata.version(name) for name in _PACKAGES},
            "milestones": self.milestones,
            **facts,
        }
        storage.replace(self.path / "config.json", json.dumps(record, indent=2) + "\n")
        (self.path / "rollouts").mkdir(exist_ok=True)
        rows = read_rows(self.path / "metrics.jsonl") or inherited
        if later := [row for row in rows if row["step"] > step]:
            aside = self.path / "superseded" / datetime.datetime.now(datetime.UTC).strftime("%Y%m%dT%H%M%S.%f")
            aside.mkdir(parents=True, exist_ok=True)
            storage.replace(aside / "metrics.jsonl", _lines(later))
            for row in later:
                if (file := self.path / "rollouts" / f"{row['step']}.jsonl").exists():
                    file.replace(aside / file.name)
            _log.info("%d logged steps have no checkpoint and will run again. Their logs are in %s.", len(later), aside)
        storage.replace(self.path / "metrics.jsonl", _lines(row for row in rows if row["step"] <= step))

    @hosts.on_leader
    def log(self, metrics: Mapping[str, Any], rollouts: list[dict[str, Any]]) -> None:
        with storage.explained(self.path):
            self._confirm()
            if rollouts:
                storage.replace(self.path / "rollouts" / f"{metrics['step']}.jsonl", _lines(rollouts))
            storage.append(self.path / "metrics.jsonl", _lines([metrics]))

    @hosts.on_leader
    def metrics(self) -> list[dict[str, Any]]:
        """A row per step."""
        return read_rows(self.path / "metrics.jsonl")

    @hosts.on_leader
    def confirm(self) -> None:
        """Raises if another run has taken the folder over."""
        self._confirm()

    def _confirm(self) -> None:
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
        if self._lock:
            self._lock.release()


def _lines(rows: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(_finite(row), ensure_ascii=False) + "\n" for row in rows)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
