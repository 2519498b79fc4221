"""Sends a run's numbers to Weights & Biases, from a thread of its own, so that no failure there holds up training."""

import contextlib
import importlib
import logging
import queue
import re
import threading
import uuid
from collections.abc import Mapping
from typing import Any

from etils import epath

from ripo_jax import storage
from ripo_jax.core.errors import UserError

_log = logging.getLogger(__name__)
PATIENCE_SECONDS = 60.0  # for opening the run, and for its last uploads, which wandb would otherwise await for days
PAUSE_SECONDS = 300.0  # between tries
# wandb gives these the class of an outage, so only their text tells them apart.
_DELETED = "previously created and deleted"
_REFUSED = re.compile(r"\b(error|HTTP) 40[13]\b|permission denied", re.IGNORECASE)


class WandbRun:
    """A run in Weights & Biases, which every launch goes on with. Its id is that of `config.json` or `wandb_id`."""

    def __init__(self, folder: epath.Path, project: str, run_id: str, config: Mapping[str, Any], is_new: bool) -> None:
        """A missing or refused key is an error only if the run `is_new`, and so has no work to lose."""
        self._wandb = importlib.import_module("wandb")
        self._how = {"project": project, "name": folder.name, "config": dict(config)}
        self._first_id = run_id
        self._id_file = folder / "wandb_id"
        self._run: Any = None
        self._rows: queue.SimpleQueue[Mapping[str, float] | None] = queue.SimpleQueue()
        self._closed = threading.Event()
        if is_new:
            self._check_key()
        self._sender = threading.Thread(target=self._send_all, name="wandb", daemon=True)
        self._sender.start()

    def log(self, row: Mapping[str, float]) -> None:
        self._rows.put(row)

    def close(self) -> None:
        self._rows.put(None)
        self._closed.set()
        self._sender.join(3 * PATIENCE_SECONDS)

    def _check_key(self) -> None:
        try:
            self._open()
        except Exception as error:  # an outage is left to the sender
            if isinstance(error, self._wandb.UsageError) or _REFUSED.search(str(error)):
                raise UserError(
                    f"Weights & Biases: {_cause(error)}.\n"
                    "Run `wandb login`, or set WANDB_API_KEY, or set WANDB_MODE=offline."
                ) from error

    def _send_all(self) -> None:
        while (row := self._rows.get()) is not None:
            while not self._send(row):
                if self._closed.is_set():
                    _log.warning("Weights & Biases lacks the steps from %d on. metrics.jsonl has them.", row["step"])
                    return
                self._closed.wait(PAUSE_SECONDS)
        try:
            if self._run:
                self._run.finish()
        except Exception as error:
            _log.warning("Weights & Biases may lack the last steps: %s.", _cause(error))

    def _send(self, row: Mapping[str, float]) -> bool:
        """wandb itself rides out an outage once the run is open. Its `log` fails only if its own process has died."""
        try:
            if not self._run:
                self._open()
            self._run.log(dict(row))
        except Exception as error:
            _log.warning("Weights & Biases: %s. Training goes on, and so do tries to send its numbers.", _cause(error))
            self._forget()
            return False
        return True

    def _open(self) -> None:
        stored = self._id_file.read_text().strip() if storage.exists(self._id_file) else ""
        try:
            self._init(stored if stored.startswith(self._first_id) else self._first_id)  # else an earlier experiment's
        except self._wandb.Error as error:
            if _DELETED not in str(error):
                raise
            new_id = f"{self._first_id}-{uuid.uuid4().hex[:8]}"
            _log.warning("This run was deleted in Weights & Biases. It goes on there under the id %s.", new_id)
            storage.replace(self._id_file, f"{new_id}\n")
            self._init(new_id)

    def _init(self, run_id: str) -> None:
        settings = {"init_timeout": PATIENCE_SECONDS, "finish_timeout": PATIENCE_SECONDS}
        try:
            self._run = self._wandb.init(
                **self._how, id=run_id, resume="allow", allow_val_change=True, settings=settings
            )
        except Exception:
            self._forget()
            raise
        self._run.define_metric("*", step_metric="step")  # its own step cannot go back, as a resumed run's does

    def _forget(self) -> None:
        """After a failure wandb takes the id for one in use, until its process is ended."""
        self._run = None
        with contextlib.suppress(Exception):
            self._wandb.teardown()


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
