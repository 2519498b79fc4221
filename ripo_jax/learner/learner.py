"""A step's updates: one for each mini-batch."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ripo_jax.config import Config
from ripo_jax.core.episodes import Group
from ripo_jax.core.errors import Stuck
from ripo_jax.learner import expert_counts, schedule
from ripo_jax.learner.batches import MiniBatch, to_batch
from ripo_jax.learner.critic import Critic
from ripo_jax.learner.gradient import Gradient
from ripo_jax.learner.optimizer import Optimizer, Trainable
from ripo_jax.models.transformer import Transformer
from ripo_jax.objectives import Batch
from ripo_jax.objectives.base import Fractions, merged

_log = logging.getLogger(__name__)
_MAX_BAD_UPDATES = 3


class LearnerState(NamedTuple):
    """All the weights of a run, and what its updates keep from one step to the next."""

    policy: Trainable
    critic: Trainable | None = None
    reference: Transformer | None = None  # it never changes, so checkpoints leave it out
    objective: Any = None  # arrays that the objective keeps
    bad_updates: int = 0  # skipped ones in a row


@dataclasses.dataclass(frozen=True)
class Learner:
    """Turns graded groups into new weights. It holds programs and settings, and no arrays."""

    config: Config
    gradient: Gradient
    optimizer: Optimizer
    critic: Critic | None
    recompute_old: bool  # whether fresh tokens' old log-probs are the learner's own, as carried tokens' always are

    def update(
        self, state: LearnerState, groups: Sequence[Group], key: jax.Array, step: int
    ) -> tuple[LearnerState, dict[str, Any]]:
        """The next state and the step's metrics. It consumes `state`. `step` counts from 1."""
        train = self.config.train
        share = schedule.share(self.config, step)
        batch = self._prepared_batch(state, groups)
        state = state._replace(objective=batch.state)

        updates = []
        fractions = []
        applied = []
        for i, minibatch in enumerate(self._minibatches(state, groups, batch)):
            current = minibatch.batch.replace(state=state.objective, key=jax.random.fold_in(key, i))
            minibatch = dataclasses.replace(minibatch, batch=current)
            state, metrics, parts, taken = self._one(state, minibatch, share, moved=i > 0)
            state = state._replace(bad_updates=0 if taken else self._count_bad(state.bad_updates, step, metrics))
            if taken:
                applied.append(i)
            updates.append(metrics)
            fractions.append(parts)
        return state, merged({"learning_rate": share * train.learning_rate}, _summary(updates, fractions, applied))

    def _prepared_batch(self, state: LearnerState, groups: Sequence[Group]) -> Batch:
        """All of the step's groups as arrays, with their advantages."""
        rollout = self.config.rollout
        batch = to_batch(groups, rollout.max_new_tokens, self.config.train.mask_truncated, rollout.spare_prompts > 0)
        if self.critic and state.critic:
            batch = batch.replace(values=self.critic.values(state.critic.model, groups, batch))
        return jax.device_get(self.gradient.prepare(batch.replace(state=state.objective)))

    def _minibatches(self, state: LearnerState, groups: Sequence[Group], batch: Batch) -> list[MiniBatch]:
        """All are made before the first update, while the policy is still the old one."""
        size = self.config.train.minibatch_prompts

        def part(span: slice) -> MiniBatch:
            arrays = batch.map(lambda x: x[span])
            return self.gradient.minibatch(
                groups[span], arrays, state.policy.model, state.reference, self.recompute_old
            )

        return [part(slice(i, i + size)) for i in range(0, len(groups), size)]

    def _one(
        self, state: LearnerState, minibatch: MiniBatch, share: float, moved: bool
    ) -> tuple[LearnerState, dict[str, Any], Fractions, bool]:
        """One step of the policy's optimizer, and one of the critic's, each at this share of its learning rate.

        The last result is whether both were taken.
        """
        train = self.config.train
        grads, measures = self.gradient(state.policy.model, minibatch, moved)
        policy, norm, taken = self.optimizer.apply(state.policy, grads, share * train.learning_rate)
        del grads  # or the critic's would be held beside it
        state = state._replace(policy=policy, objective=jax.device_get(measures.state) if taken else state.objective)
        metrics = merged({"grad_norm": norm, "critic_grad_norm": None}, measures.metrics)

        if self.critic and state.critic:
            grads, metrics["value_loss"] = self.critic.gradient(state.critic.model, minibatch.groups, minibatch.batch)
            rate = share * train.critic_learning_rate
            critic, metrics["critic_grad_norm"], critic_taken = self.critic.optimizer.apply(state.critic, grads, rate)
            state = state._replace(critic=critic)
            taken &= critic_taken

        return state, {name: x.tolist() for name, x in metrics.items() if x is not None}, measures.fractions, taken

    def _count_bad(self, before: int, step: int, metrics: dict[str, Any]) -> int:
        """Reports a skipped update. If its gradients were finite, the fault is the optimizer's."""
        what, advice = "Gradients", "Try a lower train.learning_rate or model.dtype=float32."
        if math.isfinite(metrics["grad_norm"] + metrics.get("critic_grad_norm", 0)):
            what = f"The results of train.optimizer={self.config.train.optimizer}"
            advice = "Look for a division by zero in it: a gradient can be all zeros."
        if before + 1 >= _MAX_BAD_UPDATES:
            raise Stuck(
                f"{what} were not finite in {_MAX_BAD_UPDATES} updates in a row, up to step {step}.\n"
                f"Those were skipped. {advice}"
            )
        _log.warning("Step %d: %s were not finite, so an update was skipped.", step, what)
        return before + 1


def _summary(updates: list[dict[str, Any]], fractions: list[Fractions], applied: list[int]) -> dict[str, Any]:
    """Means over the updates that were applied. Gaps are the first update's, since after it the policy has moved."""
    gaps: list[dict[str, Any]] = [
        {name: update.pop(name) for name in ("logp_gap", "routing_gap") if name in update} for update in updates
    ]
    chosen = applied or range(len(updates))
    means = {name: np.mean([updates[i][name] for i in chosen], axis=0).tolist() for name in updates[0]}
    shares = _pooled(jax.device_get([fractions[i] for i in chosen]))
    if "expert_load" in shares:
        shares |= expert_counts.load_metrics(shares["expert_load"])
    ours = {**gaps[0], "skipped_updates": len(updates) - len(applied), "updates": updates}
    return merged(ours, merged(shares, means))


def _pooled(fractions: list[Fractions]) -> dict[str, Any]:
    """Each share that all the updates have. Those by success are absent where right is not known."""
    shares = {}
    for name in fractions[0]:
        if all(name in one for one in fractions):
            part = np.sum([one[name][0] for one in fractions], axis=0)
            whole = np.sum([one[name][1] for one in fractions], axis=0)
            with np.errstate(invalid="ignore"):  # a share of nothing is NaN, and is logged as null
                shares[name] = (part / whole).tolist()
    return shares
