"""Reads a run's checkpoints, and verifies them. Arrays are stored by name, so any mesh can read them."""

import contextlib
import functools
import json
import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from ripo_jax import storage
from ripo_jax.core.episodes import Group
from ripo_jax.core.errors import UserError
from ripo_jax.learner.optimizer import Optimizer
from ripo_jax.models.transformer import Weights
from ripo_jax.rollout.progress import Progress
from ripo_jax.storage import changes
from ripo_jax.tasks.mixture import Mixture
from ripo_jax.training import checksums, orbax_errors, stored_groups, stored_optimizer

_log = logging.getLogger(__name__)
FORMAT_VERSION = 1
MARKER = "commit_success.txt"  # orbax's: a step's folder counts once it has this
# orbax reads this much at a time, and refuses a larger array. One matrix of all a mixture's experts may be larger.
_READING_GB = 32
_ANY_SIZE_GB = 10**6
orbax_errors.silence_repeats()


class _Damaged(Exception):
    pass


class Checkpoint:
    """One step's folder. One that was stored without checksums is read unverified."""

    def __init__(self, path: epath.Path) -> None:
        self.path = path
        self.step = int(path.name)

    def progress(self, prompts: Mixture | None) -> Progress:
        """`prompts` are the problems that the run had. Without them its carried groups are dropped."""
        with self._explained():
            record = self._progress_record()
            carried: tuple[Group, ...] = ()
            if prompts is not None:
                entries = record.get("carried", [])
                like = stored_groups.stored_like(entries)
                carried = stored_groups.from_stored(entries, self._item("carried", like) if like else {}, prompts)
            return Progress(record["step"], record["position"], carried)

    def bad_updates(self) -> int:
        with self._explained():
            return self._progress_record()["bad_updates"]

    def has(self, item: str) -> bool:
        with self._explained():
            return item in self._checksums or storage.exists(self.path / item)

    def trained(self, prefix: str, optimizer: Optimizer) -> tuple[Weights, Any]:
        """The weights that learn and optax's state, sharded for `optimizer`. `prefix` is empty for the policy's.

        If another optimizer left the stored state, this one starts afresh.
        """
        with self._explained():
            weights = self._item(f"{prefix}weights", optimizer.abstract_weights)
            earlier = self._progress_record().get("optimizer", "adamw")
            if earlier == optimizer.label:
                like = stored_optimizer.to_stored(optimizer.abstract_state, earlier)
                stored = self._item(f"{prefix}optimizer", like) if like else {}
                return weights, stored_optimizer.from_stored(stored, optimizer.abstract_state, earlier)
        if not prefix:
            _log.warning("The optimizer is now %s, not %s, so its state starts afresh.", optimizer.label, earlier)
        return weights, optimizer.first_state(weights)

    def objective(self, like: Any) -> Any:
        with self._explained():
            stored = self._item("objective", flat(like)) if jax.tree.leaves(like) else {}
        return jax.tree.map_with_path(lambda path, _: stored[_name(path)], like)

    def weight(self, name: str, like: jax.ShapeDtypeStruct | None = None) -> Any:
        """One of the policy's trained weights, in float32: sharded as `like`, or else in this process's memory."""
        with self._explained():
            return self._array("weights", name, like)

    def completed_metrics(
        self, rows: list[dict[str, Any]], record: Mapping[str, Any], accept_loss: bool
    ) -> tuple[list[dict[str, Any]], list[changes.Change]]:
        """The run's rows, with those up to this step that they lack from its own copy; and a loss that remains."""
        accepted = max(
            (change["step"] for change in record.get("changes", ()) if change["what"] == "metrics"), default=0
        )
        wanted = set(range(accepted + 1, self.step + 1))
        by_step = {row["step"]: row for row in rows}
        if wanted <= by_step.keys():
            return rows, []
        if self.has("metrics"):
            with self._explained():
                by_step = {row["step"]: row for row in self._json("metrics")["rows"]} | by_step
        if (lost := sorted(wanted - by_step.keys())) and not accept_loss:
            raise UserError(
                f"{self.path.parent.parent / 'metrics.jsonl'} lacks {len(lost)} of the steps up to its checkpoint of "
                f"step {self.step}, from step {lost[0]} on.\nRestore the file, or go on without them by adding "
                "--accept-changes."
            )
        loss = [{"step": lost[-1], "what": "metrics", "before": {}}] if lost else []
        return [by_step[step] for step in sorted(by_step)], loss

    @functools.cached_property
    def _checksums(self) -> dict[str, dict[str, int]]:
        return self._json("checksums") if storage.exists(self.path / "checksums") else {}

    def _json(self, item: str) -> Any:
        return json.loads((self.path / item / "metadata").read_bytes())

    def _progress_record(self) -> dict[str, Any]:
        record = self._json("progress")
        if record["format_version"] > FORMAT_VERSION:
            raise UserError(f"{self.path} was written by a newer ripo_jax. Upgrade to open it.")
        if record["step"] != self.step:
            raise UserError(f"{self.path} holds step {record['step']}. Give the folder that name.")
        return record

    def _item(self, item: str, like: Any) -> Any:
        largest = max((x.size * x.dtype.itemsize for x in jax.tree.leaves(like) if hasattr(x, "dtype")), default=0)
        at_a_time = max(_READING_GB, largest // 10**9 + 1)
        with ocp.Checkpointer(ocp.StandardCheckpointHandler(restore_concurrent_gb=at_a_time)) as reader:
            return self._verified(item, reader.restore(self.path / item, args=ocp.args.StandardRestore(like)))

    def _array(self, item: str, path: str, like: jax.ShapeDtypeStruct | None = None) -> Any:
        """Through orbax's handler alone, which waits for no other host."""
        keys = path.split("/")

        def nested(leaf: Any) -> Any:
            return functools.reduce(lambda inner, key: {key: inner}, reversed(keys), leaf)

        how = ocp.ArrayRestoreArgs(sharding=like.sharding) if like else ocp.RestoreArgs(restore_type=np.ndarray)
        args = ocp.args.PyTreeRestore(nested(0), restore_args=nested(how), partial_restore=True)
        with contextlib.closing(ocp.PyTreeCheckpointHandler(restore_concurrent_gb=_ANY_SIZE_GB)) as handler:
            (array,) = jax.tree.leaves(self._verified(item, handler.restore(self.path / item, args=args)))
        if like and array.shape != like.shape:
            raise UserError(f"{path} is {array.shape} in {self.path}, but {like.shape} in the model.")
        return array

    def _verified(self, item: str, tree: Any) -> Any:
        if self._checksums:
            for name, value in checksums.of_item(item, tree).items():
                if value != self._checksums[item][name]:
                    raise _Damaged(f"{item}/{name} does not match its checksum")
        return tree

    def _is_intact(self) -> bool:
        """It reads everything, an array at a time."""
        try:
            self._progress_record()
            for item, arrays in self._checksums.items():
                for path in arrays:
                    self._array(item, path)
        except Exception:
            return False
        return True

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # orbax wraps what fails in a plain Exception
            if re.search("RESOURCE_EXHAUSTED.*allocat", str(error)):  # a device is out of memory
                raise
            state = "is damaged" if isinstance(error, _Damaged) else "cannot be read, and may be damaged"
            cause = orbax_errors.cause(error)
            raise UserError(
                f"The checkpoint of step {self.step}, {self.path}, {state}: {cause}.\n{self._way_on()}"
            ) from error

    def _way_on(self) -> str:
        folder = self.path.parent
        for step in reversed([step for step in steps(folder) if step < self.step]):
            _log.info("Step %d cannot be used. Checking step %d.", self.step, step)
            if (earlier := Checkpoint(folder / str(step)))._is_intact():
                state = "is intact" if earlier._checksums else "has no checksums, but is complete"
                return f"Step {step} {state}. To resume from it, move the later ones away. Or use --step={step}."
        return "There is no intact checkpoint before it."


def steps(folder: epath.Path) -> list[int]:
    """The complete checkpoints, oldest first."""
    numbered = filter(str.isdecimal, storage.names(folder))
    return sorted(int(name) for name in numbered if storage.exists(folder / name / MARKER))


def find(run: epath.Path, step: int | None = None) -> Checkpoint:
    """A run's checkpoint, by default its newest."""
    found = steps(run / "checkpoints")
    if not found or step not in (None, *found):
        wanted = "" if step is None else f" of step {step}"
        raise UserError(f"{run} has no complete checkpoint{wanted}. It has: {', '.join(map(str, found)) or 'none'}.")
    checkpoint = Checkpoint(run / "checkpoints" / str(step or found[-1]))
    with checkpoint._explained():
        checkpoint._progress_record()
    return checkpoint


def flat(tree: Any) -> dict[str, np.ndarray]:
    """An objective's state, as it is stored."""
    return {_name(path): np.asarray(x) for path, x in jax.tree.leaves_with_path(tree)}


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="-") or "state"
