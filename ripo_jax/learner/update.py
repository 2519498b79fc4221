"""A step's updates: one for each mini-batch."""

import dataclasses
import logging
import math
from typing import Any

import jax
import numpy as np

from ripo_jax import config
from ripo_jax.core.episodes import Group
from ripo_jax.core.errors import Stuck
from ripo_jax.learner.critic import Critic
from ripo_jax.learner.gradient import Gradient, MiniBatch
from ripo_jax.learner.optimizer import Optimizer
from ripo_jax.models.transformer import Transformer
from ripo_jax.objectives import Batch
from ripo_jax.objectives.base import Fractions, merged
from ripo_jax.training.state import Progress, RunState

_log = logging.getLogger(__name__)
_MAX_BAD_UPDATES = 3


@dataclasses.dataclass(frozen=True)
class Updater:
    settings: config.Train
    gradient: Gradient
    optimizer: Optimizer
    recompute_old: bool
    reference: Transformer | None
    critic: Critic | None

    def update(
        self, state: RunState, progress: Progress, groups: list[Group], batch: Batch, key: jax.Array
    ) -> tuple[RunState, Progress, dict[str, Any]]:
        """Consumes `state`. `progress.step` is the number of this step, from 1."""
        if self.critic and state.critic:
            batch = batch.replace(values=self.critic.values(state.critic.model, groups, batch))
        batch = jax.device_get(self.gradient.prepare(batch.replace(state=state.objective)))
        state = state._replace(objective=batch.state)

        warmth = min(progress.step / max(self.settings.warmup_steps, 1), 1)
        updates = []
        fractions = []
        bad = progress.bad_updates
        for i, minibatch in enumerate(self._minibatches(state.policy.model, groups, batch)):
            own = minibatch.batch.replace(state=state.objective, key=jax.random.fold_in(key, i))
            state, metrics, parts = self._one(state, dataclasses.replace(minibatch, batch=own), warmth, moved=i > 0)
            updates.append(metrics)
            fractions.append(parts)
            bad = 0 if _applied(metrics) else _count_bad_update(bad, progress.step)
        summary = merged({"learning_rate": warmth * self.settings.learning_rate}, _summary(updates, fractions))
        return state, dataclasses.replace(progress, bad_updates=bad), summary

    def _minibatches(self, policy: Transformer, groups: list[Group], batch: Batch) -> list[MiniBatch]:
        size = self.settings.minibatch_prompts
        old_policy = policy if self.recompute_old else None

        def part(span: slice) -> MiniBatch:
            return self.gradient.minibatch(groups[span], batch.map(lambda x: x[span]), old_policy, self.reference)

        return [part(slice(i, i + size)) for i in range(0, len(groups), size)]

    def _one(
        self, state: RunState, minibatch: MiniBatch, warmth: float, moved: bool
    ) -> tuple[RunState, dict[str, Any], Fractions]:
        grads, report = self.gradient(state.policy.model, minibatch, moved)
        policy, norm = self.optimizer.apply(state.policy, grads, warmth * self.settings.learning_rate)
        del grads  # or the critic's would be held beside it
        metrics = merged({"grad_norm": norm, "critic_grad_norm": None}, report.metrics)
        critic = state.critic
        if self.critic and critic:
            grads, metrics["value_loss"] = self.critic.gradient(critic.model, minibatch.groups, minibatch.batch)
            rate = warmth * self.settings.critic_learning_rate
            critic, metrics["critic_grad_norm"] = self.critic.optimizer.apply(critic, grads, rate)
        kept = jax.device_get(report.state) if math.isfinite(norm) else state.objective
        numbers = {name: x.tolist() for name, x in metrics.items() if x is not None}
        return RunState(policy, critic, kept), numbers, report.fractions


def _applied(metrics: dict[str, Any]) -> bool:
    return math.isfinite(metrics["grad_norm"] + metrics.get("critic_grad_norm", 0))


def _count_bad_update(before: int, step: int) -> int:
    if before + 1 >= _MAX_BAD_UPDATES:
        raise Stuck(
            f"Gradients were not finite in {_MAX_BAD_UPDATES} updates in a row, up to step {step}.\n"
            "Those were skipped. Try a lower train.learning_rate or model.dtype=float32."
        )
    _log.warning("Step %d: a gradient was not finite, so its update was skipped.", step)
    return before + 1


def _summary(updates: list[dict[str, Any]], fractions: list[Fractions]) -> dict[str, Any]:
    """Means over the updates that were applied. The gap is the first update's, since after it the policy has moved."""
    gaps = [update.pop("logp_gap") for update in updates]
    applied = [i for i, update in enumerate(updates) if _applied(update)]
    chosen = applied or range(len(updates))
    summary = {name: np.mean([updates[i][name] for i in chosen], axis=0).tolist() for name in updates[0]}
    totals = jax.tree.map(lambda *parts: np.sum(parts, axis=0), *jax.device_get([fractions[i] for i in chosen]))
    with np.errstate(invalid="ignore"):  # a share of nothing is NaN, and is logged as null
        summary = merged({name: (part / whole).tolist() for name, (part, whole) in totals.items()}, summary)
    return merged({"logp_gap": gaps[0], "skipped_updates": len(updates) - len(applied), "updates": updates}, summary)
