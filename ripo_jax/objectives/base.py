"""What every objective is given, and what it tells the trainer."""

import abc
import dataclasses
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ripo_jax.errors import UserError

Metrics = dict[str, jax.Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """A mini-batch. Masked positions may hold anything, NaN included.

    An answer with no live token is absent: it is in no sum, no count and no group statistic. So is a group of them.
    """

    old_logp: jax.Array  # [Q, G, T] under the policy that sampled
    mask: jax.Array  # [Q, G, T] true or 1 on live tokens; it may have holes
    rewards: jax.Array  # [Q, G]
    ref_logp: jax.Array | None = None  # [Q, G, T] under the frozen reference policy
    entropy: jax.Array | None = None  # [Q, G, T] of the current policy; it carries gradient

    @property
    def present(self) -> jax.Array:
        """[..., G] which answers have a live token."""
        return self.mask.any(-1)

    def replace(self, **changes: Any) -> "Batch":
        return dataclasses.replace(self, **changes)

    def required(self, name: str) -> jax.Array:
        """An optional field that the objective cannot do without."""
        if (value := getattr(self, name)) is None:
            raise UserError(f"With these parameters the objective needs Batch.{name}.")
        return value


@dataclasses.dataclass(frozen=True)
class Objective(abc.ABC):
    """A loss to minimise. Its dataclass fields are its parameters, and the keys of `config.objective`."""

    def __call__(self, logp: jax.Array, batch: Batch) -> tuple[jax.Array, Metrics]:
        """The loss and its metrics, for the current policy's log-probabilities [Q, G, T]."""
        chex.assert_rank(logp, 3)
        chex.assert_equal_shape(jax.tree.leaves([logp, batch.replace(rewards=None)]))
        chex.assert_shape(batch.rewards, logp.shape[:2])
        dtype = jnp.promote_types(jnp.result_type(logp), jnp.float32)
        mask = jnp.asarray(batch.mask).astype(bool)

        def clean(x: jax.Array) -> jax.Array:
            return jnp.where(mask if x.ndim == 3 else mask.any(-1), x, 0).astype(dtype)

        entropy, constants = batch.entropy, jax.lax.stop_gradient(batch)
        return self.loss(clean(logp), jax.tree.map(clean, constants.replace(entropy=entropy)).replace(mask=mask))

    @abc.abstractmethod
    def loss(self, logp: jax.Array, batch: Batch) -> tuple[jax.Array, Metrics]:
        """As `__call__`, but the mask is boolean and everything masked is 0."""

    @property
    def separable(self) -> bool:
        """Whether an answer's gradient needs no other answer's new log-probs. If not, a forward pass comes first."""
        return False

    @property
    def needs_reference(self) -> bool:
        return False

    def idle(self, batch: Batch) -> jax.Array:
        """[Q, G] answers that add 0 to the loss whatever their new log-probs, so that the trainer may skip them."""
        return ~batch.present

    def unused(self) -> set[str]:
        """The parameters that the other parameters' values leave without effect."""
        return set()

    def check_rewards(self, rewards: ArrayLike) -> None:  # noqa: B027
        """Raises a `UserError` if the objective is not defined for these rewards."""
