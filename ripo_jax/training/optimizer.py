"""AdamW on sharded float32 weights, with clipping and a guard against non-finite gradients."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from ripo_jax import sharding
from ripo_jax.models import weights
from ripo_jax.models.architecture import Architecture
from ripo_jax.models.transformer import Transformer


class State(NamedTuple):
    model: Transformer
    mu: Transformer
    nu: Transformer
    count: jax.Array  # type: ignore[assignment]  # updates applied


class Optimizer:
    def __init__(self, arch: Architecture, mesh: Mesh, weight_decay: float, grad_clip: float | None) -> None:
        self._weight_decay, self._grad_clip = weight_decay, grad_clip
        model: Any = weights.abstract(arch, mesh)
        count: Any = jax.ShapeDtypeStruct((), jnp.int32, sharding=sharding.replicated(mesh))
        self.abstract = State(model, model, model, count)  # shapes and shardings
        placed = jax.tree.map(lambda leaf: leaf.sharding, self.abstract)
        self._apply = jax.jit(self._step, donate_argnums=0, out_shardings=(placed, sharding.replicated(mesh)))

    def init(self, model: Transformer) -> State:
        zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype, device=leaf.sharding), self.abstract[1:])
        return State(model, *zeros)

    def apply(self, state: State, grads: Transformer, learning_rate: float) -> tuple[State, jax.Array]:
        """The next state, and the gradient's norm before clipping. If that is not finite, nothing changes."""
        return self._apply(state, grads, learning_rate)

    def _step(self, state: State, grads: Transformer, learning_rate: jax.Array) -> tuple[State, jax.Array]:
        norm = optax.tree.norm(grads)
        if self._grad_clip:
            grads = optax.tree.scale(self._grad_clip / jnp.maximum(norm, self._grad_clip), grads)
        adamw = optax.adamw(learning_rate, b1=0.9, b2=0.999, eps=1e-8, weight_decay=self._weight_decay)
        stateless = adamw.init(state.model)[1:]
        moments = optax.ScaleByAdamState(state.count, state.mu, state.nu)
        updates, (moments, *_) = adamw.update(grads, (moments, *stateless), state.model)
        new = State(optax.apply_updates(state.model, updates), moments.mu, moments.nu, moments.count)
        return optax.tree.where(jnp.isfinite(norm), new, state), norm
