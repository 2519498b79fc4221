"""Forward and backward passes over micro-batches, gathered into the mini-batch's [Q, G, T] arrays."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from ripo_jax.cluster import sharding
from ripo_jax.core import watchdog
from ripo_jax.learner import expert_counts
from ripo_jax.learner.expert_counts import ExpertCounts
from ripo_jax.learner.packing import MicroBatch
from ripo_jax.models import attention, backends, head, weights
from ripo_jax.models.architecture import Architecture
from ripo_jax.models.experts import OWN_CHOICE
from ripo_jax.models.transformer import MATRICES, Remat, Transformer, Weights

Out = TypeVar("Out")  # what a model says of each token: a policy's `Scores`, or a critic's values
ReadOut = Callable[[jax.Array, jax.Array, MicroBatch], Any]  # from hidden states [rows, T, E] and the head's matrix


class Scores(NamedTuple):
    """What a policy says of each token."""

    logp: jax.Array
    entropy: jax.Array


@dataclasses.dataclass(frozen=True)
class Compute:
    """How a row goes through the model. Apart from rounding, none of it changes a result."""

    dtype: DTypeLike = jnp.float32
    attention: backends.Backend = backends.XLA
    short_remat: Remat = "off"  # for rows of up to `short_tokens`; longer ones are recomputed in full
    short_tokens: int = 1024
    head_tokens: int = 256  # whose logits exist at a time, at most
    layerwise: bool = False  # the policy's passes are `Layerwise`
    drops_window: bool = False  # every sequence fits in the model's window, so the kernel need not take one

    def remat(self, length: int) -> Remat:
        return self.short_remat if length <= self.short_tokens else "full"

    def head_chunk(self, length: int) -> int:
        return next(n for n in range(min(length, self.head_tokens), 0, -1) if length % n == 0)


def read_scores(
    distribution: head.Distribution, compute: Compute, hidden: jax.Array, matrix: jax.Array, micro: MicroBatch
) -> Scores:
    chunk = compute.head_chunk(hidden.shape[1])
    count = jnp.sum(micro.destination >= 0, axis=1).max()
    return Scores(*head.score(distribution, chunk, hidden, matrix, jnp.asarray(micro.targets), count))


def merge(out: Out, rows: Out, destination: jax.Array) -> Out:
    """`out`, with a micro-batch's values in their places."""

    def one(old: jax.Array, new: jax.Array) -> jax.Array:
        return old.ravel().at[destination].set(new, mode="drop", wrap_negative_indices=False).reshape(old.shape)

    return jax.tree.map(one, out, rows)


class Passes:
    """The jitted passes of one architecture on one mesh. `read_out` makes them a policy's or a critic's."""

    def __init__(self, arch: Architecture, mesh: Mesh, compute: Compute, read_out: ReadOut) -> None:
        self._arch = arch
        self._mesh = mesh
        self._compute = compute
        self._read_out = read_out
        self._model = weights.abstract(arch, mesh, compute.dtype)
        placed = weights.shardings(arch, mesh).trained()
        replicated = sharding.replicated(mesh)
        self._zeros = jax.jit(lambda: jax.tree.map(jnp.zeros_like, self._model.trained()), out_shardings=placed)
        self._forward = jax.jit(self._score, out_shardings=replicated)
        self._backward = jax.jit(
            self._accumulate, static_argnums=0, donate_argnums=2, out_shardings=(placed, replicated, replicated)
        )

    def replicate(self, arrays: Out) -> Out:
        return sharding.put(arrays, sharding.replicated(self._mesh))

    def forward(self, model: Transformer, micros: Sequence[MicroBatch], out: Out) -> Out:
        """`out`, with the model's own values in place for the answers of `micros`."""
        out = self.replicate(out)
        with jax.set_mesh(self._mesh):
            for micro in micros:
                out = self._forward(model, self._place(micro), out)
                watchdog.progress()
        return out

    def backward(
        self,
        loss: Callable[[Out, Any], jax.Array],
        model: Transformer,
        micros: Sequence[MicroBatch],
        out: Out,
        other: Any,
    ) -> tuple[Weights, Out, ExpertCounts | None]:
        """The gradient of `loss(out, other)` through the answers of `micros`, what `forward` gives, and their routing.

        Each micro-batch evaluates the whole loss, so its denominators are the mini-batch's. The sum is exact if the
        derivative for one answer does not depend on the model's values for another.
        """
        out, other, counts = self.replicate((out, other, expert_counts.empty(self._arch)))
        with jax.set_mesh(self._mesh):
            grads = self._zeros()
            for micro in micros:
                grads, out, counts = self._backward(loss, model, grads, self._place(micro), out, other, counts)
                watchdog.progress()
        return grads, out, counts

    def trace(self, loss: Callable[[Out, Any], jax.Array], length: int, out: Out, other: Any) -> jax.stages.Traced:
        """The backward pass over rows of this length, for compiling without weights."""
        shape = (sharding.ways(self._mesh, "rows"), length)
        by_row = sharding.named(self._mesh, ("rows", None), shape)
        blank = self._with_routes(MicroBatch.of(lambda: np.broadcast_to(np.int32(0), shape)))
        micro = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=by_row), blank)
        counts = expert_counts.empty(self._arch)
        with jax.set_mesh(self._mesh):
            return self._backward.trace(loss, self._model, self._model.trained(), micro, out, other, counts)

    def _place(self, micro: MicroBatch) -> MicroBatch:
        return sharding.put(self._with_routes(micro), sharding.named(self._mesh, ("rows", None), micro.tokens.shape))

    def _with_routes(self, micro: MicroBatch) -> MicroBatch:
        """A mixture always gets some, so that one program serves whether or not it replays."""
        if micro.routes is not None or not self._arch.experts:
            return micro
        shape = (*micro.tokens.shape, self._arch.layers, self._arch.experts.active)
        return micro._replace(routes=np.broadcast_to(np.int16(OWN_CHOICE), shape))

    def _score(self, model: Transformer, micro: Any, out: Out) -> Out:
        return self._score_and_route(model, micro, out)[0]

    def _score_and_route(self, model: Transformer, micro: Any, out: Out) -> tuple[Out, Any]:
        """With the experts that the model prefers, if it has any."""
        if self._compute.drops_window:
            model = Transformer(model.arch.without_window(), model.weights)
        attend = attention.packed(micro.visible_until, self._compute.attention)
        remat = self._compute.remat(micro.tokens.shape[1])
        dtype = self._compute.dtype
        hidden, _, routes = model(
            micro.tokens, micro.positions, attend, dtype=dtype, remat=remat, replayed=micro.routes
        )
        hidden = sharding.constrain(jax.vmap(lambda row, source: row[source])(hidden, micro.source), "rows", None, None)
        return merge(out, self._read_out(hidden, model.head_matrix(), micro), micro.destination), routes

    def _accumulate(
        self,
        loss: Callable[..., jax.Array],
        model: Transformer,
        grads: Weights,
        micro: Any,
        out: Out,
        other: Any,
        counts: ExpertCounts | None,
    ) -> tuple[Weights, Out, ExpertCounts | None]:
        # Cast here, the layers' matrices travel between devices in the compute type, and so does their gradient.
        cast = {name: w.astype(self._compute.dtype) if name in MATRICES else w for name, w in model.trained().items()}
        out, pull_back, routes = jax.vjp(
            lambda new: self._score_and_route(model.updated(new), micro, out), cast, has_aux=True
        )
        (new,) = pull_back(jax.grad(loss)(out, other))
        return jax.tree.map(jnp.add, grads, new), out, expert_counts.added(counts, micro, routes)
