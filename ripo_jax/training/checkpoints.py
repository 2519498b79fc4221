"""Saves and restores a run's state with orbax. Arrays are stored by name, so any mesh can read them.

A step's folder counts once it has orbax's completion marker. While this run writes or deletes one, a note stands beside
it, so what a kill left behind can be told from a folder that someone else put there.
"""

import concurrent.futures
import contextlib
import json
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from orbax.checkpoint.experimental.v1.options import SerializationStatusCallback, TransferPriority

from ripo_jax import config, hosts, storage
from ripo_jax.errors import UserError
from ripo_jax.rollout import carrying
from ripo_jax.training.state import Progress, RunState

_log = logging.getLogger(__name__)
FORMAT_VERSION = 1
_MARKER = "commit_success.txt"
_NOTE = ".unfinished"
_IN_MEMORY_GB = 2  # of each item while it is saved, or one array if that is larger
_READING_GB = 32  # orbax refuses an array whose part on one host is larger than this
# orbax warns at every save of what `_InBackground` asks for.
logging.getLogger("absl").addFilter(lambda record: not str(record.msg).startswith("No prioritized params"))


class Checkpoint:
    """One step's folder, for reading."""

    def __init__(self, path: epath.Path) -> None:
        self.path = path
        with self._explained():
            record = json.loads((path / "progress" / "metadata").read_bytes())
            if record.pop("format_version") > FORMAT_VERSION:
                raise UserError(f"{path} was written by a newer ripo_jax. Upgrade to open it.")
        self._carried = record.pop("carried", [])
        self._record, self.step = record, record["step"]

    def progress(self) -> Progress:
        like = carrying.stored_like(self._carried)
        arrays = self._item("carried", like) if like else {}
        return Progress(**self._record, carried=carrying.from_stored(self._carried, arrays))

    def has(self, item: str) -> bool:
        return (self.path / item).exists()

    def learner(self, prefix: str, like: tuple[Any, ...]) -> tuple[Any, ...]:
        """The trained weights, the two moments and the count, shaped and sharded as in `like`."""
        optimizer = self._item(f"{prefix}optimizer", dict(zip(("mu", "nu", "count"), like[1:], strict=True)))
        return self._item(f"{prefix}weights", like[0]), optimizer["mu"], optimizer["nu"], optimizer["count"]

    def weights(self, like: Any) -> Any:
        """The policy's trained weights alone, in the types of `like`."""
        return self._item("weights", like)

    def objective(self, like: Any) -> Any:
        stored = self._item("objective", _flat(like)) if jax.tree.leaves(like) else {}
        return jax.tree.map_with_path(lambda path, _: stored[_name(path)], like)

    def weight(self, name: str) -> np.ndarray:
        """One of the policy's trained weights, in this process's memory."""
        how = {name: ocp.RestoreArgs(restore_type=np.ndarray)}
        with self._explained(), ocp.PyTreeCheckpointer() as reader:
            args = ocp.args.PyTreeRestore({name: 0}, restore_args=how, partial_restore=True)
            return reader.restore(self.path / "weights", args=args)[name]

    def _item(self, item: str, like: Any) -> Any:
        with (
            self._explained(),
            ocp.Checkpointer(ocp.StandardCheckpointHandler(restore_concurrent_gb=_READING_GB)) as reader,
        ):
            return reader.restore(self.path / item, args=ocp.args.StandardRestore(like))

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # orbax wraps what fails in a plain Exception
            raise UserError(
                f"Could not read the checkpoint {self.path}: {str(error)[:300]}\n"
                "If it is damaged, move it away to go on from the one before."
            ) from error


def steps(folder: epath.Path) -> list[int]:
    """The complete checkpoints, oldest first."""
    return sorted(
        int(name) for name in storage.names(folder) if name.isdecimal() and (folder / name / _MARKER).exists()
    )


def find(run: epath.Path, step: int | None = None) -> Checkpoint:
    """A run's checkpoint, by default its newest."""
    found = steps(run / "checkpoints")
    if not found or step not in (None, *found):
        wanted = "" if step is None else f" of step {step}"
        raise UserError(f"{run} has no complete checkpoint{wanted}. It has: {', '.join(map(str, found)) or 'none'}.")
    return Checkpoint(run / "checkpoints" / str(step or found[-1]))


