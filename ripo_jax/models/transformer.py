"""The decoder of Llama 3, Qwen2 and Qwen3.

Axes: B rows, T tokens, E embedding, H query heads, K key/value heads, D head size, V vocabulary.
Matrices are [out, in], as Hugging Face stores them. Layers are stacked on a leading axis.
All that a family computes is in `embed`, `rope`, `Layer` and `final_norm`, which a CPU's update also calls one by one.
"""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import linen, struct
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from ripo_jax.cluster.sharding import constrain
from ripo_jax.models.architecture import Architecture
from ripo_jax.models.products import linear

# (q [B, T, H, D], k and v [B, T, K, D], cache, layer index) -> (output [B, T, H, D], cache)
Attend = Callable[[jax.Array, jax.Array, jax.Array, Any, jax.Array], tuple[jax.Array, Any]]

Rotation = tuple[jax.Array, jax.Array]  # RoPE's cosines and sines, [B, T, 1, D/2]
Weights = dict[str, Any]  # arrays, or their shardings or shapes, under the names of `weights.table`
# What the backward pass recomputes of a layer: nothing; all but its matrix products and attention; everything.
Remat = Literal["off", "light", "full"]

MATRICES = ("q", "k", "v", "out", "gate", "up", "down")
_OUTSIDE_LAYERS = ("embedding", "final_norm", "head")


def is_trained(arch: Architecture, name: str) -> bool:
    return not arch.lora_rank or "_lora_" in name or (arch.critic and name == "head")


class Layer(linen.Module):  # not NNX, which rests on JAX's private modules, and has failed to import with a new JAX
    """One layer of the decoder: attention and then the MLP, each added to its input."""

    arch: Architecture

    def __call__(
        self, x: jax.Array, rotation: Rotation, attend: Attend, cache: Any, index: jax.Array
    ) -> tuple[jax.Array, Any]:
        h = constrain(self._norm("attention_norm", x), "rows", None, None)
        q, k, v = (self._heads(name, h) for name in "qkv")
        if self.arch.qk_norm:
            q = self._norm("q_norm", q)
            k = self._norm("k_norm", k)
        attended, cache = attend(_rotate(q, rotation), _rotate(k, rotation), v, cache, index)
        x = constrain(x + self._project("out", attended.reshape(*x.shape[:2], -1)), "rows", "tokens", None)

        h = constrain(self._norm("mlp_norm", x), "rows", None, None)
        h = constrain(jax.nn.silu(self._project("gate", h)) * self._project("up", h), "rows", None, "mlp")
        return constrain(x + self._project("down", h), "rows", "tokens", None), cache

    def _heads(self, name: str, x: jax.Array) -> jax.Array:
        y = self._project(name, x).reshape(*x.shape[:2], -1, self.arch.head_dim)
        return constrain(y, "rows", None, "heads", None)

    def _project(self, name: str, x: jax.Array) -> jax.Array:
        def weight(suffix: str) -> jax.Array:
            return self.get_variable("params", name + suffix).astype(x.dtype)

        # Gathered over FSDP here. Left alone, the TPU compiler passes the parts round a ring, in the mesh's order.
        axes = (None, "mlp") if name in ("out", "down") else ("mlp", None)
        y = linear(x, constrain(weight(""), *axes))
        if self.has_variable("params", f"{name}_lora_a"):
            y += linear(linear(x, weight("_lora_a")) * (self.arch.lora_alpha / self.arch.lora_rank), weight("_lora_b"))
        if self.has_variable("params", f"{name}_bias"):
            y += weight("_bias")
        return checkpoint_name(y, "kept")

    def _norm(self, name: str, x: jax.Array) -> jax.Array:
        return rms_norm(x, self.get_variable("params", name), self.arch.norm_eps)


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
    ) -> tuple[jax.Array, Any]:
        """Final hidden states [B, T, E] for tokens and positions [B, T], and the cache as `attend` left it."""
        x = constrain(embed(self.arch, self.weights["embedding"][tokens].astype(dtype)), "rows", "tokens", None)
        rotation = rope(self.arch, positions)
        stack = self.stack()

        def step(carry: tuple[jax.Array, Any], item: tuple[Weights, Any]) -> tuple[Any, None]:
            own, index = item
            return Layer(self.arch).apply({"params": own}, carry[0], rotation, attend, carry[1], index), None

        if isinstance(stack["q"], list):
            body = jax.jit(step)  # so that a layer is traced and lowered once
            for index in range(self.arch.layers):
                (x, cache), _ = body((x, cache), ({name: w[index] for name, w in stack.items()}, jnp.int32(index)))
        else:
            (x, cache), _ = jax.lax.scan(rematerialised(step, remat), (x, cache), (stack, jnp.arange(self.arch.layers)))
        return constrain(final_norm(self.arch, self.weights["final_norm"], x), "rows", None, None), cache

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
    return rows


def final_norm(arch: Architecture, scale: jax.Array, x: jax.Array) -> jax.Array:
    """The head's input, from the last layer's output."""
    return rms_norm(x, scale, arch.norm_eps)


def rematerialised(layer: Callable[..., Any], remat: Remat) -> Callable[..., Any]:
    kept = jax.checkpoint_policies.save_only_these_names("kept") if remat == "light" else None
    return layer if remat == "off" else jax.checkpoint(layer, prevent_cse=False, policy=kept)


def rope(arch: Architecture, positions: jax.Array) -> Rotation:
    angles = positions[..., None, None] * jnp.asarray(arch.rope_frequencies())
    return jnp.cos(angles), jnp.sin(angles)


def rms_norm(x: jax.Array, scale: jax.Array, eps: float) -> jax.Array:
    y = x.astype(jnp.float32)
    y *= jax.lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + eps)
    return y.astype(x.dtype) * scale.astype(x.dtype)


def _rotate(x: jax.Array, rotation: Rotation) -> jax.Array:
    """Rotary position embedding, pairing channel i with channel i + D/2."""
    a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    cos, sin = rotation
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)
