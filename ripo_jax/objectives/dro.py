"""How DisCO weighs a group's negatives: by softmax(s/τ), or equally when τ is None."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp

from ripo_jax.core.fields import Positive
from ripo_jax.objectives.averages import mean
from ripo_jax.objectives.base import Metrics

Tau = jax.Array | float | None

_ROUNDING = 1e-5  # scores closer than this share of their size differ by float32 rounding alone


@dataclasses.dataclass(frozen=True)
class Temperature:
    """The choice of τ: a constant, or with `radius` one found for each mini-batch."""

    tau: Positive | Literal["default"] = "default"  # default: the one that suits the score
    radius: Positive | None = None  # see `tau_for_radius`

    def __call__(self, scores: jax.Array, negative: jax.Array, default: float) -> tuple[Tau, Metrics]:
        constant = default if self.tau == "default" else self.tau
        if self.radius is None:
            return constant, {}
        found = tau_for_radius(scores, negative, self.radius, constant)
        return found, {"tau": found}


def normalised(weights: jax.Array) -> jax.Array:
    """Weights that sum to 1, or all 0."""
    return weights / jnp.where(weights.any(), weights.sum(), 1)


def soft_maximum(scores: jax.Array, weights: jax.Array, tau: Tau) -> jax.Array:
    """τ·log Σ w·exp(s/τ), with the weights [G] normalised. A large τ puts the sum near 1, where log1p is precise."""
    weights = normalised(weights.astype(scores.dtype))
    if tau is None:
        return jnp.sum(weights * scores)
    top, below = _from_top(scores, weights > 0)
    total = jnp.sum(weights * jnp.exp(below / tau))
    less_one = jnp.sum(weights * jnp.expm1(below / tau))
    near_one = less_one > -0.5
    logs = jnp.log1p(jnp.where(near_one, less_one, 0)) + jnp.log(jnp.where(near_one, 1, total))
    return top + tau * logs


def softmax(scores: jax.Array, negative: jax.Array, tau: Tau) -> jax.Array:
    """The weight of each negative, and 0 for the other answers."""
    _, below = _from_top(scores, negative)
    return normalised(negative * jnp.exp(below / (jnp.inf if tau is None else tau)))


def effective_count(scores: jax.Array, negative: jax.Array, tau: Tau) -> jax.Array:
    """1/Σw²: the number of negatives when they weigh the same, and 1 when one has all the weight."""
    return 1 / jnp.sum(softmax(scores, negative, tau) ** 2)


def tau_for_radius(scores: jax.Array, negative: jax.Array, radius: float, default: jax.Array | float) -> jax.Array:
    """The τ at which KL(the negatives' weights ‖ uniform) averages `radius`, over groups with two or more of them.

    This is ripo_jax's own extension. It carries no gradient. Where no τ reaches the radius, or the scores [Q, G]
    differ only by rounding, it is `default`.
    """
    scores = jax.lax.stop_gradient(scores)
    count = negative.sum(-1)
    negative &= (count >= 2)[:, None]
    rounding = _ROUNDING * jnp.where(negative, jnp.abs(scores), 0).max()
    _, below = jax.vmap(_from_top)(scores, negative)
    spreads = -below.min(-1)
    scores = jnp.where((spreads > rounding)[:, None], scores, 0)

    def too_sharp(log_tau: jax.Array) -> jax.Array:
        weights = jax.vmap(softmax, (0, 0, None))(scores, negative, jnp.exp(log_tau))
        return mean(jax.scipy.special.xlogy(weights, weights * count[:, None]).sum(-1), count >= 2) > radius

    def halve(_: jax.Array, ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        middle = (ends[0] + ends[1]) / 2
        sharp = too_sharp(middle)
        return jnp.where(sharp, middle, ends[0]), jnp.where(sharp, ends[1], middle)

    # The divergence falls as τ grows, so bisection finds it.
    low = jnp.log(rounding / 100)
    high = jnp.log(spreads.max() * 1e6)
    log_tau, _ = jax.lax.fori_loop(0, 50, halve, (low, high))
    return jnp.where((spreads.max() > rounding) & too_sharp(low), jnp.exp(log_tau), default)


def _from_top(scores: jax.Array, chosen: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The largest chosen score, and how far each chosen one is from it; 0 for the others."""
    top = jax.lax.stop_gradient(jnp.where(chosen, scores, scores.min()).max())
    return top, jnp.where(chosen, scores - top, 0)