class Checkpoints:
    """Writes a run's checkpoints and deletes its old ones. Every host makes the same calls, under the run's lock."""

    def __init__(
        self, folder: epath.Path, settings: config.Checkpoint, milestones: Sequence[int], confirm: Callable[[], None]
    ) -> None:
        """`confirm` raises on the first host if the lock is lost."""
        self._confirm = confirm
        self._folder, self._settings, self._milestones = folder, settings, milestones
        self.latest = self._recover()  # 0 if there is none
        self._saved_at = time.monotonic()
        handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
        types = ocp.type_handlers.create_type_handler_registry(
            (jax.Array, ocp.type_handlers.ArrayHandler(callback=_InBackground())),
            (np.ndarray, ocp.type_handlers.NumpyHandler()),
        )
        arrays = ocp.PyTreeCheckpointHandler(save_device_host_concurrent_gb=_IN_MEMORY_GB, type_handler_registry=types)
        handlers.add(None, ocp.args.PyTreeSave, arrays)
        handlers.add(None, ocp.args.JsonSave, ocp.JsonCheckpointHandler())
        self._writer = ocp.AsyncCheckpointer(
            ocp.CompositeCheckpointHandler(handler_registry=handlers),
            async_options=ocp.options.AsyncOptions(timeout_secs=3600, post_finalization_callback=confirm),
        )
        self._background = concurrent.futures.ThreadPoolExecutor(1)
        self._pending = self._background.submit(lambda: None)

    @hosts.on_leader
    def due(self, step: int) -> bool:
        every, minutes, milestone = self._settings.every, self._settings.minutes, self._settings.keep_every
        by_timer = minutes > 0 and time.monotonic() - self._saved_at >= 60 * minutes
        return by_timer or any(period and step % period == 0 for period in (every, milestone))

    def save(self, state: RunState, progress: Progress) -> None:
        """Returns at once. The arrays pass through the host a few at a time, so `wait` before consuming them."""
        if progress.step <= self.latest:
            return
        self.wait()
        self.latest, self._saved_at = progress.step, time.monotonic()
        hosts.on_leader(self._note)(progress.step)
        entries, arrays = carrying.to_stored(progress.carried)
        trees = _by_name(state) | ({"carried": arrays} if arrays else {})
        items = {name: ocp.args.PyTreeSave(tree) for name, tree in trees.items()}
        record = ocp.args.JsonSave({"format_version": FORMAT_VERSION, **vars(progress), "carried": entries})
        self._writer.save(self._folder / str(progress.step), args=ocp.args.Composite(progress=record, **items))
        self._pending = self._background.submit(self._finish)

    def wait(self) -> None:
        """Returns once the last save is complete."""
        try:
            self._pending.result()
        except (OSError, ValueError) as error:
            raise UserError(f"Could not write {self._folder / str(self.latest)}: {str(error)[:300]}") from error

    def _note(self, step: int) -> None:
        with storage.explained(self._folder):
            self._confirm()
            self._folder.mkdir(exist_ok=True)
            (self._folder / f"{step}{_NOTE}").write_bytes(b"")

    def _finish(self) -> None:
        """Old checkpoints are deleted only once the new one is complete."""
        self._writer.wait_until_finished()
        if not hosts.is_leader():
            return
        _log.info("Saved step %d in %.1f s.", self.latest, time.monotonic() - self._saved_at)
        for step in steps(self._folder)[: -self._settings.keep]:
            path = self._folder / str(step)
            if not any(step % period == 0 for period in self._milestones) and not os.path.islink(path):  # noqa: PTH114
                with _only_warning(path):
                    self._note(step)
                    (path / _MARKER).unlink()
        self._clear()

    def _clear(self) -> None:
        names = storage.names(self._folder)
        for step in (name.removesuffix(_NOTE) for name in names if name.endswith(_NOTE)):
            with _only_warning(self._folder / step):
                for name in names:
                    draft = name.startswith(f"{step}.orbax-checkpoint-tmp")
                    if draft or (name == step and not (self._folder / step / _MARKER).exists()):
                        storage.remove(self._folder / name)
                (self._folder / f"{step}{_NOTE}").unlink()

    @hosts.on_leader
    def _recover(self) -> int:
        self._clear()
        complete = steps(self._folder)
        for step in {int(name) for name in storage.names(self._folder) if name.isdecimal()} - set(complete):
            problem = f"{self._folder / str(step)} has no {_MARKER}, so it may be a partial copy."
            if step > max(complete, default=0):
                raise UserError(f"{problem}\nIf it is whole, create that file in it. If not, move it away.")
            _log.warning("%s It is left as it is.", problem)
        return max(complete, default=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.wait()
        self._background.shutdown()
        self._writer.close()


@contextlib.contextmanager
def _only_warning(path: epath.Path) -> Iterator[None]:
    """What cannot be deleted must not stop the run, or its next save."""
    try:
        with storage.explained(path):
            yield
    except UserError as error:
        _log.warning("An old checkpoint stays for now. %s", error)


class _InBackground(SerializationStatusCallback):
    """By default orbax copies all arrays to the host at once, whatever its limit."""

    def key_priority(self, keypath: Any) -> TransferPriority:
        return TransferPriority.ASYNCHRONOUS_DEPRIORITIZED


def _by_name(state: RunState) -> dict[str, Any]:
    items: dict[str, Any] = {}
    for prefix, learner in (("", state.policy), ("critic_", state.critic)):
        if learner:
            moments = {"mu": learner.mu, "nu": learner.nu, "count": learner.count}
            items |= {f"{prefix}weights": learner.model.trained(), f"{prefix}optimizer": moments}
    if kept := _flat(state.objective):
        items["objective"] = kept
    return items


def _flat(tree: Any) -> dict[str, np.ndarray]:
    return {_name(path): np.asarray(x) for path, x in jax.tree.leaves_with_path(tree)}


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="-") or "state"
