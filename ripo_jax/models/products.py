"""Matrix products, at the precision of their operands on every back end."""

import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

_FEW_ROWS = 128


def contract(spec: str, a: jax.Array, b: jax.Array, out: DTypeLike = jnp.float32) -> jax.Array:
    """An einsum. Left to their defaults, GPUs and TPUs would round float32 operands to 10 or 7 bits."""
    precision = jax.lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=out)


def linear(x: jax.Array, matrix: jax.Array, out: DTypeLike | None = None) -> jax.Array:
    """`x @ matrix.T`, for x [..., in] and matrix [out, in]."""
    out = out or x.dtype
    device = jax.sharding.get_abstract_mesh().abstract_device  # the one compiled for, which need not be present
    if (device.device_kind if device else jax.default_backend()) != "cpu" or math.prod(x.shape[:-1]) > _FEW_ROWS:
        return contract("...i,oi->...o", x, matrix, out)
    # With few rows a CPU is much faster at `matrix @ x.T`. The barriers stop XLA from turning it back.
    columns = jax.lax.optimization_barrier(x.reshape(-1, x.shape[-1]).T)
    product = jax.lax.optimization_barrier(contract("oi,in->on", matrix, columns, out))
    return product.T.reshape(*x.shape[:-1], -1)
