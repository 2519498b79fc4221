"""The sampler's fixed shapes, and how they are chosen when the config leaves them open."""

import dataclasses
import math

import jax.numpy as jnp
from jax.typing import DTypeLike

from ripo_jax.cluster.hardware import Chip, Machines
from ripo_jax.core.errors import UserError
from ripo_jax.models import weights
from ripo_jax.models.architecture import Architecture
from ripo_jax.models.kernels.xla import PAGES_PER_BLOCK
from ripo_jax.models.kv_cache import spread_kv_heads
from ripo_jax.sampler import replicas
from ripo_jax.sampler.scheduler import fewest_pages, pages_for

_CPU_CACHE_BYTES = 2**31
_TPU_TABLE_ENTRIES = 2**17  # the paged kernel keeps all page tables in 1 MiB of scalar memory; this is half
_FILL = 0.85  # of an accelerator's memory; the rest is for the programs' temporaries, and for fragmentation
_SMALL_MODEL = 10**7  # parameters; below this, calls and compiling outweigh what a CPU's faster paths save
_SIBLINGS = 8  # the usual size of a group
_LONG_SEQUENCE = 160  # tokens; from here on, a CPU soon wins back the minute that unrolled layers take to compile


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The shapes of a sampler's cache and programs."""

    tensor: int  # devices to a replica; the rest are per replica
    slots: int
    pages: int
    page_size: int
    max_tokens: int  # of a prompt and its answer together
    prefill_rows: int  # pages of prompt per dispatch
    passes: int = 16  # the most in one decode dispatch
    unrolled: bool = False  # layers; under a scan, a GPU or CPU copies each layer's weights for every token
    siblings: int = 1  # the most answers that XLA's attention serves with one read of their prompt
    spread: int = 1  # replicas that share one copy of the experts

    @property
    def table_width(self) -> int:
        """The entries of an answer's list of pages."""
        return PAGES_PER_BLOCK * pages_for(self.max_tokens, PAGES_PER_BLOCK * self.page_size)

    @property
    def decode_batches(self) -> list[int]:
        """The sizes that the batch shrinks through, smallest first."""
        return sorted({min(self.slots, max(-(-self.slots // part), 8)) for part in (1, 2, 4, 8)})

    def decode_batch(self, running: int, backlog: bool) -> tuple[int, int]:
        """A dispatch's rows, and the live ones at which it ends early: to refill slots, or for a smaller batch."""
        rows = next(size for size in self.decode_batches if size >= running)
        if backlog:
            return rows, running - max(running // 8, 1)
        return rows, max((size for size in self.decode_batches if size < rows), default=0)

    @property
    def prefill_batches(self) -> list[int]:
        return sorted({self.prefill_rows, -(-self.prefill_rows // 4)})


def token_bytes(arch: Architecture, dtype: DTypeLike, tensor: int) -> int:
    """What one token takes in the cache of one device."""
    kv_heads = spread_kv_heads(arch.heads, arch.kv_heads, tensor)
    own = kv_heads if kv_heads % tensor else kv_heads // tensor
    return 2 * arch.layers * own * arch.head_dim * jnp.dtype(dtype).itemsize


def is_toy(arch: Architecture, chip: Chip) -> bool:
    """Whether the model is so small that a plain program is the fastest."""
    return chip.platform == "cpu" and weights.count(arch) <= _SMALL_MODEL


def takes_cpu_paths(arch: Architecture, machines: Machines) -> bool:
    return machines.chip.platform == "cpu" and machines.devices == 1 and not is_toy(arch, machines.chip)


def choose(
    arch: Architecture,
    machines: Machines,
    dtype: DTypeLike,
    *,
    answers: int,
    max_tokens: int,
    resident: float = 0,
    slots: int | None = None,
    tensor: int | None = None,
    cache_tokens: int | None = None,
) -> Sizes:
    """Sizes for `answers` a step, beside a trainer that holds `resident` bytes on each device.

    They depend on the devices' total memory and not on what is free, so a resumed run gets the same.
    """
    memory = machines.chip.memory
    per_host = machines.per_host

    def copy(tensor: int, spread: int = 1) -> int:
        return replicas.per_device(arch, tensor, spread) * jnp.dtype(dtype).itemsize

    if tensor is None:
        divisors = [n for n in range(1, per_host + 1) if per_host % n == 0]
        tensor = next((n for n in divisors if not memory or copy(n) <= memory / 4), per_host)
    elif per_host % tensor:
        raise UserError(f"rollout.tensor is {tensor}, but must divide the devices of one host, which has {per_host}.")
    spreads = _spreads(arch, machines, tensor)
    spread = next((n for n in spreads if not memory or copy(tensor, n) <= memory / 4), spreads[-1])
    count = machines.devices // tensor
    slots = -(-min(slots or count * (256 if memory else 64), answers) // count)

    page_size = 64 if memory else min(max(-(-max_tokens // PAGES_PER_BLOCK), 8), 16)  # a block is read whole
    fewest = fewest_pages(max_tokens, page_size)
    if machines.chip.platform == "tpu":
        slots = min(slots, max(_TPU_TABLE_ENTRIES // fewest, 1))
    if cache_tokens is None:
        room = _FILL * memory - resident - copy(tensor, spread) if memory else _CPU_CACHE_BYTES / per_host
        pages = max(fewest, int(room // (page_size * token_bytes(arch, dtype, tensor))))
    elif cache_tokens < max_tokens:
        raise UserError(f"rollout.cache_tokens is {cache_tokens}, but one prompt and answer may need {max_tokens}.")
    else:
        pages = fewest_pages(cache_tokens, page_size)
    pages = min(pages, slots * fewest)
    prefill_rows = pages_for(2048 if memory else 128, page_size)
    unrolled = machines.chip.platform == "gpu" or (takes_cpu_paths(arch, machines) and max_tokens >= _LONG_SEQUENCE)
    unrolled |= bool(arch.experts) and not is_toy(arch, machines.chip)  # a scan would copy even those that are idle
    siblings = _SIBLINGS if slots >= _SIBLINGS and not is_toy(arch, machines.chip) else 1
    return Sizes(
        tensor, slots, pages, page_size, max_tokens, prefill_rows, unrolled=unrolled, siblings=siblings, spread=spread
    )


def _spreads(arch: Architecture, machines: Machines, tensor: int) -> list[int]:
    """The numbers of replicas that can share the experts evenly, within one TPU slice."""
    if not arch.experts or arch.experts.count % tensor:
        return [1]
    most = math.gcd(machines.devices // machines.slices // tensor, arch.experts.count // tensor)
    return [n for n in range(1, most + 1) if most % n == 0]
