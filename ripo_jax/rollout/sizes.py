"""The sampler's fixed shapes, and how they are chosen when the config leaves them open."""

import dataclasses

import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from ripo_jax import sharding
from ripo_jax.errors import UserError
from ripo_jax.models import weights
from ripo_jax.models.architecture import Architecture
from ripo_jax.rollout.scheduler import fewest_pages, pages_for

_CPU_CACHE_BYTES = 2**31


@dataclasses.dataclass(frozen=True)
class Sizes:
    tensor: int  # devices to a replica; the rest are per replica
    slots: int
    pages: int
    page_size: int
    max_tokens: int  # of a prompt and its answer together
    prefill_rows: int  # pages of prompt per dispatch
    horizon: int = 16  # tokens per decode dispatch

    @property
    def decode_batches(self) -> list[int]:
        """The sizes that the batch shrinks through, smallest first."""
        return sorted({min(self.slots, max(-(-self.slots // part), 8)) for part in (1, 2, 4, 8)})

    @property
    def prefill_batches(self) -> list[int]:
        return sorted({self.prefill_rows, -(-self.prefill_rows // 4)})


def choose(
    arch: Architecture,
    mesh: Mesh,
    dtype: DTypeLike,
    *,
    answers: int,
    max_tokens: int,
    resident_bytes: int = 0,
    slots: int | None = None,
    tensor: int | None = None,
    cache_tokens: int | None = None,
) -> Sizes:
    """Sizes for `answers` a step, beside a trainer that holds `resident_bytes` a parameter.

    They depend on the devices' total memory and not on what is free, so a resumed run gets the same.
    """
    memory = sharding.device_memory(mesh)
    width, parameters = jnp.dtype(dtype).itemsize, weights.count(arch)
    if tensor is None:
        divisors = [n for n in range(1, mesh.size + 1) if mesh.size % n == 0]
        tensor = next((n for n in divisors if not memory or parameters * width / n <= memory / 4), mesh.size)
    replicas = sharding.ways(sharding.sampler_mesh(mesh, tensor), "rows")
    slots = -(-min(slots or replicas * (256 if memory else 64), answers) // replicas)

    page_size = 64 if memory else 16
    fewest = fewest_pages(max_tokens, page_size)
    if cache_tokens is None:
        room: float = _CPU_CACHE_BYTES / mesh.size
        if memory:
            trainer = parameters * resident_bytes / (mesh.size // mesh.shape["data"])
            room = 0.8 * memory - trainer - parameters * width / tensor
        kv_heads = arch.kv_heads if arch.kv_heads % tensor else arch.kv_heads // tensor
        pages = max(fewest, int(room // (2 * arch.layers * page_size * kv_heads * arch.head_dim * width)))
    elif cache_tokens < max_tokens:
        raise UserError(f"rollout.cache_tokens is {cache_tokens}, but one prompt and answer may need {max_tokens}.")
    else:
        pages = fewest_pages(cache_tokens, page_size)
    pages = min(pages, slots * fewest)
    return Sizes(
        tensor, slots, pages, page_size, max_tokens, prefill_rows=pages_for(4096 if memory else 256, page_size)
    )
