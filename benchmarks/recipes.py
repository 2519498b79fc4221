"""The sampling time that speculation saves in the papers' recipes, simulated: `python -m benchmarks.recipes`.

The real scheduler and the real choice of proposals run with no model. Lengths and right proposals are drawn at random,
and each pass takes what `plan`'s cost model says.
"""

import argparse
import collections
import itertools
from typing import NamedTuple

import numpy as np

from benchmarks import tail
from benchmarks.accelerator import QWEN3_1_7B
from ripo_jax import config_files
from ripo_jax.cluster import hardware
from ripo_jax.planning.layout import Layout, architecture
from ripo_jax.sampler.drafts import Draft, SharedPrompt
from ripo_jax.sampler.scheduler import Scheduler
from ripo_jax.sampler.sizes import Sizes
from ripo_jax.sampler.speculation import PLAIN, USUAL_RATES, Acceptance, PassTime, Speculation

R1_1_5B = {
    "model_type": "qwen2",
    "vocab_size": 151_936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": False,
}
_MODELS = {"ripo_qwen": QWEN3_1_7B, "disco_r1": R1_1_5B}


class Rollout(NamedTuple):
    seconds: float
    tokens_per_pass: float


def simulate(
    lengths: np.ndarray, sizes: Sizes, replicas: int, time: PassTime, proposing: Speculation, rates: np.ndarray
) -> Rollout:
    """For answers of `lengths` [Q, G], where proposal j is right with probability rates[j] if those before it are."""
    rng = np.random.default_rng(0)
    queue: collections.deque[list[Draft]] = collections.deque()
    for q, group in enumerate(lengths):
        prompt = SharedPrompt([q] * tail.PROMPT_TOKENS)
        limit = sizes.max_tokens - tail.PROMPT_TOKENS
        queue.append([Draft(prompt, 0, limit, q * len(group) + g) for g in range(len(group))])
    schedulers = [Scheduler(queue, sizes.slots, sizes.pages, sizes.page_size, sizes.passes) for _ in range(replicas)]
    acceptance = Acceptance()
    seconds = 0.0
    answer_passes = 0
    while True:
        seconds += time.products * max(sum(len(piece.tokens) for piece in s.plan().pieces) for s in schedulers)
        if not (running := max(len(s.running) for s in schedulers)):
            return Rollout(seconds, lengths.sum() / answer_passes)
        rows, floor = sizes.decode_batch(running, any(s.backlog for s in schedulers))
        proposals = proposing.proposals(rows, max(s.context for s in schedulers), acceptance)
        left, context = np.zeros((2, replicas, rows), int)
        for r, scheduler in enumerate(schedulers):
            for b, draft in enumerate(scheduler.running):
                left[r, b] = min(scheduler.budget(draft), lengths.flat[draft.number] - len(draft.tokens))
                context[r, b] = draft.position + 1

        kept: list[np.ndarray] = []
        while len(kept) < sizes.passes and np.count_nonzero(left, axis=1).max() > floor:
            seconds += time.seconds(rows, np.sum(context * (left > 0), axis=1).max(), proposals)
            right = rng.random((replicas, rows, proposals)) < rates[:proposals]
            kept.append(np.minimum(1 + np.cumprod(right, axis=-1).sum(axis=-1), left))
            left = left - kept[-1]
            context = context + kept[-1]
        acceptance.count(np.array(kept), proposals)
        answer_passes += int(np.count_nonzero(kept))

        for scheduler, counts in zip(schedulers, np.sum(kept, axis=0).tolist(), strict=True):
            scheduler.horizon = sizes.passes * (1 + proposals)
            for draft, count in zip(list(scheduler.running), counts, strict=False):
                draft.tokens += [0] * count
                if len(draft.tokens) == lengths.flat[draft.number]:
                    scheduler.release(draft)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", nargs="+", default=["h100:8", "v6e:4x4"])
    parser.add_argument("--shares", nargs="+", type=float, default=[1, 0.8], help="of the usual acceptance rates")
    given = parser.parse_args()
    print("| Recipe | Devices | Plain, s | Share of the usual rates | Tokens a pass | Seconds | Speed-up |")
    for recipe, devices in itertools.product(_MODELS, given.devices):
        config = config_files.load(recipe)
        machines = hardware.named(devices)
        layout = Layout(config, architecture(config, _MODELS[recipe]), machines)
        sizes = layout.sizes
        coming = tail.problems(config.rollout, config.rollout.max_new_tokens / 4)
        lengths = np.array(list(itertools.islice(coming, config.rollout.prompts)))
        time = PassTime.of(layout.arch, machines.chip, layout.dtype, sizes.tensor, sizes.spread)
        setting = (lengths, sizes, machines.devices // sizes.tensor, time)
        auto = layout.most_speculation(sizes)
        plain = simulate(*setting, PLAIN, np.zeros(0)).seconds
        for share in given.shares:
            seconds, gain = simulate(*setting, auto, share * np.array(USUAL_RATES))
            figures = f"{plain:.1f} | {share} | {gain:.2f} | {seconds:.1f} | {plain / seconds:.2f}"
            print(f"| {recipe} | {devices} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
