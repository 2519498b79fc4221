"""The decoder that all the families of `families.py` share.

Axes: B rows, T tokens, E embedding, H query heads, K key/value heads, D head size, V vocabulary, L layers, A active
experts. Matrices are [out, in], as Hugging Face stores them. Layers are stacked on a leading axis.
All that a family computes is in `embed`, `rope`, `Layer` and `final_norm`, which a CPU's update also calls one by one.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen, struct
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from ripo_jax.cluster.sharding import constrain
from ripo_jax.models import experts
from ripo_jax.models.architecture import Architecture
from ripo_jax.models.products import linear


class Window(NamedTuple):
    """The tokens that one sees, itself included, in the layers of a model that has windows."""

    size: int
    applies: jax.Array  # whether this layer is a windowed one; under a scan that is known only at run time


class Output(NamedTuple):
    """What a layer gives, or the whole model."""

    hidden: jax.Array  # [B, T, E]
    cache: Any  # as `attend` left it
    routes: Any  # with experts, those that the routers prefer: [B, T, A] of a layer, [B, T, L, A] of the model


# (q [B, T, H, D], k and v [B, T, K, D], cache, layer index, window) -> (output [B, T, H, D], cache)
# Only `attend` looks into the cache. So it may be any tree of arrays, and hold other state than keys and values.
Attend = Callable[[jax.Array, jax.Array, jax.Array, Any, jax.Array, Window | None], tuple[jax.Array, Any]]

Rotation = tuple[jax.Array, jax.Array]  # RoPE's cosines and sines, [B, T, 1, D/2]
Weights = dict[str, Any]  # arrays, or their shardings or shapes, under the names of `weights.table`
# What the backward pass recomputes of a layer: nothing; all but its matrix products and attention; everything.
Remat = Literal["off", "light", "full"]

MLP = ("gate", "up", "down")
MATRICES = ("q", "k", "v", "out", *MLP)
_OUTSIDE_LAYERS = ("embedding", "final_norm", "head")
_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


def is_trained(arch: Architecture, name: str) -> bool:
    return not arch.lora_rank or "_lora_" in name or (arch.critic and name == "head")


def is_of_mlp(name: str) -> bool:
    """Whether a weight is one of the MLP's matrices or of their adapters. With experts, each has its own."""
    return name.partition("_")[0] in MLP


