"""A run's folder: its record in `config.json`, its metrics and its answers."""

import dataclasses
import importlib.metadata
import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import filelock

from ripo_jax import config as configs
from ripo_jax.errors import UserError

FORMAT_VERSION = 1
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

    def begin(self, step: int, **facts: Any) -> None:
        """Writes the record, and drops what was logged after `step`, since those steps will be run again."""
        if self.record and self.record["data_fingerprint"] != facts["data_fingerprint"]:
            raise UserError(
                f"The problems of task.train, or their tokens, have changed since the run in {self.path} began.\n"
                "Restore them to resume it, or choose another --workdir."
            )
        record = {
            "format_version": FORMAT_VERSION,
            "config": dataclasses.asdict(self._config),
            "versions": {name: importlib.metadata.version(name) for name in _PACKAGES},
            **facts,
        }
        _replace(self.path / "config.json", json.dumps(record, indent=2) + "\n")
        _replace(self.path / "metrics.jsonl", _lines(row for row in self.metrics() if row["step"] <= step))
        (self.path / "rollouts").mkdir(exist_ok=True)
        for file in self.path.glob("rollouts/*.jsonl"):
            if file.stem.isdigit() and int(file.stem) > step:
                file.unlink()

    def log(self, metrics: Mapping[str, Any], rollouts: list[dict[str, Any]]) -> None:
        if rollouts:
            _replace(self.path / "rollouts" / f"{metrics['step']}.jsonl", _lines(rollouts))
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(_lines([metrics]))

    def metrics(self) -> list[dict[str, Any]]:
        """A row per step. A last line that a kill cut short is left out."""
        file = self.path / "metrics.jsonl"
        return [json.loads(line) for line in file.read_bytes().split(b"\n")[:-1]] if file.exists() else []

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
