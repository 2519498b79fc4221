"""How DisCO tells positive answers from negative ones."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ripo_jax.objectives.advantages import highest, is_mixed, lowest
from ripo_jax.objectives.base import require_two_values
from ripo_jax.objectives.batch import Batch


@dataclasses.dataclass(frozen=True)
class BinaryLabels:
    """The paper's labels: an answer is right or wrong."""

    threshold: float | None = None  # rewards above it are positive; two-valued rewards need none

    def positive(self, batch: Batch) -> jax.Array:
        return batch.rewards > (lowest(batch.rewards, batch.present) if self.threshold is None else self.threshold)

    def outcomes(self, rewards: Any) -> Any:
        return rewards if self.threshold is None else 1.0 * (rewards > self.threshold)

    def check_rewards(self, rewards: ArrayLike) -> None:
        if self.threshold is None:
            fix = "Set objective.threshold, above which a reward is right, or objective.graded=true."
            require_two_values(rewards, "DisCO", fix)

    def nan_if_undefined(self, batch: Batch) -> jax.Array | float:
        """A factor for the loss: NaN for rewards that `check_rewards` would refuse, as it cannot raise under `jit`."""
        if self.threshold is not None:
            return 1.0
        return jnp.where(is_mixed(batch.rewards, batch.present & self.positive(batch)), jnp.nan, 1.0)


@dataclasses.dataclass(frozen=True)
class GradedLabels:
    """Labels for any rewards. The loss ranks every pair, and the metrics count a group's best answers as positive."""

    def positive(self, batch: Batch) -> jax.Array:
        return batch.rewards >= jax.vmap(highest)(batch.rewards, batch.present)[:, None]

    def outcomes(self, rewards: Any) -> Any:
        return rewards

    def check_rewards(self, rewards: ArrayLike) -> None:
        pass

    def nan_if_undefined(self, batch: Batch) -> float:
        return 1.0


def has_both(positive: jax.Array, negative: jax.Array) -> jax.Array:
    """Which groups have both kinds of answer."""
    return positive.any(-1) & negative.any(-1)
