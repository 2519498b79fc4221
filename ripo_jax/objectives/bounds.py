"""Ratio bounds (lo, hi) that depend on a token's old probability p. They start from log p, so p cannot underflow."""

import jax
import jax.numpy as jnp

Bounds = tuple[jax.Array | float, jax.Array | float]


def ripo(
    old_logp: jax.Array, delta_low: float, delta_high: float, floor: float | None, ceiling: float | None
) -> Bounds:
    """1 ∓ sqrt(δ/p): the ratios r at which p·(r − 1)² = δ (arXiv 2607.10169).

    The floor and ceiling are the released code's; the paper's equation has neither.
    """
    scale = jnp.exp(-old_logp / 2)  # 1/sqrt(p)
    return jnp.clip(1 - delta_low**0.5 * scale, min=floor), jnp.clip(1 + delta_high**0.5 * scale, max=ceiling)


def dcpo(old_logp: jax.Array, eps_low: float, eps_high: float, ceiling: float | None) -> Bounds:
    """½ + ½·sqrt(1 ∓ 4·eps/p): the ratios r at which p·r·|r − 1| = eps."""
    scale = 4 * jnp.exp(-old_logp)
    low, high = jnp.sqrt(jnp.maximum(1 - eps_low * scale, 0)), jnp.sqrt(1 + eps_high * scale)
    return (1 + low) / 2, jnp.clip((1 + high) / 2, max=ceiling)
