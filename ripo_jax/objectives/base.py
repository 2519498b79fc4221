"""What all objectives share, and what each tells the trainer."""

import abc
import dataclasses
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ripo_jax.core.errors import UserError
from ripo_jax.core.fields import AboveOne, Count, PositiveShare
from ripo_jax.objectives.batch import Batch

Metrics = dict[str, jax.Array]
Fractions = dict[str, tuple[jax.Array, jax.Array]]  # (part, whole), so that updates can be pooled


class Cuts(NamedTuple):
    """Which tokens each bound holds."""

    low: jax.Array
    high: jax.Array
    dual: jax.Array


@dataclasses.dataclass(frozen=True)
class DynamicSampling:
    """A request that the trainer draw more prompts until enough of a step's groups have mixed rewards."""

    min_mixed: PositiveShare = 1.0  # the share of the groups that is enough
    max_rounds: Count = 10  # the run stops if this many rounds of prompts do not give it


@dataclasses.dataclass(frozen=True)
class Objective(abc.ABC):
    """A loss to minimise. Its fields are parameters and parts, which `flat.py` maps to `config.objective`'s keys."""

    micro_groups: Count | None = None  # average the loss over chunks of this many groups, as the released codes do
    tis_cap: AboveOne | None = None  # weigh each token's gradient by min(exp(old − sampler_logp), tis_cap)
    dynamic_sampling: DynamicSampling | None = None

    def __call__(self, logp: jax.Array, batch: Batch) -> tuple[jax.Array, Metrics]:
        """The loss and its metrics, for the current policy's log-probabilities [Q, G, T]."""
        logp, batch = self.inputs(logp, batch)
        if self.tis_cap:
            weight = jnp.minimum(jnp.exp(batch.old_logp - batch.required("sampler_logp")), self.tis_cap)
            logp = scale_gradient(logp, weight)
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

        def chunked(x: jax.Array) -> jax.Array:
            return x.reshape(-1, size, *x.shape[1:])

        chunks = jax.tree.map(chunked, batch.groups())
        results = jax.vmap(one)(chunked(logp), chunks, jnp.arange(len(logp) // size))
        weights = chunks.present.sum((1, 2)).astype(logp.dtype) / jnp.maximum(batch.present.sum(), 1)
        return jax.tree.map(lambda x: jnp.tensordot(weights, x, 1), results)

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
        """Whether it reads `Batch.ref_logp`."""
        return False

    @property
    def needs_critic(self) -> bool:
        """Whether it reads `Batch.values`. If so, `prepare` gives the critic's targets, and `value_clip` is a key."""
        return False

    def idle(self, batch: Batch) -> jax.Array:
        """[Q, G] answers of a prepared batch that add 0 whatever their new log-probs, so the trainer may skip them."""
        return ~batch.present

    def cuts(self, logp: jax.Array, batch: Batch) -> Cuts:
        """The tokens that each bound holds, for what `inputs` returns."""
        none = jnp.zeros_like(batch.mask)
        return Cuts(low=none, high=none, dual=none)

    def fractions(self, logp: jax.Array, batch: Batch) -> Fractions:
        """Metrics that a mean over updates would distort, for what `inputs` returns."""
        return {}

    def outcomes(self, rewards: Any) -> Any:
        """The rewards, with those that the objective treats alike made equal. A group is mixed if these differ."""
        return rewards

    def check_rewards(self, rewards: ArrayLike) -> None:  # noqa: B027
        """Raises a `UserError` if the objective is not defined for these rewards."""


def scale_gradient(x: jax.Array, weight: jax.Array) -> jax.Array:
    """`x`, with the gradient that passes through it multiplied by `weight`."""
    return jax.lax.stop_gradient(x) + weight * (x - jax.lax.stop_gradient(x))


def require_two_values(rewards: ArrayLike, method: str, fix: str) -> None:
    """Raises a `UserError` that names `method` and ends in `fix`, if the rewards take more than two values."""
    values = np.unique(rewards)
    if len(values) > 2:
        raise UserError(
            f"{method} splits answers into right and wrong, but these rewards take {len(values)} values from "
            f"{values[0]:g} to {values[-1]:g}. {fix}"
        )


def merged(ours: dict[str, Any], objective: dict[str, Any]) -> dict[str, Any]:
    """Both sets of metrics. One of the objective's whose name is taken gets a prefix."""
    return ours | {f"objective_{name}" if name in ours else name: value for name, value in objective.items()}
