"""The sampler's copy of the weights: whole, or cut within a host. FSDP would gather every weight for every token."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from ripo_jax.cluster import sharding
from ripo_jax.models import weights
from ripo_jax.models.architecture import Architecture
from ripo_jax.models.transformer import Transformer, Weights


class Replicas:
    """The trainer's devices, in groups of `tensor`. A mesh keeps each host's together, so a group has one host."""

    def __init__(self, arch: Architecture, mesh: Mesh, dtype: DTypeLike, tensor: int, unrolled: bool) -> None:
        self._arch = arch
        self._trainer = mesh
        self._dtype = dtype
        self._unrolled = unrolled
        self.mesh = sharding.regrouped(mesh, tensor)
        self.own = [r for r, group in enumerate(self.mesh.devices) if group[0, 0].process_index == jax.process_index()]
        placed = weights.shardings(arch, self.mesh).weights
        placed = self._by_layer(placed, lambda whole, _: NamedSharding(self.mesh, PartitionSpec(*whole.spec[1:])))
        self._copy = jax.jit(self._cast, out_shardings=placed)

    def __len__(self) -> int:
        return self.mesh.shape["data"]

    def copy(self, model: Transformer) -> Transformer:
        as_it_is = self.mesh.size == 1 and not self._unrolled and np.dtype(self._dtype) == np.float32
        return model if as_it_is else Transformer(self._arch, self._copy(model.weights))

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
