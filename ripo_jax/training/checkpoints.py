"""Saves and restores a run's state with orbax."""

import dataclasses
import time
from pathlib import Path
from typing import Any, Self

import orbax.checkpoint as ocp

from ripo_jax import config
from ripo_jax.errors import UserError
from ripo_jax.models.transformer import Transformer
from ripo_jax.training.optimizer import State

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Progress:
    step: int = 0  # steps finished
    position: int = 0  # prompts used
    bad_updates: int = 0  # non-finite gradients in a row


class Checkpoints:
    """A step's folder has `weights`, `optimizer` and `progress`. Arrays go by name, and any mesh reads them."""

    def __init__(self, folder: Path, settings: config.Checkpoint) -> None:
        self._settings = settings
        self._saved_at = time.monotonic()
        policies: list[Any] = [ocp.checkpoint_managers.LatestN(settings.keep)]
        if settings.keep_every:
            policies.append(ocp.checkpoint_managers.EveryNSteps(settings.keep_every))
        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.AnyPreservationPolicy(policies), cleanup_tmp_directories=True
        )
        self._manager = ocp.CheckpointManager(folder, options=options)

    def due(self, step: int) -> bool:
        every, minutes, milestone = self._settings.every, self._settings.minutes, self._settings.keep_every
        by_timer = minutes > 0 and time.monotonic() - self._saved_at >= 60 * minutes
        return by_timer or any(period and step % period == 0 for period in (every, milestone))

    def save(self, state: State, progress: Progress) -> None:
        """Returns once the arrays have left the devices; the files are written in the background."""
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

    def restore(self, step: int, like: State) -> State:
        """The state at `step`, sharded as the abstract state `like` says."""
        items = self._restore(step, **{name: ocp.args.StandardRestore(tree) for name, tree in _by_name(like).items()})
        trees = (items["weights"], items["optimizer"]["mu"], items["optimizer"]["nu"])
        model, mu, nu = (Transformer(like.model.arch, tree) for tree in trees)
        return State(model, mu, nu, items["optimizer"]["count"])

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


def _by_name(state: State) -> dict[str, Any]:
    moments = {"mu": state.mu.named_weights(), "nu": state.nu.named_weights(), "count": state.count}
    return {"weights": state.model.named_weights(), "optimizer": moments}
