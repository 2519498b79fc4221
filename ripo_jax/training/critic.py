"""PPO's critic: the policy's transformer, with a head that gives one value in place of logits."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from ripo_jax import config
from ripo_jax.episodes import Group
from ripo_jax.models import weights
from ripo_jax.models.architecture import Architecture
from ripo_jax.models.products import contract
from ripo_jax.models.transformer import Transformer
from ripo_jax.objectives import Batch, value_loss
from ripo_jax.training.optimizer import Optimizer
from ripo_jax.training.packing import MicroBatch, Packer
from ripo_jax.training.passes import Passes


class Critic:
    """A token's value is read where the token is predicted: it is that of the state before it."""

    def __init__(
        self,
        policy: Architecture,
        mesh: Mesh,
        dtype: DTypeLike,
        packer: Packer,
        train: config.Train,
        clip: float | None,
    ) -> None:
        self._arch, self._mesh, self._packer = dataclasses.replace(policy, critic=True), mesh, packer
        self._passes = Passes(self._arch, mesh, dtype, _read_values)
        self._loss = jax.jit(functools.partial(value_loss, clip=clip))
        self.optimizer = Optimizer(self._arch, mesh, train.weight_decay, train.grad_clip)

    def from_policy(self, policy: Transformer) -> Transformer:
        """A copy of the policy's layers, under a head of zeros."""

        def copy(policy: Transformer) -> Transformer:
            return Transformer(self._arch, policy.named_weights() | {"head": jnp.zeros((1, self._arch.embed))})

        return jax.jit(copy, out_shardings=weights.shardings(self._arch, self._mesh))(policy)

    def values(self, model: Transformer, groups: Sequence[Group], batch: Batch) -> jax.Array:
        return self._passes.forward(model, self._pack(groups, batch), jnp.zeros(batch.mask.shape))

    def gradient(self, model: Transformer, groups: Sequence[Group], batch: Batch) -> tuple[Transformer, jax.Array]:
        """The gradient of the value loss, and the loss."""
        batch = self._passes.replicate(batch)
        grads, values = self._passes.backward(self._loss, model, self._pack(groups, batch), batch.values, batch)
        return grads, self._loss(values, batch)

    def _pack(self, groups: Sequence[Group], batch: Batch) -> list[MicroBatch]:
        return self._packer.pack(groups, np.asarray(batch.present))


def _read_values(hidden: jax.Array, matrix: jax.Array, _: MicroBatch) -> jax.Array:
    return contract("bte,e->bt", hidden.astype(jnp.float32), matrix[0])
