"""The blocks that splash attention computes in packed rows: `python -m benchmarks.splash_blocks`.

The real packer lays out one of RIPO's mini-batches, and the count is that of the tables which the kernels get. It
needs no TPU, and says nothing of time.
"""

import argparse
import itertools

import jax.numpy as jnp
import numpy as np

from ripo_jax import config_files
from ripo_jax.learner import batches
from ripo_jax.learner.packing import Packer
from ripo_jax.models import backends, costs
from ripo_jax.models.kernels import splash

_PROMPT_TOKENS = 128
_ROW_TOKENS = 16_384


def packed_rows(median: int) -> list[np.ndarray]:
    """Each one's `visible_until`."""
    config = config_files.load("ripo_qwen", {})
    rollout = config.rollout
    lengths = costs.long_tailed((config.train.minibatch_prompts, rollout.group_size), median, rollout.max_new_tokens)
    groups = [batches.placeholder(_PROMPT_TOKENS, answers) for answers in lengths.tolist()]
    packer = Packer(1, _ROW_TOKENS, rollout.max_prompt_tokens, rollout.max_new_tokens, backends.SPLASH)
    return [micro.visible_until[0] for micro in packer.pack(groups, np.ones(lengths.shape, bool))]


def computed(until: np.ndarray, block: int, skip: bool = True) -> int:
    """By whichever of the three kernels computes the most."""
    kernel = splash.kernel_for(jnp.asarray(until), heads=1, block=block, skip=skip)
    tables = (kernel.fwd_mask_info, kernel.dq_mask_info, kernel.dkv_mask_info)
    return max(int(np.count_nonzero(one.block_mask)) for one in tables)


def needed(until: np.ndarray, block: int) -> int:
    """The blocks that hold a visible pair, found segment by segment."""
    edges = [0, *np.unique(until).tolist()]
    spans = {range(start // block, (end - 1) // block + 1) for start, end in itertools.pairwise(edges)}
    return len({pair for span in spans for pair in itertools.combinations_with_replacement(span, 2)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--medians", nargs="+", type=int, default=[1024, 3840], help="of the answers' lengths")
    parser.add_argument("--blocks", nargs="+", type=int, choices=[512, 1024, 2048], default=[512, 1024])
    given = parser.parse_args()
    print("| Median length | Block | Blocks with a visible pair | Computed | Without skipping | Pairs / visible |")
    for median, block in itertools.product(given.medians, given.blocks):
        rows = packed_rows(median)
        least = sum(needed(until, block) for until in rows)
        pruned, whole = (sum(computed(until, block, skip) for until in rows) for skip in (True, False))
        visible = sum(int((until - np.arange(len(until))).sum()) for until in rows)
        ratios = " | ".join(f"{x:.2f}×" for x in (pruned / least, whole / least, pruned * block**2 / visible))
        print(f"| {median:,} | {block:,} | {least:,} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
