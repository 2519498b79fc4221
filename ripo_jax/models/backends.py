"""Which attention kernels a device and a model allow, and what each asks of its caller."""

import dataclasses
import functools
import importlib
import sys
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ripo_jax.cluster.hardware import Chip
from ripo_jax.core.errors import UserError
from ripo_jax.models.architecture import Architecture
from ripo_jax.models.kernels import cudnn

Section = Literal["train", "rollout"]


@dataclasses.dataclass(frozen=True)
class Backend:
    """An implementation of attention, and the shapes and packing that it needs."""

    name: str
    module: str  # in `kernels`; imported only when used, since Pallas is slow to load
    head_sizes: tuple[int, ...] = (64, 128)
    grain: int = 16  # row lengths are multiples of this
    shares_prompts: bool = True
    answers_per_row: int | None = None
    suits_long_rows: bool = False  # whether a row costs only what its segments cost, with nothing for its square
    query_rows: int = sys.maxsize  # the queries × heads that can share one read of a key/value head's context
    interleaved: bool = False  # whether the cache holds keys and values in one array
    # How it takes a window: not at all; as a value; as a value, if no prompt is shared; as a setting of its program.
    windows: Literal["no", "any", "unshared", "compiled"] = "no"
    settings: tuple[tuple[str, int], ...] = ()  # the kernel's keyword arguments, where they are not its defaults

    @property
    def label(self) -> str:
        """The name with the settings, as in `splash block=1024 fused=True`."""
        return " ".join([self.name, *(f"{key}={value}" for key, value in self.settings)])

    def using(self, **settings: int) -> "Backend":
        return dataclasses.replace(self, settings=tuple(settings.items()))

    def most_queries(self, group: int) -> int:
        """The queries a row that one read of the context serves, with `group` query heads to a key/value head."""
        return max(self.query_rows // group, 1)

    def kernel(self, name: Literal["packed", "paged"]) -> Callable[..., jax.Array]:
        module = importlib.import_module(f"ripo_jax.models.kernels.{self.module}")
        return functools.partial(getattr(module, name), **dict(self.settings))


XLA = Backend("xla", "xla", windows="any")
# It computes no block between two answers, but its grid still takes a step for each.
SPLASH = Backend("splash", "splash", head_sizes=(64, 128, 256), grain=512, shares_prompts=False, windows="compiled")
TPU_PAGED = Backend("paged", "tpu_paged", head_sizes=(128,), query_rows=1)
TPU_RAGGED = Backend("ragged", "tpu_ragged", head_sizes=(128,), interleaved=True)
# With heads of 64 it is right in the interpreter, but on an H100 it did not finish.
HOPPER_PACKED = Backend(
    "mosaic", "hopper_packed", head_sizes=(128,), grain=128, suits_long_rows=True, windows="unshared"
)
HOPPER_PAGED = Backend("mosaic", "hopper_paged", query_rows=64)
CUDNN = Backend("cudnn", "cudnn", grain=512, shares_prompts=False, answers_per_row=cudnn.SEGMENTS, suits_long_rows=True)


def kernels(section: Section, chip: Chip) -> list[Backend]:
    """Those that run on this chip, best first."""
    training = section == "train"
    if chip.platform == "tpu":
        # v2 and v3 have too little scalar memory for page tables, and Pallas has no bfloat16 products for them.
        if chip.name in ("TPU v2", "TPU v3"):
            return []
        return [SPLASH] if training else [TPU_PAGED, TPU_RAGGED]
    # The Hopper kernels multiply with `wgmma`, an instruction that Blackwell no longer has.
    found = [HOPPER_PACKED if training else HOPPER_PAGED] if chip.cuda == 9 else []
    if training and chip.cuda >= 8:
        found.append(CUDNN)
    return found


def candidates(usual: Backend) -> list[Backend]:
    """What a run under `auto` tries in the place of this one, which comes first."""
    if usual == SPLASH:
        larger = [SPLASH.using(block=block, fused=fused) for fused in (False, True) for block in (1024, 2048)]
        return [usual, SPLASH.using(skip=False), *larger]
    if usual in (TPU_PAGED, TPU_RAGGED):
        return [usual, *(TPU_RAGGED.using(pages=pages, queries=queries) for pages in (8, 16) for queries in (8, 32))]
    if usual == HOPPER_PAGED:  # so that wrong results with several queries cost only speculation
        return [usual, dataclasses.replace(usual, name="mosaic, one query", query_rows=1)]
    return [usual]


class Shape(NamedTuple):
    """What a model asks of an attention kernel."""

    head_size: int
    dtype: DTypeLike
    window: int | None = None
    group: int = 1  # query heads to a key/value head

    @classmethod
    def of(cls, arch: Architecture, dtype: DTypeLike) -> "Shape":
        return cls(arch.head_dim, dtype, arch.window, arch.heads // arch.kv_heads)


def choose(section: Section, wanted: str, chip: Chip, shape: Shape, queries: int = 1) -> Backend:
    """The back end that `SECTION.attention` names, or for `auto` the best that takes this shape.

    Every pass will have at least `queries` a row.
    """
    usable = []
    for backend in kernels(section, chip):
        obstacle = _obstacle(backend, shape)
        most = backend.most_queries(shape.group)
        if wanted == backend.name and obstacle:
            raise UserError(f"{section}.attention is {wanted}, which takes no {obstacle}. Set it to auto.")
        if wanted == backend.name and most < queries:
            raise UserError(
                f"rollout.speculate is {queries - 1}, but with rollout.attention={wanted} this model can take at most "
                f"{most - 1} proposals. Set either to auto."
            )
        if not obstacle and most >= queries:
            is_unshared = shape.window and backend.windows == "unshared"
            usable.append(dataclasses.replace(backend, shares_prompts=False) if is_unshared else backend)
    for backend in (*usable, XLA):
        if wanted in ("auto", backend.name):
            return backend
    raise UserError(
        f"{section}.attention is {wanted}, which does not run on {chip.name}. "
        f"Choose from: {', '.join(['auto', *(b.name for b in usable), XLA.name])}."
    )


def fallback(section: Section, chip: Chip, shape: Shape) -> str | None:
    """A sentence on why none of the chip's kernels serves this shape, if it has some and that is so."""
    obstacles = {backend.name: _obstacle(backend, shape) for backend in kernels(section, chip)}
    if not obstacles or not all(obstacles.values()):
        return None
    reasons = ", and ".join(f"{name} takes no {obstacle}" for name, obstacle in obstacles.items())
    return f"Attention for {'training' if section == 'train' else 'decoding'} falls back to the slower xla: {reasons}."


def _obstacle(backend: Backend, shape: Shape) -> str | None:
    if jnp.dtype(shape.dtype) != jnp.bfloat16:
        return jnp.dtype(shape.dtype).name
    if shape.head_size not in backend.head_sizes:
        return f"heads of size {shape.head_size}"
    return "sliding window" if shape.window and backend.windows == "no" else None