class Layer(linen.Module):  # not NNX, which rests on JAX's private modules, and has failed to import with a new JAX
    """One layer of the decoder: attention and then the MLP, each added to its input."""

    arch: Architecture

    def __call__(
        self,
        x: jax.Array,
        rotations: list[Rotation],
        attend: Attend,
        cache: Any,
        index: jax.Array,
        replayed: jax.Array | None = None,
    ) -> Output:
        """`replayed` [B, T, L, A] has the experts that the tokens must visit."""
        arch = self.arch
        h = constrain(self._norm("attention_norm", x), "rows", None, None)
        q, k, v = (self._heads(name, h) for name in "qkv")
        q = self._norm("q_norm", q)
        k = self._norm("k_norm", k)
        rotation = _own_rotation(arch, rotations, index)
        window = Window(arch.window, jnp.array(arch.windowed)[index]) if arch.window else None
        attended, cache = attend(_rotate(q, rotation, arch.query_gain), _rotate(k, rotation), v, cache, index, window)
        h = self._project("out", attended.reshape(*x.shape[:2], -1))
        x = constrain(x + self._norm("attention_out_norm", h), "rows", "tokens", None)

        h = constrain(self._norm("mlp_norm", x), "rows", None, None)
        routes = None
        if arch.experts:
            h, routes = self._mixture(h, None if replayed is None else replayed[:, :, index])
        else:
            h = constrain(self._activation(self._project("gate", h)) * self._project("up", h), "rows", None, "mlp")
            h = self._project("down", h)
        return Output(constrain(x + self._norm("mlp_out_norm", h), "rows", "tokens", None), cache, routes)

    def _mixture(self, x: jax.Array, replayed: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        """The experts' result, and those that the router prefers."""
        arch = self.arch
        assert arch.experts

        def widen(product: experts.Product, own: experts.Matrices, x: jax.Array) -> jax.Array:
            gate, up = (checkpoint_name(_adapted(arch, product, own, name, x), "kept") for name in ("gate", "up"))
            return self._activation(gate) * up

        def narrow(product: experts.Product, own: experts.Matrices, x: jax.Array) -> jax.Array:
            return _adapted(arch, product, own, "down", x)

        params = self.variables["params"]
        matrices = {name: w.astype(x.dtype) for name, w in params.items() if is_of_mlp(name)}
        routing = experts.route(arch.experts, constrain(params["router"].astype(x.dtype), None, None), x, replayed)
        return experts.mix(arch.experts, widen, narrow, matrices, x, routing), routing.preferred

    def _heads(self, name: str, x: jax.Array) -> jax.Array:
        y = self._project(name, x).reshape(*x.shape[:2], -1, self.arch.head_dim)
        return constrain(y, "rows", None, "heads", None)

    def _project(self, name: str, x: jax.Array) -> jax.Array:
        params = self.variables["params"]
        own = {key: params[key].astype(x.dtype) for key in (name, f"{name}_lora_a", f"{name}_lora_b") if key in params}
        # Gathered over FSDP here. Left alone, the TPU compiler passes the parts round a ring, in the mesh's order.
        own[name] = constrain(own[name], *((None, "mlp") if name in ("out", "down") else ("mlp", None)))
        y = _adapted(self.arch, linear, own, name, x)
        if name in self.arch.biased:
            y += params[f"{name}_bias"].astype(x.dtype)
        return checkpoint_name(y, "kept")

    def _activation(self, x: jax.Array) -> jax.Array:
        return _ACTIVATIONS[self.arch.family.activation](x)

    def _norm(self, name: str, x: jax.Array) -> jax.Array:
        """It changes nothing in a family that lacks this norm."""
        if name not in self.arch.family.names:
            return x
        together = x.reshape(*x.shape[:2], -1) if self.arch.family.norms_span_heads else x
        return rms_norm(self.arch, self.get_variable("params", name), together).reshape(x.shape)


class Transformer(struct.PyTreeNode):
    """The policy. With each layer's weights in a list and not stacked, its layers are unrolled and not scanned."""

    arch: Architecture = struct.field(pytree_node=False)
    weights: Weights

    def __call__(
        self,
        tokens: jax.Array,
        positions: jax.Array,
        attend: Attend,
        cache: Any = None,
        *,
        dtype: DTypeLike = jnp.float32,
        remat: Remat = "off",
        replayed: jax.Array | None = None,
    ) -> Output:
        """For tokens and positions [B, T]. `replayed` [B, T, L, A] has the experts that they must visit."""
        x = constrain(embed(self.arch, self.weights["embedding"][tokens].astype(dtype)), "rows", "tokens", None)
        rotations = rope(self.arch, positions)
        stack = self.stack()

        def step(carry: tuple[jax.Array, Any], item: tuple[Weights, Any]) -> tuple[Any, Any]:
            x, cache = carry
            own, index = item
            out: Any = Layer(self.arch).apply({"params": own}, x, rotations, attend, cache, index, replayed)
            return (out.hidden, out.cache), out.routes

        if isinstance(stack["q"], list):
            body = jax.jit(step)  # so that a layer is traced and lowered once
            by_layer = []
            for index in range(self.arch.layers):
                (x, cache), own = body((x, cache), ({name: w[index] for name, w in stack.items()}, jnp.int32(index)))
                by_layer.append(own)
            routes = jnp.stack(by_layer) if self.arch.experts else None
        else:
            layers = (stack, jnp.arange(self.arch.layers))
            (x, cache), routes = jax.lax.scan(rematerialised(step, remat), (x, cache), layers)
        hidden = constrain(final_norm(self.arch, self.weights["final_norm"], x), "rows", None, None)
        return Output(hidden, cache, None if routes is None else jnp.moveaxis(routes, 0, 2))

    @property
    def head_name(self) -> str:
        return "head" if "head" in self.weights else "embedding"

    def head_matrix(self) -> jax.Array:
        """[V, E]"""
        return self.weights[self.head_name]

    def stack(self) -> Weights:
        """The layers' weights."""
        return {name: w for name, w in self.weights.items() if name not in _OUTSIDE_LAYERS}

    def trained(self) -> Weights:
        """The weights that learn: all of them, or with LoRA the adapters."""
        return {name: w for name, w in self.weights.items() if is_trained(self.arch, name)}

    def updated(self, weights: Weights) -> "Transformer":
        return Transformer(self.arch, self.weights | weights)


def embed(arch: Architecture, rows: jax.Array) -> jax.Array:
    """The first layer's input, from the embedding's rows for its tokens."""
    return rows * arch.embed**0.5 if arch.family.scales_embedding else rows


def final_norm(arch: Architecture, scale: jax.Array, x: jax.Array) -> jax.Array:
    """The head's input, from the last layer's output."""
    return rms_norm(arch, scale, x)


def rematerialised(layer: Callable[..., Any], remat: Remat) -> Callable[..., Any]:
    kept = jax.checkpoint_policies.save_only_these_names(*(("routes", "kept") if remat == "light" else ("routes",)))
    return layer if remat == "off" else jax.checkpoint(layer, prevent_cse=False, policy=kept)


def rope(arch: Architecture, positions: jax.Array) -> list[Rotation]:
    """One for each of the model's `ropes`."""
    rotations = []
    for own in arch.ropes:
        angles = positions[..., None, None] * jnp.array(own.frequencies, jnp.float32)
        rotations.append((_times(own.gain, jnp.cos(angles)), _times(own.gain, jnp.sin(angles))))
    return rotations


def rms_norm(arch: Architecture, scale: jax.Array, x: jax.Array) -> jax.Array:
    y = x.astype(jnp.float32)
    y *= jax.lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + arch.norm_eps)
    if arch.family.norms_add_one:  # in float32, where 1 + w keeps a small w. The sampler has w in the compute type.
        return (y * (1 + scale.astype(x.dtype).astype(jnp.float32))).astype(x.dtype)
    return y.astype(x.dtype) * scale.astype(x.dtype)


def _adapted(
    arch: Architecture, product: experts.Product, own: Mapping[str, jax.Array], name: str, x: jax.Array
) -> jax.Array:
    """The product with a matrix, and with its adapter if it has one."""
    y = product(x, own[name])
    if f"{name}_lora_a" in own:
        y += product(product(x, own[f"{name}_lora_a"]) * (arch.lora_alpha / arch.lora_rank), own[f"{name}_lora_b"])
    return y


def _own_rotation(arch: Architecture, rotations: list[Rotation], layer: jax.Array) -> Rotation:
    if len(rotations) == 1:
        return rotations[0]
    return jax.tree.map(functools.partial(jax.lax.select_n, jnp.array(arch.rope_of_layer)[layer]), *rotations)


def _rotate(x: jax.Array, rotation: Rotation, gain: float = 1.0) -> jax.Array:
    """Rotary position embedding, pairing channel i with channel i + D/2."""
    a, b = jnp.split(_times(gain, x.astype(jnp.float32)), 2, axis=-1)
    cos, sin = rotation
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def _times(gain: float, x: jax.Array) -> jax.Array:
    return x if gain == 1 else gain * x
