"""Speed on a GPU or on one TPU host, with no download: `python -m benchmarks.accelerator`.

The model has Qwen3-1.7B's shape and random weights. Answers ignore stop tokens and run to lengths that are drawn
beforehand, so every system does the same work. Compilation is timed apart.
"""

import argparse
import dataclasses
import functools
import importlib.util
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import timing
from ripo_jax import config as configs
from ripo_jax.cluster import hardware
from ripo_jax.core.episodes import Episode, Group
from ripo_jax.core.problem import Problem
from ripo_jax.learner.learner import LearnerState
from ripo_jax.models import backends, comparisons, costs, weights
from ripo_jax.models.transformer import Transformer
from ripo_jax.planning import tuning
from ripo_jax.planning.layout import Layout, architecture
from ripo_jax.sampler.sampling import Sampling
from ripo_jax.sampler.sizes import token_bytes

QWEN3_1_7B = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "rope_theta": 1_000_000,
    "tie_word_embeddings": True,
}
TOY = QWEN3_1_7B | {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "head_dim": 8,
}
PARTS = ("kernels", "decode", "update", "step", "peer")


@dataclasses.dataclass(frozen=True)
class Workload:
    model: dict[str, Any]
    prompts: int = 32
    group_size: int = 8
    prompt_tokens: int = 128
    new_tokens: int = 1024  # decode: every answer; step: the cap, with a quarter of it as the median
    update_median: int = 2048  # update: one of RIPO's mini-batches, which is half of the prompts here
    update_limit: int = 15_360

    def prompt_ids(self) -> np.ndarray:
        return np.random.default_rng(0).integers(self.model["vocab_size"], size=(self.prompts, self.prompt_tokens))

    def step_lengths(self) -> np.ndarray:
        return costs.long_tailed((self.prompts, self.group_size), self.new_tokens / 4, self.new_tokens)


