"""Matrix products, at the precision of their operands on every back end."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

_FEW_ROWS = 128


def contract(spec: str, a: jax.Array, b: jax.Array, out: DTypeLike = jnp.float32) -> jax.Array:
    """An einsum."""
    return jnp.einsum(spec, a, b, precision=precision(a), preferred_element_type=out)


def precision(operand: jax.Array) -> jax.lax.Precision | None:
    """Left to their defaults, GPUs and TPUs would round float32 operands to 10 or 7 bits."""
    return jax.lax.Precision.HIGHEST if operand.dtype == jnp.float32 else None


def on_cpu() -> bool:
    return _device_kind() == "cpu"


def on_tpu() -> bool:
    return _device_kind().upper().startswith("TPU")


def _device_kind() -> str:
    """Of the device that is compiled for, which need not be present."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return device.device_kind if device else jax.default_backend()


def linear(x: jax.Array, matrix: jax.Array, out: DTypeLike | None = None) -> jax.Array:
    """`x @ matrix.T`, for x [..., in] and matrix [out, in]."""
    out = out or x.dtype
    if not on_cpu():
        return contract("...i,oi->...o", x, matrix, out)
    rows = x.reshape(-1, x.shape[-1])  # with more axes, the matrix's gradient would first copy a transpose
    if len(rows) > _FEW_ROWS:
        return contract("ni,oi->no", rows, matrix, out).reshape(*x.shape[:-1], -1)
    # With few rows a CPU is much faster at `matrix @ x.T`. The barriers stop XLA from turning it back.
    columns = jax.lax.optimization_barrier(rows.T)
    product = jax.lax.optimization_barrier(contract("oi,in->on", matrix, columns, out))
    return product.T.reshape(*x.shape[:-1], -1)
