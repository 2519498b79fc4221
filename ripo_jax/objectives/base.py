"""What all objectives share, and what each tells the trainer."""

import abc
import dataclasses
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ripo_jax.errors import UserError
from ripo_jax.fields import AboveOne, Count, PositiveShare
from ripo_jax.objectives.batch import Batch

Metrics = dict[str, jax.Array]
Fractions = dict[str, tuple[jax.Array, jax.Array]]  # (part, whole), so that updates can be pooled


class Cuts(NamedTuple):
    """Which tokens each bound holds."""

    low: jax.Array
    high: jax.Array
    dual: jax.Array


@dataclasses.dataclass(frozen=True)
class Objective(abc.ABC):
    """A loss to minimise. Its dataclass fields are its parameters, and the keys of `config.objective`."""

    micro_groups: Count | None = None  # average the loss over chunks of this many groups, as the released codes do
    tis_cap: AboveOne | None = None  # weigh each token's gradient by min(exp(old − sampler_logp), tis_cap)
    dynamic_sampling: bool = False  # the trainer draws more prompts until enough groups have mixed rewards:
    min_mixed: PositiveShare = 1.0  # this share of them,
    max_rounds: Count = 10  # within this many rounds

    def __call__(self, logp: jax.Array, batch: Batch) -> tuple[jax.Array, Metrics]:
        """The loss and its metrics, for the current policy's log-probabilities [Q, G, T]."""
        logp, batch = self.inputs(logp, batch)
        if self.tis_cap:
            weight = jnp.minimum(jnp.exp(batch.old_logp - batch.required("sampler_logp")), self.tis_cap)
            logp = jax.lax.stop_gradient(logp) + weight * (logp - jax.lax.stop_gradient(logp))
        return self._in_chunks(logp, batch, self.micro_groups) if self.micro_groups else self.loss(logp, batch)

    def inputs(self, logp: jax.Array, batch: Batch) -> tuple[jax.Array, Batch]:
        """The arguments as `loss` gets them: checked, prepared, with a boolean mask and 0 in every masked place."""
        chex.assert_equal_shape([logp, batch.mask])
        dtype = jnp.promote_types(jnp.result_type(logp), jnp.float32)
        batch = batch.cleaned(dtype)
        if not isinstance(batch.rewards, jax.core.Tracer):
            self.check_rewards(batch.rewards[batch.present])
        return jnp.where(batch.mask, logp, 0).astype(dtype), self.prepare(batch)

    def _in_chunks(self, logp: jax.Array, batch: Batch, size: int) -> tuple[jax.Array, Metrics]:
        """The mean over consecutive chunks, each weighted by its share of the answers."""
        if len(logp) % size:
            raise UserError(f"objective.micro_groups is {size}, but must divide a mini-batch's {len(logp)} groups.")

        def one(logp: jax.Array, chunk: Batch, index: jax.Array) -> tuple[jax.Array, Metrics]:
            key = None if batch.key is None else jax.random.fold_in(batch.key, index)
            return self.loss(logp, chunk.replace(key=key, state=batch.state))

        logp, chunks = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), (logp, batch.groups()))
        weights = chunks.present.sum((1, 2)).astype(logp.dtype) / jnp.maximum(batch.present.sum(), 1)
        return jax.tree.map(lambda x: jnp.tensordot(weights, x, 1), jax.vmap(one)(logp, chunks, jnp.arange(len(logp))))

    @abc.abstractmethod
    def loss(self, logp: jax.Array, batch: Batch) -> tuple[jax.Array, Metrics]:
        """The formula itself, on what `inputs` returns."""

    def initial_state(self, problems: int) -> Any:
        """`Batch.state` at the start of a run on this many problems: arrays, which checkpoints keep."""
        return None

    def prepare(self, batch: Batch) -> Batch:
        """Adds what is computed once from all of a step's groups, before they are cut into mini-batches."""
        return batch

    def next_state(self, logp: jax.Array, batch: Batch) -> Any:
        """`Batch.state` after an update on this mini-batch."""
        return batch.state

    @property
    def separable(self) -> bool:
        """Whether an answer's gradient needs no other answer's new log-probs. If not, a forward pass comes first."""
        return False

    @property
    def needs_reference(self) -> bool:
        return False

    @property
    def needs_critic(self) -> bool:
        """If so it reads `Batch.values`, `prepare` gives the critic's targets, and it has a `value_clip`."""
        return False

    def idle(self, batch: Batch) -> jax.Array:
        """[Q, G] answers of a prepared batch that add 0 whatever their new log-probs, so the trainer may skip them."""
        return ~batch.present

    def cuts(self, logp: jax.Array, batch: Batch) -> Cuts:
        """The tokens that each bound holds, for what `inputs` returns."""
        return Cuts(*[jnp.zeros_like(batch.mask)] * 3)

    def fractions(self, logp: jax.Array, batch: Batch) -> Fractions:
        """Metrics that a mean over updates would distort, for what `inputs` returns."""
        return {}

    def outcomes(self, rewards: Any) -> Any:
        """Rewards as it tells them apart. A group is mixed if these differ."""
        return rewards

    def unused(self) -> set[str]:
        """The parameters that the other parameters' values leave without effect."""
        return set() if self.dynamic_sampling else {"min_mixed", "max_rounds"}

    def check_rewards(self, rewards: ArrayLike) -> None:  # noqa: B027
        """Raises a `UserError` if the objective is not defined for these rewards."""


def require_two_values(rewards: ArrayLike, method: str, fix: str) -> None:
    if len(values := np.unique(rewards)) > 2:
        raise UserError(
            f"{method} splits answers into right and wrong, but these rewards take {len(values)} values from "
            f"{values[0]:g} to {values[-1]:g}. {fix}"
        )


def merged(ours: dict[str, Any], objective: dict[str, Any]) -> dict[str, Any]:
    """Both sets of metrics. One of the objective's whose name is taken gets a prefix."""
    return ours | {f"objective_{name}" if name in ours else name: value for name, value in objective.items()}
