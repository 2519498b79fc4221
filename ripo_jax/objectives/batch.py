"""What every objective is given."""

import dataclasses
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ripo_jax.core.errors import UserError

_PER_TOKEN = ("old_logp", "ref_logp", "sampler_logp", "entropy", "values", "returns", "importance")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """An objective's inputs: Q groups of G answers of up to T tokens.

    Masked positions may hold anything, NaN included.
    An answer with no live token is absent: it is in no sum, no count and no group statistic. So is a group of them.

    The trainer gives a token that was carried from an earlier step as if the policy at this step's start had drawn it:
    `old_logp` and `sampler_logp` are that policy's. It makes up for that by scaling the token's gradient by its
    `importance`, so an objective need not.
    """

    old_logp: jax.Array  # [Q, G, T] under the policy at the step's start, which sampled
    mask: jax.Array  # [Q, G, T] true or 1 on live tokens; it may have holes
    rewards: jax.Array  # [Q, G]
    ref_logp: jax.Array | None = None  # [Q, G, T] under the frozen reference policy
    entropy: jax.Array | None = None  # [Q, G, T] of the current policy; the only field that carries gradient
    sampler_logp: jax.Array | None = None  # [Q, G, T] as the sampler computed them, which `old_logp` need not be
    values: jax.Array | None = None  # [Q, G, T] the critic's, at the step's start
    advantages: jax.Array | None = None  # [Q, G] or [Q, G, T]; the clipped family computes them unless given
    returns: jax.Array | None = None  # [Q, G, T] the critic's targets, from `Objective.prepare`
    levels: jax.Array | None = None  # [Q, G] 1 right, 2 wrong, 3 could not be graded, 4 no answer in the right format
    problems: jax.Array | None = None  # [Q] each group's index in the training set
    # [Q, G, T] the capped importance weights of carried tokens, and 1 on the others; None without carrying
    importance: jax.Array | None = dataclasses.field(default=None, kw_only=True)
    # The rest belong to no group.
    key: jax.Array | None = None  # for an objective that draws at random
    state: Any = None  # whatever the objective keeps between updates
    max_len: int | None = dataclasses.field(default=None, metadata={"static": True})  # the generation limit

    @property
    def present(self) -> jax.Array:
        """[..., G] which answers have a live token."""
        return self.mask.any(-1)

    def replace(self, **changes: Any) -> "Batch":
        return dataclasses.replace(self, **changes)

    def required(self, name: str) -> Any:
        """An optional field that the objective cannot do without."""
        if (value := getattr(self, name)) is None:
            raise UserError(f"With these parameters the objective needs Batch.{name}.")
        return value

    def as_if_fresh(self, x: jax.Array) -> jax.Array:
        """[Q, G, T] values times their `importance`, so that their mean estimates that over the old policy's tokens.

        The gradient stays that of `x`, since the trainer scales it.
        """
        return x if self.importance is None else x + jax.lax.stop_gradient((self.importance - 1) * x)

    def groups(self) -> "Batch":
        """A copy with only the arrays that have a leading axis of groups, which `jax.vmap` can map over."""
        return self.replace(key=None, state=None)

    def map(self, function: Callable[[jax.Array], jax.Array]) -> "Batch":
        """A copy with `function` applied to each array that has a leading axis of groups."""
        return jax.tree.map(function, self.groups()).replace(key=self.key, state=self.state)

    def cleaned(self, dtype: DTypeLike) -> "Batch":
        """A copy with a boolean mask, 0 in every masked place, and no gradient but the entropy's."""
        mask = jnp.asarray(self.mask).astype(bool)
        chex.assert_rank(mask, 3)
        chex.assert_shape(self.rewards, mask.shape[:2])
        changes = {}
        for name in (*_PER_TOKEN, "rewards", "advantages"):
            if (x := getattr(self, name)) is not None:
                live = mask if name in _PER_TOKEN or x.ndim == 3 else mask.any(-1)
                chex.assert_equal_shape([x, live], custom_message=f"Batch.{name}")
                x = jnp.where(live, x, 0).astype(dtype)
                changes[name] = x if name == "entropy" else jax.lax.stop_gradient(x)
        return self.replace(mask=mask, **changes)
