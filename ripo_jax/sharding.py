"""The (data, fsdp, tensor) mesh, and the one table that maps logical axes onto it."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from ripo_jax.errors import UserError

Axes = tuple[str | None, ...]

MESH_AXES = ("data", "fsdp", "tensor")
RULES: dict[str, tuple[str, ...]] = {
    "rows": ("data", "fsdp"),
    "embed": ("fsdp",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
}
_AUTO = (AxisType.Auto,) * len(MESH_AXES)


def make_mesh(devices: Sequence[jax.Device], data: int = 1, fsdp: int | None = None, tensor: int = 1) -> Mesh:
    """The trainer's mesh. Unless given, `fsdp` takes every device that is left."""
    shape = (data, fsdp or max(len(devices) // (data * tensor), 1), tensor)
    if math.prod(shape) != len(devices):
        raise UserError(
            f"mesh.data × mesh.fsdp × mesh.tensor is {' × '.join(map(str, shape))}, "
            f"but must equal the number of devices, which is {len(devices)}."
        )
    return jax.make_mesh(shape, MESH_AXES, axis_types=_AUTO, devices=devices)


def sampler_mesh(mesh: Mesh, tensor: int) -> Mesh:
    """The same devices as replicas of `tensor` each. It has no FSDP, which would gather every weight per token."""
    if mesh.size % tensor:
        raise UserError(f"rollout.tensor is {tensor}, but must divide the number of devices, which is {mesh.size}.")
    return Mesh(np.reshape(mesh.devices, (-1, 1, tensor)), MESH_AXES, axis_types=_AUTO)


def device_memory(mesh: Mesh) -> int | None:
    """The bytes that JAX may use on one accelerator; None on a CPU."""
    return (mesh.devices.flat[0].memory_stats() or {}).get("bytes_limit")


def ways(mesh: Mesh | AbstractMesh, axis: str) -> int:
    """Into how many parts the mesh cuts a logical axis."""
    return math.prod(mesh.shape[name] for name in RULES[axis])


def named(mesh: Mesh, axes: Axes, sizes: Sequence[int]) -> NamedSharding:
    """The sharding of an array with these logical axes. An axis that the mesh does not divide is replicated."""
    return NamedSharding(mesh, _spec(mesh, axes, sizes))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Pins an intermediate value to the mesh of the enclosing `jax.set_mesh`, if there is one."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or mesh.size == 1 or not mesh.auto_axes:
        return x
    return jax.lax.with_sharding_constraint(x, _spec(mesh, axes, x.shape))


def _spec(mesh: Mesh | AbstractMesh, axes: Axes, sizes: Sequence[int]) -> PartitionSpec:
    def rule(axis: str | None, size: int) -> tuple[str, ...] | None:
        if axis is None or size % ways(mesh, axis):
            return None
        return tuple(name for name in RULES[axis] if name not in mesh.manual_axes) or None

    return PartitionSpec(*(rule(axis, size) for axis, size in zip(axes, sizes, strict=True)))
