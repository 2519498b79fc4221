"""Forward and backward passes over micro-batches, gathered into the mini-batch's [Q, G, T] arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from ripo_jax import sharding
from ripo_jax.models import attention, head, weights
from ripo_jax.models.architecture import Architecture
from ripo_jax.models.transformer import Transformer
from ripo_jax.training.packing import MicroBatch

_CPU_ROW_WITHOUT_REMAT = 1024


class Scores(NamedTuple):
    logp: jax.Array
    entropy: jax.Array


Loss = Callable[[Scores, Any], jax.Array]  # of the mini-batch's scores and some other arrays


class Passes:
    def __init__(self, arch: Architecture, mesh: Mesh, dtype: DTypeLike, distribution: head.Distribution) -> None:
        self._mesh, self._dtype, self._distribution = mesh, dtype, distribution
        self._on_cpu = mesh.devices.flat[0].platform == "cpu"
        self._replicated = sharding.replicated(mesh)
        placed = weights.shardings(arch, mesh)
        self._zeros = jax.jit(lambda model: jax.tree.map(jnp.zeros_like, model), out_shardings=placed)
        self._forward = jax.jit(self._score, out_shardings=self._replicated)
        self._backward = jax.jit(
            self._accumulate, static_argnums=0, donate_argnums=2, out_shardings=(placed, self._replicated)
        )

    def forward(self, model: Transformer, micros: Sequence[MicroBatch], scores: Scores) -> Scores:
        """`scores`, with the model's own in place for the answers of `micros`."""
        with jax.set_mesh(self._mesh):
            scores = jax.device_put(scores, self._replicated)
            for micro in micros:
                scores = self._forward(model, self._place(micro), scores)
        return scores

    def backward(
        self, loss: Loss, model: Transformer, micros: Sequence[MicroBatch], scores: Scores, other: Any
    ) -> tuple[Transformer, Scores]:
        """The gradient of `loss(scores, other)` through the answers of `micros`, and what `forward` gives.

        Each micro-batch evaluates the whole loss, so its denominators are the mini-batch's. The sum is exact if the
        derivative for one answer does not depend on the scores of another.
        """
        with jax.set_mesh(self._mesh):
            scores, other = jax.device_put((scores, other), self._replicated)
            grads = self._zeros(model)
            for micro in micros:
                grads, scores = self._backward(loss, model, grads, self._place(micro), scores, other)
        return grads, scores

    def _place(self, micro: MicroBatch) -> MicroBatch:
        return jax.device_put(micro, sharding.named(self._mesh, ("rows", None), micro.tokens.shape))

    def _score(self, model: Transformer, micro: MicroBatch, scores: Scores) -> Scores:
        length = micro.tokens.shape[1]
        remat = not self._on_cpu or length > _CPU_ROW_WITHOUT_REMAT
        attend = attention.packed(jnp.asarray(micro.visible_until))
        hidden, _ = model(
            jnp.asarray(micro.tokens), jnp.asarray(micro.positions), attend, dtype=self._dtype, remat=remat
        )
        hidden = sharding.constrain(jax.vmap(lambda row, source: row[source])(hidden, micro.source), "rows", None, None)

        chunk = _largest_divisor(length, 128 if self._on_cpu else 1024)
        count = jnp.sum(micro.destination >= 0, axis=1).max()
        new = head.score(self._distribution, chunk, hidden, model.head_matrix(), jnp.asarray(micro.targets), count)

        def merge(old: jax.Array, new: jax.Array) -> jax.Array:
            index = old.ravel().at[micro.destination]
            return index.set(new, mode="drop", wrap_negative_indices=False).reshape(old.shape)

        return Scores(*map(merge, scores, new))

    def _accumulate(
        self, loss: Loss, model: Transformer, grads: Transformer, micro: MicroBatch, scores: Scores, other: Any
    ) -> tuple[Transformer, Scores]:
        scores, pull_back = jax.vjp(functools.partial(self._score, micro=micro, scores=scores), model)
        (new,) = pull_back(jax.grad(loss)(scores, other))
        return jax.tree.map(jnp.add, grads, new), scores


def _largest_divisor(n: int, limit: int) -> int:
    return next(d for d in range(min(n, limit), 0, -1) if n % d == 0)
