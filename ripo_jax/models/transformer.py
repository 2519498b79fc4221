"""The decoder of Llama 3, Qwen2 and Qwen3.

Axes: B rows, T tokens, E embedding, H query heads, K key/value heads, D head size, V vocabulary.
Matrices are [out, in], as Hugging Face stores them. Layers are stacked on a leading axis.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from ripo_jax.models.architecture import Architecture
from ripo_jax.models.products import linear
from ripo_jax.sharding import constrain

# (q [B, T, H, D], k and v [B, T, K, D], cache, layer index) -> (output [B, T, H, D], cache)
Attend = Callable[[jax.Array, jax.Array, jax.Array, Any, jax.Array], tuple[jax.Array, Any]]

_OUTSIDE_LAYERS = ("embedding", "final_norm", "head")


class Layer(nnx.Module):
    def __init__(self, arch: Architecture, weights: Mapping[str, Any]) -> None:
        self.arch = arch
        self.weights = nnx.Dict({name: nnx.Param(value) for name, value in weights.items()})

    def __call__(
        self, x: jax.Array, angles: jax.Array, attend: Attend, cache: Any, index: jax.Array
    ) -> tuple[jax.Array, Any]:
        h = self._norm("attention_norm", x)
        q, k, v = (self._heads(name, h) for name in "qkv")
        if self.arch.qk_norm:
            q, k = self._norm("q_norm", q), self._norm("k_norm", k)
        attended, cache = attend(_rotate(q, angles), _rotate(k, angles), v, cache, index)
        x = constrain(x + self._project("out", attended.reshape(*x.shape[:2], -1)), "rows", None, None)

        h = self._norm("mlp_norm", x)
        h = constrain(jax.nn.silu(self._project("gate", h)) * self._project("up", h), "rows", None, "mlp")
        return constrain(x + self._project("down", h), "rows", None, None), cache

    def _heads(self, name: str, x: jax.Array) -> jax.Array:
        y = self._project(name, x).reshape(*x.shape[:2], -1, self.arch.head_dim)
        return constrain(y, "rows", None, "heads", None)

    def _project(self, name: str, x: jax.Array) -> jax.Array:
        y = linear(x, self.weights[name][...].astype(x.dtype))
        bias = f"{name}_bias"
        return y + self.weights[bias][...].astype(x.dtype) if bias in self.weights else y

    def _norm(self, name: str, x: jax.Array) -> jax.Array:
        return _rms_norm(x, self.weights[name][...], self.arch.norm_eps)


class Transformer(nnx.Module):
    """The policy. `weights` has the entries of `models.weights.table`, as arrays or as their shardings or shapes."""

    def __init__(self, arch: Architecture, weights: Mapping[str, Any]) -> None:
        self.arch = arch
        self.embedding = nnx.Param(weights["embedding"])
        self.final_norm = nnx.Param(weights["final_norm"])
        self.head = nnx.Param(weights["head"]) if "head" in weights else nnx.data(None)
        self.layers = Layer(arch, {name: w for name, w in weights.items() if name not in _OUTSIDE_LAYERS})

    def __call__(
        self,
        tokens: jax.Array,
        positions: jax.Array,
        attend: Attend,
        cache: Any = None,
        *,
        dtype: DTypeLike = jnp.float32,
        remat: bool = False,
    ) -> tuple[jax.Array, Any]:
        """Final hidden states [B, T, E] for tokens and positions [B, T], and the cache as `attend` left it."""
        x = constrain(self.embedding[...][tokens].astype(dtype), "rows", None, None)
        angles = positions[..., None, None] * jnp.asarray(self.arch.rope_frequencies())

        def step(carry: tuple[jax.Array, Any], item: tuple[Layer, Any]) -> tuple[tuple[jax.Array, Any], None]:
            layer, index = item
            return layer(carry[0], angles, attend, carry[1], index), None

        body = jax.checkpoint(step, prevent_cse=False) if remat else step
        (x, cache), _ = jax.lax.scan(body, (x, cache), (self.layers, jnp.arange(self.arch.layers)))
        return _rms_norm(x, self.final_norm[...], self.arch.norm_eps), cache

    def head_matrix(self) -> jax.Array:
        """[V, E]"""
        return (self.embedding if self.head is None else self.head)[...]

    def named_weights(self) -> dict[str, Any]:
        """The mapping that the model was built from."""
        params = {name: getattr(self, name) for name in _OUTSIDE_LAYERS} | dict(self.layers.weights.items())
        return {name: param.get_value() for name, param in params.items() if param is not None}


def _rms_norm(x: jax.Array, scale: jax.Array, eps: float) -> jax.Array:
    y = x.astype(jnp.float32)
    y *= jax.lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + eps)
    return y.astype(x.dtype) * scale.astype(x.dtype)


def _rotate(x: jax.Array, angles: jax.Array) -> jax.Array:
    """Rotary position embedding, pairing channel i with channel i + D/2."""
    a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)
