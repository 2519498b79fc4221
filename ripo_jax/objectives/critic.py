"""PPO's advantages from a critic's values, and the critic's own loss."""

import dataclasses

import jax
import jax.numpy as jnp

from ripo_jax.core.fields import Positive, Share
from ripo_jax.objectives.advantages import Advantage
from ripo_jax.objectives.averages import mean
from ripo_jax.objectives.batch import Batch

_Later = tuple[jax.Array, jax.Array, jax.Array]  # the reward not yet given out, and V and g of the next live token


@dataclasses.dataclass(frozen=True)
class Gae(Advantage):
    """Generalised advantage estimation, whitened over all live tokens. It also gives the batch its `returns`.

    Backwards over live tokens, g_t = reward_t + γ·V_next − V_t + γ·λ·g_next, with the reward on the last of them.
    """

    gamma: Share = 1.0
    lam: Share = 1.0
    value_clip: Positive | None = 0.5  # the trainer passes it to `value_loss`

    def __call__(self, rewards: jax.Array, batch: Batch) -> Batch:
        values = batch.required("values")
        zeros = jnp.zeros_like(rewards)
        by_position = (jnp.moveaxis(values, -1, 0), jnp.moveaxis(batch.mask, -1, 0))
        _, g = jax.lax.scan(self._step_back, (rewards, zeros, zeros), by_position, reverse=True)
        g = jnp.moveaxis(g, 0, -1)
        return batch.replace(advantages=_whitened(g, batch.mask), returns=jnp.where(batch.mask, g + values, 0))

    def _step_back(self, later: _Later, token: tuple[jax.Array, jax.Array]) -> tuple[_Later, jax.Array]:
        reward, next_value, next_g = later
        value, live = token
        g = reward + self.gamma * next_value - value + self.gamma * self.lam * next_g
        return (jnp.where(live, 0, reward), jnp.where(live, value, next_value), jnp.where(live, g, next_g)), g


def value_loss(new_values: jax.Array, batch: Batch, clip: float | None = 0.5) -> jax.Array:
    """The critic's loss, ½·token_mean(max((V' − returns)², (W − returns)²)).

    V' is `new_values`, and W is V' held within `clip` of the batch's values.
    """
    batch = batch.cleaned(new_values.dtype)
    new = jnp.where(batch.mask, new_values, 0)
    old = batch.required("values")
    returns = batch.required("returns")
    held = new if clip is None else jnp.clip(new, old - clip, old + clip)
    return mean(jnp.maximum((new - returns) ** 2, (held - returns) ** 2), batch.mask) / 2


def _whitened(x: jax.Array, mask: jax.Array) -> jax.Array:
    centred = jnp.where(mask, x - mean(x, mask), 0)
    variance = jnp.sum(centred**2) / jnp.maximum(mask.sum() - 1, 1)
    return centred / jnp.sqrt(variance + 1e-8)
