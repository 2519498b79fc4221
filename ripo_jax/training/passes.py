"""Forward and backward passes over micro-batches, gathered into the mini-batch's [Q, G, T] arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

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

Out = TypeVar("Out")  # what a model says of each token: a policy's `Scores`, or a critic's values
ReadOut = Callable[[jax.Array, jax.Array, MicroBatch], Any]  # from hidden states [rows, T, E] and the head's matrix


class Scores(NamedTuple):
    logp: jax.Array
    entropy: jax.Array


def read_scores(distribution: head.Distribution, hidden: jax.Array, matrix: jax.Array, micro: MicroBatch) -> Scores:
    length, limit = hidden.shape[1], 128 if jax.default_backend() == "cpu" else 1024
    chunk = next(n for n in range(min(length, limit), 0, -1) if length % n == 0)
    count = jnp.sum(micro.destination >= 0, axis=1).max()
    return Scores(*head.score(distribution, chunk, hidden, matrix, jnp.asarray(micro.targets), count))


class Passes:
    def __init__(self, arch: Architecture, mesh: Mesh, dtype: DTypeLike, read_out: ReadOut) -> None:
        self._mesh, self._dtype, self._read_out = mesh, dtype, read_out
        placed, replicated = weights.shardings(arch, mesh), sharding.replicated(mesh)
        self._zeros = jax.jit(lambda model: jax.tree.map(jnp.zeros_like, model), out_shardings=placed)
        self._forward = jax.jit(self._score, out_shardings=replicated)
        self._backward = jax.jit(
            self._accumulate, static_argnums=0, donate_argnums=2, out_shardings=(placed, replicated)
        )

    def replicate(self, arrays: Out) -> Out:
        return jax.device_put(arrays, sharding.replicated(self._mesh))

    def forward(self, model: Transformer, micros: Sequence[MicroBatch], out: Out) -> Out:
        """`out`, with the model's own values in place for the answers of `micros`."""
        out = self.replicate(out)
        with jax.set_mesh(self._mesh):
            for micro in micros:
                out = self._forward(model, self._place(micro), out)
        return out

    def backward(
        self,
        loss: Callable[[Out, Any], jax.Array],
        model: Transformer,
        micros: Sequence[MicroBatch],
        out: Out,
        other: Any,
    ) -> tuple[Transformer, Out]:
        """The gradient of `loss(out, other)` through the answers of `micros`, and what `forward` gives.

        Each micro-batch evaluates the whole loss, so its denominators are the mini-batch's. The sum is exact if the
        derivative for one answer does not depend on the model's values for another.
        """
        out, other = self.replicate((out, other))
        with jax.set_mesh(self._mesh):
            grads = self._zeros(model)
            for micro in micros:
                grads, out = self._backward(loss, model, grads, self._place(micro), out, other)
        return grads, out

    def _place(self, micro: MicroBatch) -> MicroBatch:
        return jax.device_put(micro, sharding.named(self._mesh, ("rows", None), micro.tokens.shape))

    def _score(self, model: Transformer, micro: Any, out: Out) -> Out:
        remat = jax.default_backend() != "cpu" or micro.tokens.shape[1] > _CPU_ROW_WITHOUT_REMAT
        attend = attention.packed(micro.visible_until)
        hidden, _ = model(micro.tokens, micro.positions, attend, dtype=self._dtype, remat=remat)
        hidden = sharding.constrain(jax.vmap(lambda row, source: row[source])(hidden, micro.source), "rows", None, None)

        def merge(old: jax.Array, new: jax.Array) -> jax.Array:
            index = old.ravel().at[micro.destination]
            return index.set(new, mode="drop", wrap_negative_indices=False).reshape(old.shape)

        return jax.tree.map(merge, out, self._read_out(hidden, model.head_matrix(), micro))

    def _accumulate(
        self, loss: Callable[..., jax.Array], model: Transformer, grads: Transformer, micro: Any, out: Out, other: Any
    ) -> tuple[Transformer, Out]:
        out, pull_back = jax.vjp(functools.partial(self._score, micro=micro, out=out), model)
        (new,) = pull_back(jax.grad(loss)(out, other))
        return jax.tree.map(jnp.add, grads, new), out
