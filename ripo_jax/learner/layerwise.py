"""The policy's passes on one CPU, with a program call for each layer. `Passes` is the plain twin.

There one program for the whole model is slow: it fills gigabytes of fresh memory with zeros, copies each layer's
activations into them and out again, and holds a second gradient. Here buffers are small, and are used again.
Each call is waited for, since the buffers of calls that are queued might all be allocated at once.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from ripo_jax.cluster import allocator
from ripo_jax.core import watchdog
from ripo_jax.learner import expert_counts
from ripo_jax.learner.expert_counts import ExpertCounts
from ripo_jax.learner.packing import MicroBatch
from ripo_jax.learner.passes import Compute, Passes, Scores, merge, read_scores
from ripo_jax.models import attention, head, head_blocks, transformer
from ripo_jax.models.architecture import Architecture
from ripo_jax.models.transformer import Layer, Remat, Transformer, Weights

_GRAIN = 128  # the head takes a multiple of this many tokens


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Weight:
    """Stands for a layer's weight among what its backward pass needs, so that no copy of it is kept."""

    name: str


class _Kept(NamedTuple):
    """What a forward pass leaves for the backward one."""

    layers: list[Any]
    last: jax.Array  # the last layer's output
    head: head_blocks.Scoring
    routes: list[Any]  # each layer's `Output.routes`


