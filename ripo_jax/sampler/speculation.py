"""How many tokens to propose in a pass. It follows from counts and arithmetic, never a clock, so a resume is exact."""

import dataclasses
import math
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ripo_jax.cluster.hardware import Chip
from ripo_jax.models import costs
from ripo_jax.models.architecture import Architecture
from ripo_jax.models.backends import Backend
from ripo_jax.sampler.sizes import Sizes, is_toy, token_bytes

# How often the first, second, ... of 7 proposals is right if those before it were, in recorded answers to maths
# problems, as `python -m benchmarks.speculation acceptance` counts. For fewer proposals these are a little low.
USUAL_RATES = (0.39, 0.63, 0.70, 0.75, 0.77, 0.80, 0.81)
AUTO = (0, 3, 7)  # the numbers of proposals that `auto` chooses from
_TRUST = 128  # trials that the usual rates count for
_MEMORY = 0.97  # what is left of the counts after a dispatch; so proposals that were given up are tried again
_LEAST_GAIN = 1.1  # over plain decoding; the arithmetic is rough, and each number of proposals is another program
_MOST_LOGITS = 1 / 32  # of an accelerator's memory, for those of one pass

# Operations in the time that one byte is read, where the speeds are unknown. Both are low, to propose too seldom.
_CPU_BALANCE = 3
_ACCELERATOR_BALANCE = 100
_FLOAT32_SLOWDOWN = 16  # of an accelerator's products


@dataclasses.dataclass(frozen=True)
class PassTime:
    """The least seconds of one pass on one replica. Where a chip's speeds are unknown, only their ratios count."""

    weights: float  # to read them, but for experts
    products: float  # to multiply one token by them
    cache: float  # to read one cached token
    attention: float  # for one token to attend to a cached one
    draw: float  # to write one token's logits and read them back
    experts: float = 0.0  # to read all that the replica holds
    unvisited: float = 0.0  # the chance that an expert gets no visit, for each token of the replica's pass
    windowed: float = 0.0  # the share of the layers that read only a `window` of each context
    window: int = 0

    @classmethod
    def of(cls, arch: Architecture, chip: Chip, dtype: DTypeLike, tensor: int, spread: int = 1) -> "PassTime":
        width = jnp.dtype(dtype).itemsize
        is_cpu = chip.platform == "cpu"
        bandwidth = chip.bandwidth or 1.0
        flops = chip.flops or bandwidth * (_CPU_BALANCE if is_cpu else _ACCELERATOR_BALANCE)
        if width == 4 and not is_cpu:
            flops /= _FLOAT32_SLOWDOWN
        experts = costs.expert_parameters(arch) / tensor
        others = costs.weights_read(arch) / tensor - experts
        active = arch.experts.active / arch.experts.count if arch.experts else 0
        return cls(
            weights=others * width / bandwidth,
            products=2 * (others + active * experts) / flops,
            cache=token_bytes(arch, dtype, tensor) / bandwidth,
            attention=4 * arch.layers * arch.heads * arch.head_dim / tensor / flops,
            draw=2 * 4 * arch.vocab / tensor / bandwidth,
            experts=experts / spread * width / bandwidth,
            unvisited=(1 - active) ** spread,
            windowed=sum(arch.windowed) / arch.layers,
            window=arch.window or 0,
        )

    def seconds(self, rows: float, context: float, proposals: int) -> float:
        """For a batch of `rows` with `context` cached tokens in all. Each part waits for memory or for arithmetic."""
        queries = 1 + proposals
        visited = 1 - self.unvisited ** (rows * queries)  # if the routing is even
        layers = max(self.weights + visited * self.experts, rows * queries * self.products)
        context -= self.windowed * max(context - rows * self.window, 0)
        return layers + context * max(self.cache, queries * self.attention) + rows * queries * self.draw


class Acceptance:
    """How often proposals have been right of late, in one rollout."""

    def __init__(self) -> None:
        self._tried = np.zeros(len(USUAL_RATES))
        self._right = np.zeros(len(USUAL_RATES))

    def count(self, kept: np.ndarray, proposals: int) -> None:
        """`kept` has the tokens that each answer got from each pass of a dispatch."""
        self._tried *= _MEMORY
        self._right *= _MEMORY
        for depth in range(proposals):
            self._tried[depth] += np.count_nonzero(kept > depth)
            self._right[depth] += np.count_nonzero(kept > depth + 1)

    def tokens_per_pass(self, proposals: int) -> float:
        rates = (self._right + _TRUST * np.array(USUAL_RATES)) / (self._tried + _TRUST)
        return float(1 + np.cumprod(rates[:proposals]).sum())


@dataclasses.dataclass(frozen=True)
class Speculation:
    """The numbers of proposals that a sampler chooses from, fewest first."""

    options: tuple[int, ...] = (0,)
    time: PassTime | None = None  # needed to choose among several
    most_tokens: float = math.inf  # in a pass with proposals that were chosen

    def proposals(self, rows: int, context: float, acceptance: Acceptance) -> int:
        """Those that give the most tokens a second. More must be clearly faster than fewer."""
        options = self._fitting(rows)
        if self.time is None:
            return options[0]
        speeds = {n: acceptance.tokens_per_pass(n) / self.time.seconds(rows, context, n) for n in options}
        best = options[0]
        for more in options[1:]:
            if speeds[more] >= _LEAST_GAIN * speeds[best]:
                best = more
        return best

    def widest(self, sizes: Sizes) -> tuple[int, int]:
        """The rows and proposals of the pass with proposals that may have the most tokens; with none, the plain one."""
        shapes = [(rows, n) for rows in sizes.decode_batches for n in self._fitting(rows) if n]
        return max(shapes, key=lambda shape: shape[0] * (1 + shape[1]), default=(sizes.slots, 0))

    def _fitting(self, rows: int) -> list[int]:
        return [self.options[0], *(n for n in self.options[1:] if rows * (1 + n) <= self.most_tokens)]


PLAIN = Speculation()


def choose(
    wanted: int | Literal["auto"], arch: Architecture, chip: Chip, dtype: DTypeLike, sizes: Sizes, attention: Backend
) -> Speculation:
    """What `rollout.speculate` means for this model and sampler."""
    if wanted != "auto":
        return Speculation((wanted,))
    if is_toy(arch, chip):
        return PLAIN
    queries = attention.most_queries(arch.heads // arch.kv_heads)
    return Speculation(
        options=tuple(n for n in AUTO if n == 0 or n < queries),
        time=PassTime.of(arch, chip, dtype, sizes.tensor, sizes.spread),
        most_tokens=_MOST_LOGITS * (chip.memory or math.inf) / (4 * arch.vocab / sizes.tensor),
    )
