"""PPO's advantages from a critic's values, and the critic's own loss."""

import jax
import jax.numpy as jnp

from ripo_jax.objectives.averages import mean
from ripo_jax.objectives.batch import Batch


def gae(
    rewards: jax.Array, values: jax.Array, mask: jax.Array, gamma: float, lam: float
) -> tuple[jax.Array, jax.Array]:
    """Advantages, whitened over all live tokens, and returns: [Q, G, T] each.

    Backwards over live tokens, g_t = reward_t + γ·V_next − V_t + γ·λ·g_next, with the reward on the last of them.
    """
    Carry = tuple[jax.Array, jax.Array, jax.Array]

    def step(carry: Carry, token: tuple[jax.Array, jax.Array]) -> tuple[Carry, jax.Array]:
        (reward, next_value, next_g), (value, live) = carry, token
        g = reward + gamma * next_value - value + gamma * lam * next_g
        return (jnp.where(live, 0, reward), jnp.where(live, value, next_value), jnp.where(live, g, next_g)), g

    zeros, tokens = jnp.zeros_like(rewards), (jnp.moveaxis(values, -1, 0), jnp.moveaxis(mask, -1, 0))
    g = jnp.moveaxis(jax.lax.scan(step, (rewards, zeros, zeros), tokens, reverse=True)[1], 0, -1)
    centred = jnp.where(mask, g - mean(g, mask), 0)
    variance = jnp.sum(centred**2) / jnp.maximum(mask.sum() - 1, 1)
    return centred / jnp.sqrt(variance + 1e-8), jnp.where(mask, g + values, 0)


def value_loss(new_values: jax.Array, batch: Batch, clip: float | None = 0.5) -> jax.Array:
    """½·token_mean(max((V' − returns)², (W − returns)²)), where W is V' held within `clip` of the batch's values."""
    batch = batch.cleaned(new_values.dtype)
    new, old, returns = jnp.where(batch.mask, new_values, 0), batch.required("values"), batch.required("returns")
    held = new if clip is None else jnp.clip(new, old - clip, old + clip)
    return mean(jnp.maximum((new - returns) ** 2, (held - returns) ** 2), batch.mask) / 2
