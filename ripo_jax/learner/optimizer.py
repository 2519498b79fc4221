"""AdamW on sharded float32 weights, with clipping and a guard against non-finite gradients."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from ripo_jax.cluster import sharding
from ripo_jax.models import weights
from ripo_jax.models.architecture import Architecture
from ripo_jax.models.transformer import Transformer, Weights


class State(NamedTuple):
    model: Transformer
    mu: Weights  # of the weights that learn
    nu: Weights
    count: jax.Array  # type: ignore[assignment]  # updates applied


class Optimizer:
    def __init__(self, arch: Architecture, mesh: Mesh, weight_decay: float, grad_clip: float | None) -> None:
        self._weight_decay = weight_decay
        self._grad_clip = grad_clip
        trained = weights.abstract(arch, mesh).trained()
        count: Any = jax.ShapeDtypeStruct((), jnp.int32, sharding=sharding.replicated(mesh))
        self.abstract = (trained, trained, trained, count)  # the shapes and shardings of what an update changes
        placed = jax.tree.map(lambda leaf: leaf.sharding, self.abstract)
        self._zeros = jax.jit(lambda: jax.tree.map(jnp.zeros_like, self.abstract[1:]), out_shardings=placed[1:])
        self._apply = jax.jit(self._step, donate_argnums=0, out_shardings=(placed, sharding.replicated(mesh)))

    def init(self, model: Transformer) -> State:
        return State(model, *self._zeros())

    def apply(self, state: State, grads: Weights, learning_rate: float) -> tuple[State, jax.Array]:
        """The next state, and the gradient's norm before clipping. If that is not finite, nothing changes.

        It consumes `state`, except for frozen weights, which other models may share.
        """
        (trained, *rest), norm = self._apply((state.model.trained(), *state[1:]), grads, learning_rate)
        return State(state.model.updated(trained), *rest), norm

    def trace(self) -> jax.stages.Traced:
        return self._apply.trace(self.abstract, self.abstract[0], 0.0)

    def _step(self, state: tuple[Any, ...], grads: Weights, learning_rate: jax.Array) -> tuple[Any, jax.Array]:
        def stepped(trained: Weights, mu: Weights, nu: Weights, count: jax.Array) -> tuple[Any, ...]:
            scale = self._grad_clip / jnp.maximum(norm, self._grad_clip) if self._grad_clip else 1.0
            adamw = optax.adamw(learning_rate, b1=0.9, b2=0.999, eps=1e-8, weight_decay=self._weight_decay)
            before = (optax.ScaleByAdamState(count, mu, nu), *adamw.init(trained)[1:])
            updates, (moments, *_) = adamw.update(optax.tree.scale(scale, grads), before, trained)
            return optax.apply_updates(trained, updates), moments.mu, moments.nu, moments.count

        norm = optax.tree.norm(grads)
        # With a select in place of the branch, a CPU would copy the moments.
        return jax.lax.cond(jnp.isfinite(norm), stepped, lambda *same: same, *state), norm
