"""What the Hopper kernels share: tiles in shared memory, tensor-core products and a ring of buffers."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

Ref = Any
Carry = TypeVar("Carry")

ROWS = 64  # of one tensor-core product, which a warpgroup of 128 threads computes
MASKED = -1e30
PARAMS = plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Warpgroup)


class Softmax(NamedTuple):
    """A softmax over the keys seen so far, in base 2."""

    top: jax.Array  # [ROWS]
    total: jax.Array  # [ROWS]
    mixed: jax.Array  # [ROWS, D]

    @classmethod
    def empty(cls, size: int) -> "Softmax":
        return cls(jnp.full(ROWS, MASKED, jnp.float32), jnp.zeros(ROWS, jnp.float32), jnp.zeros((ROWS, size), "f"))

    def add(self, scores: jax.Array, values: Ref) -> "Softmax":
        top = jnp.maximum(self.top, scores.max(axis=1))
        weights = jnp.exp2(scores - by_row(top, scores))
        decay = jnp.exp2(self.top - top)
        total = decay * self.total + weights.sum(axis=1)
        new = product(weights.astype(values.dtype), values)
        return Softmax(top, total, by_row(decay, new) * self.mixed + new)

    def result(self) -> tuple[jax.Array, jax.Array]:
        """The weighted values, and log2 of the normaliser."""
        return self.mixed * by_row(1 / self.total, self.mixed), self.top + jnp.log(self.total) * math.log2(math.e)


def base2_scale(size: int) -> float:
    return math.log2(math.e) / math.sqrt(size)


def tiles(*shape: int) -> Any:
    """Shared memory for bfloat16 matrices, laid out as the tensor cores read them."""
    return plgpu.SMEM(shape, jnp.bfloat16, transforms=(plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)))


def product(a: Ref | jax.Array, b: Ref) -> jax.Array:
    def multiply(out: Ref) -> jax.Array:
        plgpu.wgmma(out, a, b)
        return out[...]

    return pl.run_scoped(multiply, plgpu.ACC((a.shape[0], b.shape[1]), jnp.float32))


def by_row(vector: jax.Array, like: jax.Array) -> jax.Array:
    return jax.lax.broadcast_in_dim(vector, like.shape, (0,))


def by_column(vector: jax.Array, like: jax.Array) -> jax.Array:
    return jax.lax.broadcast_in_dim(vector, like.shape, (1,))


def index(like: jax.Array, axis: int) -> jax.Array:
    return jax.lax.broadcasted_iota(jnp.int32, like.shape, axis)


def store(*copies: tuple[Ref, Ref]) -> None:
    """Copies from shared to global memory, and waits until they are done."""
    plgpu.commit_smem()
    for source, destination in copies:
        plgpu.copy_smem_to_gmem(source, destination)
    plgpu.wait_smem_to_gmem(0)


class Ring(NamedTuple):
    """Barriers that pass `count` blocks through a few slots of shared memory, from one warpgroup to others."""

    filled: Ref
    emptied: Ref
    count: jax.Array  # type: ignore[assignment]

    @staticmethod
    def barriers(slots: int, copies: int, readers: int) -> tuple[Any, Any]:
        return (
            plgpu.Barrier(num_arrivals=copies, num_barriers=slots),
            plgpu.Barrier(num_arrivals=readers, num_barriers=slots),
        )

    def write(self, copies: Callable[[jax.Array, jax.Array], list[tuple[Ref, Ref]]]) -> None:
        """`copies(i, slot)` lists what to fetch for block i."""
        slots = self.filled.shape[0]

        @pl.loop(0, self.count)
        def _(i: jax.Array) -> None:
            slot = jax.lax.rem(i, slots)
            pl.when(i >= slots)(lambda: plgpu.barrier_wait(self.emptied.at[slot]))
            for source, destination in copies(i, slot):
                plgpu.copy_gmem_to_smem(source, destination, self.filled.at[slot])

    def read(self, step: Callable[[jax.Array, jax.Array, Carry], Carry], carry: Carry) -> Carry:
        """Folds `step(i, slot, carry)` over the blocks. A step must be done with its slot when it returns."""
        slots = self.filled.shape[0]

        def one(i: jax.Array, carry: Carry) -> Carry:
            slot = jax.lax.rem(i, slots)
            plgpu.barrier_wait(self.filled.at[slot])
            carry = step(i, slot, carry)
            pl.when(i + slots < self.count)(lambda: plgpu.barrier_arrive(self.emptied.at[slot]))
            return carry

        return jax.lax.fori_loop(0, self.count, one, carry)
