"""The (data, fsdp, tensor) mesh, and the one table that maps logical axes onto it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from ripo_jax.cluster import device_order
from ripo_jax.core.errors import UserError

Axes = tuple[str | None, ...]
Tree = TypeVar("Tree")

MESH_AXES = ("data", "fsdp", "tensor")
RULES: dict[str, tuple[str, ...]] = {
    "rows": ("data", "fsdp"),
    "tokens": ("tensor",),  # between a layer's products, where nothing else can be cut
    "embed": ("fsdp",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "experts": ("tensor",),
    "spread experts": ("fsdp", "tensor"),  # in a sampler whose replicas share one copy of them
    "vocab": ("tensor",),
}
_AUTO = (AxisType.Auto,) * len(MESH_AXES)


def mesh_shape(
    devices: int, data: int = 1, fsdp: int | None = None, tensor: int = 1, width: int = 0, slices: int = 1
) -> tuple[int, int, int]:
    """The sizes of the mesh's axes: data, fsdp and tensor.

    Unless given, `fsdp` takes every device that is left in a TPU slice, as far as it divides the model's `width`.
    Only `data` spans slices. The others exchange arrays in every layer, and the network between slices is slow.
    """
    in_slice = devices // slices
    least = (fsdp or 1) * tensor
    if slices > 1 and in_slice % least:
        raise UserError(
            f"mesh.fsdp × mesh.tensor is {least}, but must divide the {in_slice} devices of "
            f"one TPU slice, since only mesh.data may span the {slices} slices. Lower it, or use larger slices."
        )
    if not fsdp:
        data = math.lcm(data, slices)
        left = max(devices // (data * tensor), 1)
        fsdp = math.gcd(left, width)
        data *= left // fsdp
    shape = (data, fsdp, tensor)
    if math.prod(shape) != devices:
        raise UserError(
            f"mesh.data × mesh.fsdp × mesh.tensor is {' × '.join(map(str, shape))}, "
            f"but must equal the number of devices, which is {devices}."
        )
    return shape


def make_mesh(devices: Sequence[jax.Device], data: int = 1, fsdp: int | None = None, tensor: int = 1) -> Mesh:
    shape = mesh_shape(len(devices), data, fsdp, tensor, slices=len(device_order.slices(devices)))
    order = device_order.ordered(devices, fsdp=shape[1], tensor=shape[2])
    return Mesh(np.array(order).reshape(shape), MESH_AXES, _AUTO)


def regrouped(mesh: Mesh, tensor: int, fsdp: int = 1) -> Mesh:
    """A mesh of another shape. It keeps the devices' order, as all the arrays of one program must."""
    return Mesh(mesh.devices.reshape(-1, fsdp, tensor), MESH_AXES, _AUTO)


def abstract_mesh(shape: tuple[int, int, int]) -> AbstractMesh:
    return AbstractMesh(shape, MESH_AXES, _AUTO)


def ways(mesh: Mesh | AbstractMesh, axis: str) -> int:
    """Into how many parts the mesh cuts a logical axis."""
    return math.prod(mesh.shape[name] for name in RULES[axis])


def named(mesh: Mesh | AbstractMesh, axes: Axes, sizes: Sequence[int]) -> NamedSharding:
    """The sharding of an array with these logical axes. An axis that the mesh does not divide is replicated."""
    return NamedSharding(mesh, spec(mesh, axes, sizes))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def put(tree: Tree, placed: NamedSharding) -> Tree:
    """Places values that every host has. Across hosts, `jax.device_put` would send them round to compare them."""

    def one(x: Any) -> jax.Array:
        if placed.is_fully_addressable or getattr(x, "sharding", None) == placed:
            return jax.device_put(x, placed)
        if isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(one(jax.random.key_data(x)))
        return jax.make_array_from_callback(np.shape(x), placed, np.asarray(x).__getitem__)

    return jax.tree.map(one, tree)


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Pins an intermediate value to the mesh of the enclosing `jax.set_mesh`, if there is one."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or mesh.size == 1 or not mesh.auto_axes:
        return x
    return jax.lax.with_sharding_constraint(x, spec(mesh, axes, x.shape))


def per_device(function: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
    """Has each device of the enclosing mesh run the function on its own part, as these specs cut the arrays."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or mesh.size == 1:
        return function
    return jax.shard_map(function, in_specs=inputs, out_specs=outputs, axis_names={*mesh.auto_axes}, check_vma=False)


def current_ways(axis: str) -> int:
    """`ways` in the enclosing mesh, if there is one."""
    mesh = jax.sharding.get_abstract_mesh()
    return 1 if mesh.empty else ways(mesh, axis)


def current_spec(sizes: Sequence[int], *axes: str | None) -> PartitionSpec:
    """`spec` in the enclosing mesh, if there is one."""
    mesh = jax.sharding.get_abstract_mesh()
    return PartitionSpec(*[None] * len(sizes)) if mesh.empty else spec(mesh, axes, sizes)


def spec(mesh: Mesh | AbstractMesh, axes: Axes, sizes: Sequence[int]) -> PartitionSpec:
    def rule(axis: str | None, size: int) -> tuple[str, ...] | None:
        if axis is None or size % ways(mesh, axis):
            return None
        return tuple(name for name in RULES[axis] if name not in mesh.manual_axes) or None

    return PartitionSpec(*(rule(axis, size) for axis, size in zip(axes, sizes, strict=True)))
