"""Muon for matrices that are stacked over layers. It takes the steps of `torch.optim.Muon` with `match_rms_adamw`.

`optax.contrib.muon` corrects its momentum's bias, gives its Adam Nesterov momentum, and holds all layers' products.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

_MOMENTUM = 0.95
_ITERATIONS = 5
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ADAMW_RMS = 0.2  # the usual size of an entry of AdamW's update, in units of the learning rate


def for_stacks(learning_rate: Any, weight_decay: float) -> optax.GradientTransformation:
    """Every weight that it gets must be [layers, out, in], or [layers, experts, out, in]."""
    return optax.chain(
        optax.trace(_MOMENTUM, nesterov=True),
        optax.stateless_with_tree_map(lambda stack, _: _directions(stack)),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(learning_rate),
    )


def _directions(stack: jax.Array) -> jax.Array:
    """A layer at a time and in place. `jax.lax.map` would hold a second stack."""
    of_layer = _direction if stack.ndim == 3 else jax.vmap(_direction)
    return jax.lax.fori_loop(0, len(stack), lambda i, stack: stack.at[i].set(of_layer(stack[i])), stack)


def _direction(momentum: jax.Array) -> jax.Array:
    """An orthogonal matrix's entries have the size 1 / √(its longer side), which this scales to that of AdamW's."""
    rows, columns = momentum.shape
    orthogonal = _orthogonalised(momentum.T).T if rows > columns else _orthogonalised(momentum)
    return _ADAMW_RMS * math.sqrt(max(rows, columns)) * orthogonal


def _orthogonalised(wide: jax.Array) -> jax.Array:
    """Newton-Schulz: keeps the singular vectors, and brings the singular values near 1."""
    a, b, c = _COEFFICIENTS

    def iteration(_: int, x: jax.Array) -> jax.Array:
        gram = x @ x.T
        return a * x + (b * gram + c * gram @ gram) @ x

    return jax.lax.fori_loop(0, _ITERATIONS, iteration, wide / jnp.maximum(jnp.linalg.norm(wide), 1e-7))
