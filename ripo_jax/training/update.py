"""A step's updates: one for each mini-batch."""

import dataclasses
import logging
import math
from typing import Any

import jax
import numpy as np

from ripo_jax import config
from ripo_jax.episodes import Group
from ripo_jax.errors import UserError
from ripo_jax.models.transformer import Transformer
from ripo_jax.training.checkpoints import Progress
from ripo_jax.training.gradient import Gradient
from ripo_jax.training.optimizer import Optimizer, State

_log = logging.getLogger(__name__)
_MAX_BAD_UPDATES = 3


@dataclasses.dataclass(frozen=True)
class Updater:
    settings: config.Train
    gradient: Gradient
    optimizer: Optimizer
    recompute_old: bool
    reference: Transformer | None

    def update(self, state: State, groups: list[Group], progress: Progress) -> tuple[State, Progress, dict[str, Any]]:
        """Consumes `state`. `progress.step` is the number of this step, from 1."""
        size, old_policy = self.settings.minibatch_prompts, state.model if self.recompute_old else None
        minibatches = [
            self.gradient.minibatch(groups[i : i + size], old_policy, self.reference)
            for i in range(0, len(groups), size)
        ]
        rate = self.settings.learning_rate * min(progress.step / max(self.settings.warmup_steps, 1), 1)
        updates, bad = [], progress.bad_updates
        for i, minibatch in enumerate(minibatches):
            grads, metrics = self.gradient(state.model, minibatch, moved=i > 0)
            state, norm = self.optimizer.apply(state, grads, rate)
            del grads  # or the next gradient would be held beside it
            updates.append({name: float(x) for name, x in jax.device_get({"grad_norm": norm, **metrics}).items()})
            bad = 0 if math.isfinite(norm) else _count_bad_update(bad, progress.step)
        return state, dataclasses.replace(progress, bad_updates=bad), {"learning_rate": rate, **_summary(updates)}


def _count_bad_update(before: int, step: int) -> int:
    if before + 1 >= _MAX_BAD_UPDATES:
        raise UserError(
            f"Gradients were not finite in {_MAX_BAD_UPDATES} updates in a row, up to step {step}.\n"
            "Those were skipped. Try a lower train.learning_rate or model.dtype=float32."
        )
    _log.warning("Step %d: a gradient was not finite, so its update was skipped.", step)
    return before + 1


def _summary(updates: list[dict[str, float]]) -> dict[str, Any]:
    """Means over the updates that were applied. The gap is the first update's, since after it the policy has moved."""
    gaps = [update.pop("logp_gap") for update in updates]
    applied = [update for update in updates if math.isfinite(update["grad_norm"])]
    means = {name: float(np.mean([update[name] for update in applied or updates])) for name in updates[0]}
    return {**means, "logp_gap": gaps[0], "skipped_updates": len(updates) - len(applied), "updates": updates}
