"""PPO's critic: the policy's transformer, with a head that gives one value in place of logits."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from ripo_jax.core.episodes import Group
from ripo_jax.core.reuse import reused
from ripo_jax.learner.optimizer import optimizer_for
from ripo_jax.learner.packing import MicroBatch, Packer
from ripo_jax.learner.passes import Compute, Passes
from ripo_jax.learner.update_rules import UpdateRule
from ripo_jax.models import weights
from ripo_jax.models.architecture import Architecture
from ripo_jax.models.products import contract
from ripo_jax.models.transformer import Transformer, Weights
from ripo_jax.objectives import Batch, value_loss

_passes = reused(Passes)


class Critic:
    """The programs of PPO's critic. A token's value is that of the state before it, where the token is predicted."""

    def __init__(
        self,
        policy: Architecture,
        mesh: Mesh,
        compute: Compute,
        packer: Packer,
        rule: UpdateRule,
        clip: float | None,
    ) -> None:
        self.arch = dataclasses.replace(policy, critic=True)
        self._mesh = mesh
        self._packer = packer
        self._passes = _passes(self.arch, mesh, compute, _read_values)
        self._loss = _value_loss(clip)
        self.optimizer = optimizer_for(self.arch, mesh, rule)

    def from_policy(self, policy: Transformer, key: jax.Array) -> Transformer:
        """The policy's layers under a head of zeros. Those that learn are copies; frozen ones are shared."""
        copied = policy.updated(jax.tree.map(jnp.copy, policy.trained())).weights
        return Transformer(self.arch, copied | weights.fresh(self.arch, self._mesh, key))

    def values(self, model: Transformer, groups: Sequence[Group], batch: Batch) -> Any:
        return self._passes.forward(model, self._pack(groups, batch), np.zeros(batch.mask.shape, np.float32))

    def gradient(self, model: Transformer, groups: Sequence[Group], batch: Batch) -> tuple[Weights, jax.Array]:
        """The gradient of the value loss, and the loss."""
        batch = self._passes.replicate(batch)
        grads, values, _ = self._passes.backward(self._loss, model, self._pack(groups, batch), batch.values, batch)
        return grads, self._loss(values, batch)

    def trace(self, length: int, batch: Batch) -> jax.stages.Traced:
        return self._passes.trace(self._loss, length, batch.values, batch)

    def _pack(self, groups: Sequence[Group], batch: Batch) -> list[MicroBatch]:
        return self._packer.pack(groups, np.asarray(batch.present))


@reused
def _value_loss(clip: float | None) -> Any:
    return jax.jit(functools.partial(value_loss, clip=clip))


def _read_values(hidden: jax.Array, matrix: jax.Array, _: MicroBatch) -> jax.Array:
    return contract("bte,e->bt", hidden.astype(jnp.float32), matrix[0])
