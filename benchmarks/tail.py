"""The decode steps that carrying groups over saves: `python -m benchmarks.tail`.

The real scheduler and quota run over drawn lengths with no model, at the sizes that RIPO's recipe gets on H100s.
"""

import argparse
import collections
import itertools
import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from benchmarks.accelerator import QWEN3_1_7B
from ripo_jax import config, config_files
from ripo_jax.cluster import hardware
from ripo_jax.planning.layout import Layout, architecture
from ripo_jax.rollout.carrying import Quota
from ripo_jax.sampler.drafts import Draft, SharedPrompt
from ripo_jax.sampler.scheduler import Scheduler
from ripo_jax.sampler.sizes import Sizes

PROMPT_TOKENS = 128
_SIGMA = 0.8  # of the log-length, as in `costs.long_tailed`; half of the variance is the problem's
_SETTLING = 3  # steps that are left out, since the first put work off and get none back


class Step(NamedTuple):
    decode_steps: int
    prefilled: int  # tokens, with those of carried and paused answers
    trained: int  # tokens
    stale: int  # those of them that an earlier policy drew


def problems(rollout: config.Rollout, median: float) -> Iterator[np.ndarray]:
    """Each one's answer lengths, the same on every call."""
    rng = np.random.default_rng(0)
    while True:
        spread = _SIGMA * (rng.normal() + rng.normal(size=rollout.group_size)) / math.sqrt(2)
        yield np.clip(median * np.exp(spread), 1, rollout.max_new_tokens).astype(int)


def simulate(rollout: config.Rollout, sizes: Sizes, replicas: int, coming: Iterator[np.ndarray]) -> Iterator[Step]:
    lengths = np.zeros((0, rollout.group_size), int)
    drawn = lengths.copy()
    ages = np.zeros(0, int)
    while True:
        new = np.array(list(itertools.islice(coming, rollout.prompts + rollout.spare_prompts - len(ages))))
        lengths = np.vstack([lengths, new])
        before = np.vstack([drawn, 0 * new])
        ages = np.append(ages, [0] * len(new))
        quota = Quota.of(ages.tolist(), rollout.prompts, rollout.max_staleness)
        drawn = before.copy()
        work = _decode(lengths, drawn, quota, sizes, replicas)
        chosen = quota.chosen(np.all(drawn == lengths, axis=1))
        yield Step(*work, int(lengths[chosen].sum()), int(before[chosen].sum()))
        lengths, drawn, ages = (np.delete(x, chosen, axis=0) for x in (lengths, drawn, ages + 1))


def _decode(lengths: np.ndarray, drawn: np.ndarray, quota: Quota, sizes: Sizes, replicas: int) -> tuple[int, int]:
    """Advances `drawn` [Q, G] in place until the quota is met. Returns the decode steps and the prefilled tokens."""
    queue: collections.deque[list[Draft]] = collections.deque()
    for q in np.flatnonzero(np.any(drawn < lengths, axis=1)):
        prompt = SharedPrompt([int(q)] * PROMPT_TOKENS)
        numbers = q * lengths.shape[1] + np.flatnonzero(drawn[q] < lengths[q])
        queue.append([Draft(prompt, 0, sizes.max_tokens - PROMPT_TOKENS, n, [0] * drawn.flat[n]) for n in numbers])
    schedulers = [Scheduler(queue, sizes.slots, sizes.pages, sizes.page_size, sizes.passes) for _ in range(replicas)]
    steps = 0
    prefilled = 0
    ends = lengths.ravel().tolist()
    while not quota.is_met(np.all(drawn == lengths, axis=1)):
        longest = 0
        for scheduler in schedulers:
            prefilled += sum(len(piece.tokens) for piece in scheduler.plan().pieces)
            for draft in list(scheduler.running):
                count = min(scheduler.budget(draft), ends[draft.number] - len(draft.tokens))
                draft.tokens += [0] * count
                drawn.flat[draft.number] = len(draft.tokens)
                longest = max(longest, count)
                if len(draft.tokens) == ends[draft.number]:
                    scheduler.release(draft)
        steps += longest
    return steps, prefilled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", nargs="+", default=["h100:8", "h100:32"])
    parser.add_argument("--medians", nargs="+", type=int, default=[1024, 3840], help="of the answers' lengths")
    parser.add_argument("--spare", nargs="+", type=int, default=[32, 128], help="values of rollout.spare_prompts")
    parser.add_argument("--steps", type=int, default=12)
    given = parser.parse_args()
    print("| Devices | Median length | Spare prompts | Decode steps | Saved | Prefilled / trained | Stale tokens |")
    for devices, median, spare in itertools.product(given.devices, given.medians, [0, *given.spare]):
        checked = config_files.load("ripo_qwen", {"rollout.spare_prompts": str(spare)})
        machines = hardware.named(devices)
        sizes = Layout(checked, architecture(checked, QWEN3_1_7B), machines).sizes
        run = simulate(checked.rollout, sizes, machines.devices // sizes.tensor, problems(checked.rollout, median))
        steps = itertools.islice(run, _SETTLING, _SETTLING + given.steps)
        decode, prefilled, trained, stale = map(statistics.fmean, zip(*steps, strict=True))
        if not spare:
            plain = decode
        shares = " | ".join(f"{share:.0%}" for share in (1 - decode / plain, prefilled / trained, stale / trained))
        print(f"| {devices} | {median:,} | {spare} | {decode:,.0f} | {shares} |", flush=True)


if __name__ == "__main__":
    main()
