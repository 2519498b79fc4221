"""One layer's mixture of experts against a dense MLP of the same active size, on the first device.

python -m benchmarks.experts
"""

import argparse
import functools
import json
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import timing
from ripo_jax.models import experts
from ripo_jax.models.architecture import Experts
from ripo_jax.models.products import linear
from ripo_jax.models.transformer import Weights

_EXPERTS = Experts(count=128, active=8, normalised=True)
_SHAPE = (2048, 768)  # Qwen3-30B-A3B's embedding, and the width of its experts


def _widen(product: experts.Product, weights: experts.Matrices, x: jax.Array) -> jax.Array:
    return jax.nn.silu(product(x, weights["gate"])) * product(x, weights["up"])


def _narrow(product: experts.Product, weights: experts.Matrices, x: jax.Array) -> jax.Array:
    return product(x, weights["down"])


def _dense(weights: Weights, x: jax.Array) -> jax.Array:
    return _narrow(linear, weights, _widen(linear, weights, x))


def _mixture(weights: Weights, x: jax.Array) -> jax.Array:
    matrices = {name: w for name, w in weights.items() if name != "router"}
    return experts.mix(_EXPERTS, _widen, _narrow, matrices, x, experts.route(_EXPERTS, weights["router"], x, None))


def _with_gradient(layer: Callable[..., jax.Array], weights: Weights, x: jax.Array) -> Any:
    y, pull_back = jax.vjp(layer, weights, x)
    return pull_back(y)


def measure(tokens: int, embed: int, width: int, skew: float, repeats: int) -> dict[str, Any]:
    """`skew` is the size of a part that all tokens have in common, which makes some experts popular."""
    dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    keys = iter(jax.random.split(jax.random.key(0), 9))

    def normal(*shape: int) -> jax.Array:
        return jax.random.normal(next(keys), shape, dtype) / shape[-1] ** 0.5

    def mlp(width: int, *stack: int) -> Weights:
        shapes = {"gate": (width, embed), "up": (width, embed), "down": (embed, width)}
        return {name: normal(*stack, *shape) for name, shape in shapes.items()}

    x = (normal(1, tokens, embed) + skew * normal(embed)) * embed**0.5
    router = normal(_EXPERTS.count, embed)
    layers = {
        "dense": (_dense, mlp(_EXPERTS.active * width)),
        "mixture": (_mixture, mlp(width, _EXPERTS.count) | {"router": router}),
    }
    visits = jnp.bincount(experts.route(_EXPERTS, router, x, None).used.ravel(), length=_EXPERTS.count)
    found: dict[str, Any] = {"largest_load": round(float(visits.max() / visits.mean()), 2)}
    for part in ("forward", "with_gradient"):
        works = {}
        for name, (layer, weights) in layers.items():
            program = jax.jit(layer if part == "forward" else functools.partial(_with_gradient, layer))
            works[name] = functools.partial(_wait_for, program, weights, x)
        timing.in_turn(works, 1)
        seconds = timing.in_turn(works, repeats)
        ratios = [ours / dense for ours, dense in zip(seconds["mixture"], seconds["dense"], strict=True)]
        medians = {f"{name}_seconds": statistics.median(times) for name, times in seconds.items()}
        found[part] = medians | {"ratio": statistics.median(ratios), "ratio_range": [min(ratios), max(ratios)]}
    return found


def _wait_for(program: Callable[..., Any], *inputs: Any) -> None:
    jax.block_until_ready(program(*inputs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--repeats", type=int, default=5)
    given = parser.parse_args()
    for routing, skew in (("even", 0.0), ("uneven", 0.7)):
        found = measure(given.tokens, *_SHAPE, skew, given.repeats)
        print(json.dumps({"routing": routing} | found), flush=True)


if __name__ == "__main__":
    main()