class Bench:
    def __init__(self, work: Workload, limit: int, overrides: dict[str, Any]) -> None:
        values = configs.base("grpo")
        sizes = {"prompts": work.prompts, "group_size": work.group_size, "max_prompt_tokens": work.prompt_tokens}
        values.update({"rollout": sizes | {"max_new_tokens": limit}, "train": {"minibatch_prompts": work.prompts // 2}})
        values.update_from_flattened_dict({"model.path": "random", "task.train": "random", **overrides})
        config = configs.check(values)
        self.work = work
        layout = Layout(config, architecture(config, work.model), hardware.present(jax.devices()))
        self.layout = tuning.tuned(layout, jax.devices(), {})
        mesh = self.layout.mesh(jax.devices())
        sampling = Sampling(self.layout.arch.vocab, stop_ids=())
        self.sampler = self.layout.sampler(mesh, sampling)
        self.learner = self.layout.learner(mesh, sampling)
        self.state = LearnerState(
            self.learner.optimizer.init(random_model(weights.abstract(self.layout.arch, mesh, self.layout.dtype)))
        )

    def generate(self, lengths: np.ndarray) -> list[list[Episode]]:
        prompts = self.work.prompt_ids().tolist()
        return self.sampler.generate(self.state.policy.model, prompts, self.work.group_size, lengths, jax.random.key(0))

    def update(self, answers: list[list[Episode]]) -> dict[str, Any]:
        """Every group is mixed, so no answer is skipped."""
        groups = mixed_groups(list(self.work.prompt_ids()), answers)
        self.state, metrics = self.learner.update(self.state, groups, jax.random.key(0), step=1)
        return metrics

    def share_of_peak(self, amount: float, seconds: float, peak: float | None) -> float | None:
        return peak and amount / seconds / (peak * self.layout.machines.devices)


def mixed_groups(prompts: list[np.ndarray], answers: list[list[Episode]]) -> list[Group]:
    """Every other answer is right."""
    rewards = np.arange(len(answers[0])) % 2
    return [Group(Problem([], ""), q, prompts[q], episodes=own).rescored(rewards) for q, own in enumerate(answers)]


def random_model(like: Transformer) -> Transformer:
    shapes = like.weights

    def make(key: jax.Array) -> dict[str, jax.Array]:
        keys = dict(zip(shapes, jax.random.split(key, len(shapes)), strict=True))
        noise = {
            name: jax.random.uniform(keys[name], x.shape, minval=-0.035, maxval=0.035) for name, x in shapes.items()
        }
        return {name: jnp.asarray(x + ("norm" in name), shapes[name].dtype) for name, x in noise.items()}

    return like.updated(
        jax.jit(make, out_shardings={name: x.sharding for name, x in shapes.items()})(jax.random.key(0))
    )


def timed(work: Callable[[], Any], repeats: int = 3) -> dict[str, float]:
    """The median and range of some runs, after one that compiles."""
    first, *rest = timing.in_turn({"work": work}, repeats + 1)["work"]
    return {"seconds": statistics.median(rest), "range": max(rest) - min(rest), "compiling": first - min(rest)}


def kernels(work: Workload) -> dict[str, Any]:
    chip = hardware.present(jax.devices()).chip
    shape = (work.model["num_attention_heads"], work.model["num_key_value_heads"], work.model["head_dim"])
    errors = {}
    for backend in backends.kernels("train", chip) or [backends.XLA]:
        errors[f"train {backend.name}"] = comparisons.packed_errors(backend, *shape, length=4 * work.new_tokens)
    for backend in backends.kernels("rollout", chip) or [backends.XLA]:
        errors[f"rollout {backend.name}"] = comparisons.paged_errors(backend, *shape)
        if backend.most_queries(shape[0] // shape[1]) >= 4:
            errors[f"rollout {backend.name}, 4 queries"] = comparisons.paged_errors(backend, *shape, queries=4)
    if not all(error < comparisons.TOLERANCE for kernel in errors.values() for error in kernel.values()):
        sys.exit(f"A kernel is wrong: {errors}")
    return errors


def decode(bench: Bench) -> dict[str, Any]:
    """Whole rollouts with every slot busy: copying the weights, prefill and the host's work are all on the clock."""
    work = bench.work
    layout = bench.layout
    lengths = np.full((work.prompts, work.group_size), work.new_tokens)
    result = timed(functools.partial(bench.generate, lengths), repeats=2)
    steps = bench.sampler.counts["decode_steps"]
    replicas = len(bench.sampler.replicas)
    cache = costs.cached_tokens_read(np.full(work.prompts, work.prompt_tokens), lengths)
    read = cache * token_bytes(layout.arch, layout.dtype, 1)
    read += steps * replicas * costs.weights_read(layout.arch) * layout.dtype.itemsize
    return result | {
        "attention": layout.decoding.label,
        "slots": layout.sizes.slots * replicas,
        "tokens_per_second": lengths.sum() / result["seconds"],
        "share_of_bandwidth": bench.share_of_peak(read, result["seconds"], layout.machines.chip.bandwidth),
    }


def update(work: Workload, overrides: dict[str, Any]) -> dict[str, Any]:
    """One gradient and optimizer step. Padding and recomputation take time, but do not count as work."""
    bench = Bench(work, work.update_limit, {"train.recompute_old": False} | overrides)
    layout = bench.layout
    rng = np.random.default_rng(0)
    lengths = costs.long_tailed((work.prompts // 2, work.group_size), work.update_median, work.update_limit)

    def answer(n: int) -> Episode:
        logp = np.full(n, -np.log(layout.arch.vocab), np.float32)
        return Episode(rng.integers(layout.arch.vocab, size=n, dtype=np.int32), logp, -logp, np.ones(n, bool), True)

    result = timed(functools.partial(bench.update, [[answer(n) for n in group] for group in lengths]), repeats=2)
    flops = 3 * costs.forward_flops(layout.arch, np.full(len(lengths), work.prompt_tokens), lengths)
    return result | {
        "attention": layout.compute.attention.label,
        "remat": {length: layout.compute.remat(length) for length in layout.packer.lengths},
        "tokens_per_second": lengths.sum() / result["seconds"],
        "peak_bytes": (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"),
        "estimated_bytes": layout.peaks()["update"],
        "utilisation": bench.share_of_peak(flops, result["seconds"], layout.machines.chip.flops),
    }


def step(bench: Bench) -> dict[str, Any]:
    """Sampling, the old log-probs and two updates."""
    last: dict[str, float] = {}

    def run() -> None:
        start = time.perf_counter()
        answers = bench.generate(bench.work.step_lengths())
        last["seconds_rollout"] = time.perf_counter() - start
        last["logp_gap"] = bench.update(answers)["logp_gap"]

    return timed(run) | last


def peer(work: Workload) -> dict[str, Any]:
    """In a process of its own, and before JAX has taken the device's memory."""
    if not (importlib.util.find_spec("torch") and importlib.util.find_spec("transformers")):
        return {"skipped": "needs torch and transformers"}
    job: dict[str, Any] = {"model": work.model, "prompts": work.prompt_ids().tolist()}
    job["lengths"] = work.step_lengths().tolist()
    job["toy"] = work.model is TOY
    command = [sys.executable, "-m", "benchmarks.transformers_step"]
    return json.loads(
        subprocess.run(command, input=json.dumps(job), stdout=subprocess.PIPE, text=True, check=True).stdout
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--toy", action="store_true", help="a size that a CPU can run")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="config keys, as in train.remat=full")
    arguments = parser.parse_args()
    hardware.claim_gpu_memory()
    work = Workload(TOY, 4, 2, 8, 16, 16, 48) if arguments.toy else Workload(QWEN3_1_7B)
    overrides = dict(item.split("=") for item in arguments.set)
    # Random weights write no real text, so what proposals gain on them would mean nothing.
    short = functools.cache(lambda: Bench(work, work.new_tokens, {"rollout.speculate": 0} | overrides))
    parts: dict[str, Callable[[], dict[str, Any]]] = {
        "peer": lambda: peer(work),
        "kernels": lambda: {"device": jax.devices()[0].device_kind, "jax": jax.__version__} | kernels(work),
        "update": lambda: update(work, overrides),
        "decode": lambda: decode(short()),
        "step": lambda: step(short()),
    }
    for name, run in parts.items():
        if name in arguments.only:
            print(json.dumps({"part": name} | run()), flush=True)


if __name__ == "__main__":
    main()