class Layerwise(Passes):
    """`Passes` that call the stages of `models/transformer.py` one by one, and know nothing else of a model."""

    def __init__(self, arch: Architecture, mesh: Mesh, compute: Compute, distribution: head.Distribution) -> None:
        super().__init__(arch, mesh, compute, functools.partial(read_scores, distribution, compute))
        self._distribution = distribution
        self._cotangents = jax.jit(lambda loss, *inputs: jax.grad(loss)(*inputs), static_argnums=0)
        self._trimmer = allocator.Trimmer()

    def forward(self, model: Transformer, micros: Sequence[MicroBatch], out: Any) -> Any:
        out = self.replicate(out)
        for micro in map(self._with_routes, micros):
            out = self._one_forward(model, micro, out, keep=False)[0]
            watchdog.progress()
        return out

    def backward(
        self, loss: Callable[..., jax.Array], model: Transformer, micros: Sequence[MicroBatch], out: Any, other: Any
    ) -> tuple[Weights, Any, ExpertCounts | None]:
        out, other = self.replicate((out, other))
        micros = list(map(self._with_routes, micros))
        counts = expert_counts.empty(self._arch)
        grads = self._zeros()
        longest = max(micros, key=lambda micro: micro.tokens.size, default=None)
        for micro in micros:
            out, kept = self._one_forward(model, micro, out, keep=True)
            if micro is longest:
                self._trimmer.at_peak()
            self._one_backward(model, micro, kept, self._cotangents(loss, out, other), grads)
            if counts:
                counts = _counted(counts, micro, np.stack(kept.routes, axis=2))
            watchdog.progress()
        return grads, out, counts

    def _one_forward(self, model: Transformer, micro: MicroBatch, out: Scores, keep: bool) -> tuple[Scores, _Kept]:
        stack = model.stack()
        weights = model.weights
        length = micro.tokens.shape[1]
        x = _embed(self._arch, weights["embedding"], micro.tokens)
        layers = []
        routes = []
        rotations = _rope(self._arch, micro.positions)  # within a layer's program they would be computed for every head
        row = (rotations, micro.visible_until, micro.routes)
        for index in range(self._arch.layers):
            x, needed, own_routes = _layer(self._arch, self._compute.remat(length), stack, index, x, row)
            routes.append(own_routes)
            if keep:
                layers.append(needed)
            x.block_until_ready()
        count = min(_GRAIN * -(-int(np.sum(micro.destination >= 0)) // _GRAIN), length)
        hidden = np.asarray(_read(self._arch, weights["final_norm"], x, micro.source))[:count]
        inputs = (jnp.asarray(hidden), model.head_matrix(), jnp.asarray(micro.targets[0, :count]))
        scoring = head_blocks.Scoring(self._distribution, *inputs, keep)
        scores = Scores(*(jnp.asarray(np.pad(y, (0, length - count))[None]) for y in (scoring.logp, scoring.entropy)))
        return _merge(out, scores, micro.destination), _Kept(layers, x, scoring, routes)

    def _one_backward(self, model: Transformer, micro: MicroBatch, kept: _Kept, d_out: Scores, grads: Weights) -> None:
        """Adds to `grads` in place, and uses up `kept`."""
        stack = model.stack()
        weights = model.weights
        count = len(kept.head.logp)
        where = micro.destination[0, :count]
        d_logp, d_entropy = (jnp.asarray(np.where(where >= 0, np.ravel(np.asarray(d))[where], 0)) for d in d_out)
        name = model.head_name
        d_hidden, d_matrix = kept.head.gradient(d_logp, d_entropy, grads.get(name))
        if d_matrix is not None:
            grads[name] = d_matrix

        padded = np.pad(d_hidden, ((0, micro.tokens.shape[1] - count), (0, 0)))
        d_norm, d_x = _read_gradient(self._arch, weights["final_norm"], kept.last, micro.source, padded)
        sums = {name: grads.pop(name) for name in stack if name in grads}
        while kept.layers:
            sums, d_x = _layer_gradient(sums, stack, len(kept.layers) - 1, kept.layers.pop(), d_x)
            d_x.block_until_ready()
        grads.update(sums)
        if "embedding" in grads:
            grads["embedding"] = _embed_gradient(
                self._arch, grads["embedding"], weights["embedding"], micro.tokens, d_x
            )
            grads["final_norm"] += d_norm


@functools.partial(jax.jit, static_argnums=(0, 1))
def _layer(
    arch: Architecture, remat: Remat, stack: Weights, index: jax.Array, x: jax.Array, row: tuple[Any, ...]
) -> tuple[jax.Array, Any, Any]:
    """Its output, what its backward pass needs, and its routes."""
    rotations, until, replayed = row

    def run(trained: Weights, x: jax.Array, frozen: Weights) -> tuple[jax.Array, Any]:
        attend = attention.packed(until)
        out: Any = Layer(arch).apply({"params": trained | frozen}, x, rotations, attend, None, index, replayed)
        return out.hidden, out.routes

    own = {name: w[index] for name, w in stack.items()}
    trained = {name: w for name, w in own.items() if transformer.is_trained(arch, name)}
    frozen = {name: w for name, w in own.items() if name not in trained}
    layer = transformer.rematerialised(run, remat)
    y, pull_back, routes = jax.vjp(lambda *inputs: layer(*inputs, frozen), trained, x, has_aux=True)
    names = {id(w): _Weight(name) for name, w in own.items()}
    return y, jax.tree.map(lambda needed: names.get(id(needed), needed), pull_back), routes


@functools.partial(jax.jit, donate_argnums=0)
def _layer_gradient(
    sums: Weights, stack: Weights, index: jax.Array, pull_back: Any, d_y: jax.Array
) -> tuple[Weights, jax.Array]:
    def is_weight(needed: Any) -> bool:
        return isinstance(needed, _Weight)

    def added(total: jax.Array, new: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_index_in_dim(total, total[index] + new, index, 0)

    pull_back = jax.tree.map(lambda x: stack[x.name][index] if is_weight(x) else x, pull_back, is_leaf=is_weight)
    d_weights, d_x = pull_back(d_y)
    return jax.tree.map(added, sums, d_weights), d_x


@functools.partial(jax.jit, static_argnums=0)
def _read(arch: Architecture, scale: jax.Array, x: jax.Array, source: jax.Array) -> jax.Array:
    return transformer.final_norm(arch, scale, x[0, source[0]])


@functools.partial(jax.jit, static_argnums=0)
def _read_gradient(arch: Architecture, scale: jax.Array, x: jax.Array, source: jax.Array, d_hidden: jax.Array) -> Any:
    return jax.vjp(lambda scale, x: _read(arch, scale, x, source), scale, x)[1](d_hidden)


@functools.partial(jax.jit, static_argnums=0)
def _embed(arch: Architecture, table: jax.Array, tokens: jax.Array) -> jax.Array:
    return transformer.embed(arch, table[tokens])


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _embed_gradient(arch: Architecture, total: jax.Array, table: jax.Array, tokens: Any, d_x: jax.Array) -> jax.Array:
    _, pull_back = jax.vjp(functools.partial(transformer.embed, arch), table[tokens])
    return total.at[tokens].add(*pull_back(d_x))


_merge = jax.jit(merge)
_counted = jax.jit(expert_counts.added)
_rope = jax.jit(transformer.rope, static_argnums=0)
