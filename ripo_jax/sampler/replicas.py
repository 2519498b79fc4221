"""The sampler's copy of the weights: whole, or cut within a host. FSDP would gather every weight for every token.

Only experts may be spread over several replicas, which then send each other their tokens.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from ripo_jax.cluster import sharding
from ripo_jax.models import weights
from ripo_jax.models.architecture import Architecture
from ripo_jax.models.transformer import Transformer, Weights, is_of_mlp

_AXES: dict[str | None, str | None] = {"embed": None, "experts": "spread experts"}  # in the place of the trainer's


class Replicas:
    """The trainer's devices, in groups of `tensor`. A mesh keeps each host's together, so a group has one host."""

    def __init__(
        self, arch: Architecture, mesh: Mesh, dtype: DTypeLike, tensor: int, unrolled: bool, spread: int
    ) -> None:
        """So many replicas as `spread` share one copy of the experts."""
        self._arch = arch
        self._trainer = mesh
        self._dtype = dtype
        self._unrolled = unrolled
        self.mesh = sharding.regrouped(mesh, tensor, fsdp=spread)
        firsts = self.mesh.devices[..., 0].flat
        self.own = [r for r, device in enumerate(firsts) if device.process_index == jax.process_index()]
        placed = _shardings(arch, self.mesh)
        placed = self._by_layer(placed, lambda whole, _: NamedSharding(self.mesh, PartitionSpec(*whole.spec[1:])))
        self._copy = jax.jit(self._cast, out_shardings=placed)

    def __len__(self) -> int:
        return sharding.ways(self.mesh, "rows")

    def copy(self, model: Transformer) -> Transformer:
        as_it_is = self.mesh.size == 1 and not self._unrolled and np.dtype(self._dtype) == np.float32
        return Transformer(self._arch, model.weights if as_it_is else self._copy(model.weights))

    @property
    def abstract(self) -> Transformer:
        return Transformer(self._arch, self._copy.eval_shape(self._original()))

    def trace(self) -> jax.stages.Traced:
        return self._copy.trace(self._original())

    def _original(self) -> Weights:
        return weights.abstract(self._arch, self._trainer, self._dtype).weights

    def _cast(self, named: Weights) -> Weights:
        return self._by_layer({name: w.astype(self._dtype) for name, w in named.items()}, lambda w, i: w[i])

    def _by_layer(self, named: Weights, take: Callable[[Any, int], Any]) -> Weights:
        stacked = [name for name, weight in weights.table(self._arch).items() if weight.stacked and self._unrolled]
        return named | {name: [take(named[name], i) for i in range(self._arch.layers)] for name in stacked}


def per_device(arch: Architecture, tensor: int, spread: int = 1) -> int:
    """How many parameters each device of a sampler holds."""
    table = weights.table(arch)
    placed = _shardings(arch, sharding.abstract_mesh((1, spread, tensor)))
    return sum(math.prod(placed[name].shard_shape(weight.shape)) for name, weight in table.items())


def by_replica(model: Transformer) -> Transformer:
    """A sampler's model, with how the replicas cut each weight in its place."""

    def spec(name: str, w: jax.Array) -> PartitionSpec:
        is_spread = model.arch.experts and is_of_mlp(name)
        return PartitionSpec(*[None] * (w.ndim - 3), "fsdp") if is_spread else PartitionSpec()

    return model.updated({name: jax.tree.map(functools.partial(spec, name), w) for name, w in model.weights.items()})


def _shardings(arch: Architecture, mesh: Mesh | AbstractMesh) -> Weights:
    def of(weight: weights.Weight) -> NamedSharding:
        dims = tuple(dim._replace(axis=_AXES.get(dim.axis, dim.axis)) for dim in weight.dims)
        return weight._replace(dims=dims).sharding(mesh)

    return {name: of(weight) for name, weight in weights.table(arch).items()}
