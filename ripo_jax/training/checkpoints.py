"""Saves and restores a run's state with orbax."""

import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import orbax.checkpoint as ocp

from ripo_jax import config
from ripo_jax.errors import UserError
from ripo_jax.models.transformer import Transformer
from ripo_jax.training.optimizer import State
from ripo_jax.training.state import Progress, RunState

FORMAT_VERSION = 1


class Checkpoints:
    """Arrays are stored by name, so any mesh can read them. `_by_name` lists the items of a step's folder."""

    def __init__(self, folder: Path, settings: config.Checkpoint, milestones: Sequence[int] = ()) -> None:
        self._settings = settings
        self._saved_at = time.monotonic()
        policies: list[Any] = [ocp.checkpoint_managers.LatestN(settings.keep)]
        policies += [ocp.checkpoint_managers.EveryNSteps(period) for period in milestones]
        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.AnyPreservationPolicy(policies), cleanup_tmp_directories=True
        )
        self._manager = ocp.CheckpointManager(folder, options=options)

    def due(self, step: int) -> bool:
        every, minutes, milestone = self._settings.every, self._settings.minutes, self._settings.keep_every
        by_timer = minutes > 0 and time.monotonic() - self._saved_at >= 60 * minutes
        return by_timer or any(period and step % period == 0 for period in (every, milestone))

    def save(self, state: RunState, progress: Progress) -> None:
        """Returns once the arrays have left the devices; the files are written in the background."""
        if progress.step <= (self._manager.latest_step() or 0):
            return
        items = {name: ocp.args.StandardSave(tree) for name, tree in _by_name(state).items()}
        record = ocp.args.JsonSave({"format_version": FORMAT_VERSION, **dataclasses.asdict(progress)})
        self._manager.save(progress.step, args=ocp.args.Composite(progress=record, **items), force=True)
        self._saved_at = time.monotonic()

    def progress(self) -> Progress:
        """Where the newest checkpoint stands; the beginning if there is none."""
        step = self._manager.latest_step()
        if step is None:
            return Progress()
        record = dict(self._restore(step, progress=ocp.args.JsonRestore())["progress"])
        if record.pop("format_version") > FORMAT_VERSION:
            raise UserError(f"Checkpoint {step} was written by a newer ripo_jax. Upgrade to open it.")
        return Progress(**record)

    def restore(self, step: int, like: RunState) -> RunState:
        """The state at `step`, shaped and sharded as `like` is."""
        items = self._restore(step, **{name: ocp.args.StandardRestore(tree) for name, tree in _by_name(like).items()})

        def learner(prefix: str, like: State) -> State:
            optimizer = items[f"{prefix}optimizer"]
            trees = (items[f"{prefix}weights"], optimizer["mu"], optimizer["nu"])
            model, mu, nu = (Transformer(like.model.arch, tree) for tree in trees)
            return State(model, mu, nu, optimizer["count"])

        kept = jax.tree.map_with_path(lambda path, _: items["objective"][_name(path)], like.objective)
        return RunState(learner("", like.policy), like.critic and learner("critic_", like.critic), kept)

    def _restore(self, step: int, **items: Any) -> Any:
        try:
            return self._manager.restore(step, args=ocp.args.Composite(**items))
        except (OSError, KeyError, ValueError) as error:
            raise UserError(
                f"Could not read the checkpoint {self._manager.directory / str(step)}: {str(error)[:300]}\n"
                "If it is damaged, move it away to resume from the one before."
            ) from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._manager.close()  # waits for a save in progress


def _by_name(state: RunState) -> dict[str, Any]:
    items: dict[str, Any] = {}
    for prefix, learner in (("", state.policy), ("critic_", state.critic)):
        if learner:
            moments = {"mu": learner.mu.named_weights(), "nu": learner.nu.named_weights(), "count": learner.count}
            items |= {f"{prefix}weights": learner.model.named_weights(), f"{prefix}optimizer": moments}
    if kept := {_name(path): np.asarray(x) for path, x in jax.tree.leaves_with_path(state.objective)}:
        items["objective"] = kept
    return items


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="-") or "state"
