"""AdamW on sharded float32 weights, with clipping and a guard against non-finite gradients."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from ripo_jax.cluster import sharding
from ripo_jax.core.reuse import reused
from ripo_jax.models import weights
from ripo_jax.models.architecture import Architecture
from ripo_jax.models.transformer import Transformer, Weights


class Trainable(NamedTuple):
    """A model, with optax's state for those of its weights that learn."""

    model: Transformer
    optimizer_state: Any


class Optimizer:
    """The jitted optimizer step for one architecture on one mesh."""

    def __init__(self, arch: Architecture, mesh: Mesh, weight_decay: float, grad_clip: float | None) -> None:
        self._weight_decay = weight_decay
        self._grad_clip = grad_clip
        # Shapes and shardings, without values.
        self.abstract_weights = weights.abstract(arch, mesh).trained()
        self.abstract_state = _abstract_state(self._transform(0.0), self.abstract_weights, mesh)

        placed_weights, placed_state = jax.tree.map(lambda x: x.sharding, (self.abstract_weights, self.abstract_state))
        self._init = jax.jit(self._transform(0.0).init, out_shardings=placed_state)
        placed = (placed_weights, placed_state, sharding.replicated(mesh))
        self._apply = jax.jit(self._step, donate_argnums=(0, 1), out_shardings=placed)

    def init(self, model: Transformer) -> Trainable:
        return Trainable(model, self._init(model.trained()))

    def apply(self, before: Trainable, grads: Weights, learning_rate: float) -> tuple[Trainable, jax.Array]:
        """The model after one step, and the gradient's norm before clipping. If that is not finite, nothing changes.

        It consumes `before`, except for frozen weights, which other models may share.
        """
        trained, state, norm = self._apply(before.model.trained(), before.optimizer_state, grads, learning_rate)
        return Trainable(before.model.updated(trained), state), norm

    def trace(self) -> jax.stages.Traced:
        return self._apply.trace(self.abstract_weights, self.abstract_state, self.abstract_weights, 0.0)

    def _transform(self, learning_rate: Any) -> optax.GradientTransformation:
        return optax.adamw(learning_rate, b1=0.9, b2=0.999, eps=1e-8, weight_decay=self._weight_decay)

    def _step(self, trained: Weights, state: Any, grads: Weights, learning_rate: jax.Array) -> tuple[Any, Any, Any]:
        norm = optax.tree.norm(grads)

        def stepped(trained: Weights, state: Any) -> tuple[Any, Any]:
            scale = self._grad_clip / jnp.maximum(norm, self._grad_clip) if self._grad_clip else 1.0
            updates, state = self._transform(learning_rate).update(optax.tree.scale(scale, grads), state, trained)
            return optax.apply_updates(trained, updates), state

        # With a select in place of the branch, a CPU would copy the moments.
        trained, state = jax.lax.cond(jnp.isfinite(norm), stepped, lambda *same: same, trained, state)
        return trained, state, norm


optimizer_for = reused(Optimizer)


def _abstract_state(transform: optax.GradientTransformation, trained: Weights, mesh: Mesh) -> Any:
    """What belongs to a weight is sharded as that weight is, and the rest is replicated."""

    def replicated(x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding.replicated(mesh))

    shapes = jax.eval_shape(transform.init, trained)
    return optax.tree.map_params(transform, lambda _, weight: weight, shapes, trained, transform_non_params=replicated)
