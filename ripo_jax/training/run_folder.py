"""A run's folder: its record in `config.json`, its metrics and its answers."""

import dataclasses
import datetime
import importlib.metadata
import json
import logging
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import filelock

from ripo_jax import config as configs
from ripo_jax.errors import UserError

_log = logging.getLogger(__name__)
FORMAT_VERSION = 1
_FIXED_FACTS = {
    "data_fingerprint": "The problems of task.train, or their tokens, have",
    "objective_source": "The objective's file, whose text is in config.json, has",
}
_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "tokenizers", "math-verify")


class RunFolder:
    """Creating one only reads. Entering it makes the folder, and locks it against a second run."""

    def __init__(self, path: str | Path, config: configs.Config) -> None:
        if "://" in str(path):
            raise UserError(f"--workdir is {path}, but must be a local folder.")
        self.path = Path(path).expanduser().resolve()
        self._config = config
        self._lock = filelock.FileLock(self.path / ".lock", blocking=False)
        self.record = self._read_record()

    def _read_record(self) -> dict[str, Any]:
        """What an earlier run of this experiment left here. Empty if it saved nothing to go on from."""
        file = self.path / "config.json"
        if not file.is_file():
            if self._has_results():
                raise UserError(
                    f"{self.path} has metrics or checkpoints, but no config.json. Choose another --workdir."
                )
            return {}
        try:
            record = json.loads(file.read_bytes())
            version, stored = record["format_version"], record["config"]
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{file} is not the record of a run. Choose another --workdir.") from error
        if version > FORMAT_VERSION:
            raise UserError(f"{self.path} was written by a newer ripo_jax. Upgrade to open it.")
        if not self._has_results():
            return {}
        before, now = configs.experiment(configs.check(stored)), configs.experiment(self._config)
        changes = [
            f"{key} was {before[key]!r}, now {now[key]!r}" for key in now if before.get(key, now[key]) != now[key]
        ]
        if changes:
            raise UserError(
                f"{self.path} holds another experiment: {'; '.join(changes)}.\n"
                "Restore those keys to resume it, or choose another --workdir."
            )
        return record

    def _has_results(self) -> bool:
        metrics = self.path / "metrics.jsonl"
        return (metrics.exists() and metrics.stat().st_size > 0) or any(self.path.glob("checkpoints/*"))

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
                    "Undo that to resume it, or choose another --workdir."
                )
        if self.record and self.record["reward_source"] != facts["reward_source"]:
            _log.warning("The file of task.reward has changed. The run goes on with the new one.")

    def begin(self, step: int, facts: Mapping[str, Any]) -> None:
        """Writes the record, and makes way for the steps after `step`."""
        record = {
            "format_version": FORMAT_VERSION,
            "config": dataclasses.asdict(self._config),
            "versions": {name: importlib.metadata.version(name) for name in _PACKAGES},
            "milestones": self.milestones,
            **facts,
        }
        _replace(self.path / "config.json", json.dumps(record, indent=2) + "\n")
        (self.path / "rollouts").mkdir(exist_ok=True)
        rows = self.metrics()
        if later := [row for row in rows if row["step"] > step]:
            aside = self.path / "superseded" / datetime.datetime.now(datetime.UTC).strftime("%Y%m%dT%H%M%S.%f")
            aside.mkdir(parents=True)
            _replace(aside / "metrics.jsonl", _lines(later))
            for row in later:
                if (file := self.path / "rollouts" / f"{row['step']}.jsonl").exists():
                    file.rename(aside / file.name)
            _log.info("%d logged steps have no checkpoint and will run again. Their logs are in %s.", len(later), aside)
        _replace(self.path / "metrics.jsonl", _lines(row for row in rows if row["step"] <= step))

    def log(self, metrics: Mapping[str, Any], rollouts: list[dict[str, Any]]) -> None:
        if rollouts:
            _replace(self.path / "rollouts" / f"{metrics['step']}.jsonl", _lines(rollouts))
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(_lines([metrics]))

    def metrics(self) -> list[dict[str, Any]]:
        """A row per step. A last line that a kill cut short is left out."""
        file = self.path / "metrics.jsonl"
        return (
            [json.loads(line) for line in file.read_bytes().split(b"\n")[:-1] if line.strip()] if file.exists() else []
        )

    def __enter__(self) -> Self:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except filelock.Timeout as error:
            raise UserError(f"Another run is using {self.path}. Stop it, or choose another --workdir.") from error
        except OSError as error:
            raise UserError(f"Cannot write to --workdir={self.path}: {error.strerror}.") from error
        return self

    def __exit__(self, *_: object) -> None:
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


def _replace(path: Path, text: str) -> None:
    """A kill leaves the old file or the new one, never a part."""
    draft = path.with_suffix(".tmp")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)
