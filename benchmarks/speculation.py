"""What speculation gains, and what proposing costs: `python -m benchmarks.speculation PART`."""

import argparse
import collections
import functools
import itertools
import statistics
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import accelerator, replay, timing, workloads
from ripo_jax import config as configs
from ripo_jax.cluster import hardware, sharding
from ripo_jax.models import weights
from ripo_jax.models.architecture import Architecture
from ripo_jax.models.tokenizer import Tokenizer
from ripo_jax.planning import placed_model
from ripo_jax.sampler import lookup, sizes
from ripo_jax.sampler.ending import Ending
from ripo_jax.sampler.sampler import Sampler
from ripo_jax.sampler.speculation import Acceptance, Speculation
from ripo_jax.storage.hub import ModelFiles

_TINY = accelerator.TOY | {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}


def replayed(groups: list[replay.Recorded], proposals: int, at_once: int) -> np.ndarray:
    """How often a pass gave an answer 1, 2, ... tokens, in rollouts of `at_once` groups on one replica."""
    arch = Architecture.from_config(_TINY)
    mesh = sharding.make_mesh(jax.devices()[:1], 1, 1, 1)
    model = accelerator.random_model(weights.abstract(arch, mesh, jnp.float32))
    script = replay.Script(groups, arch.vocab)
    shapes = sizes.choose(
        arch,
        hardware.present(jax.devices()[:1]),
        jnp.float32,
        answers=len(script.texts),
        slots=at_once * len(groups[0].answers),
        max_tokens=max(map(len, script.texts)),
    )
    sampler = Sampler(arch, mesh, jnp.float32, script.sampling, shapes, speculation=Speculation((proposals,)))
    lists = script.drafts()
    with mock.patch.object(Acceptance, "count") as count:
        for first in range(0, len(lists), at_once):
            list(sampler.stream(model, lists[first : first + at_once], jax.random.key(0), Ending(())))
    if tuple((*draft.prompt.tokens, *draft.tokens) for draft in itertools.chain(*lists)) != script.texts:
        sys.exit("The answers are not the recorded ones.")
    kept = np.concatenate([call.args[0].ravel() for call in count.call_args_list])
    return np.bincount(kept, minlength=proposals + 2)[1:]


def acceptance(given: argparse.Namespace) -> None:
    """Tokens a pass on recorded groups."""
    groups = replay.read(given.groups, Tokenizer(ModelFiles(given.model)))
    print("| Groups in a rollout | Proposals | Tokens a pass | Each proposal is right, if those before it were |")
    for at_once, proposals in itertools.product((1, 16), given.proposals):
        at_least = np.cumsum(replayed(groups, proposals, at_once)[::-1])[::-1]
        rates = ", ".join(f"{rate:.2f}" for rate in at_least[1:] / at_least[:-1])
        print(f"| {at_once} | {proposals} | {at_least.sum() / at_least[0]:.3f} | {rates} |", flush=True)


def proposer(given: argparse.Namespace) -> None:
    """The time to propose and remember for 1,024 answers on one device, as their contexts grow to 15,360 tokens."""
    rows = 1024
    rng = np.random.default_rng(0)
    group = jnp.arange(rows) // 8
    remember = jax.jit(lookup.remember, donate_argnums=0)

    @functools.partial(jax.jit, donate_argnums=0)
    def passes(table: jax.Array, texts: jax.Array) -> tuple[jax.Array, jax.Array]:
        def one(table: jax.Array, text: jax.Array) -> tuple[jax.Array, jax.Array]:
            proposed = lookup.propose(table, group, text[:, : lookup.REACH], 3)
            return lookup.remember(table, lookup.Stretches(group, text, 1 + proposed.sum(axis=1) % 4)), proposed

        return jax.lax.scan(one, table, texts)

    table = jnp.zeros(lookup.entries(rows * 15_360), jnp.uint32)
    print(f"The table has {table.nbytes / 2**20:.0f} MiB.\n| Context | Milliseconds a pass, with 3 proposals |")
    for context in range(lookup.STRETCH, 15_360 + 1, lookup.STRETCH):
        text = rng.integers(150_000, size=(rows, lookup.REACH + lookup.STRETCH))
        table = remember(table, lookup.Stretches(group, jnp.asarray(text), jnp.full(rows, lookup.STRETCH)))
        if context in (128, 1024, 4096, 15_360):
            seconds = []
            for _ in range(9):
                texts = jnp.asarray(rng.integers(150_000, size=(16, rows, lookup.REACH + 4)))
                jax.block_until_ready((texts, table))
                start = time.perf_counter()
                table, _ = jax.block_until_ready(passes(table, texts))
                seconds.append((time.perf_counter() - start) / len(texts))
            print(f"| {context:,} | {1e3 * statistics.median(seconds):.2f} |", flush=True)


def model(given: argparse.Namespace) -> None:
    """A real model answers one question twice at a time, with `auto` and with 0 in turn."""
    config = configs.Config(model=configs.Model(given.model))
    placed = placed_model.for_sampling(config, ModelFiles(given.model), jax.devices()[:1])
    loaded = weights.load(placed.files, placed.arch, placed.mesh, placed.dtype)
    questions = workloads.first_questions(given.gsm8k, given.questions)
    prompts = workloads.Workload(given.model, workloads.Shape(1, 2, given.new_tokens), questions).prompts
    longest = max(map(len, prompts)) + given.new_tokens
    compiling: list[timing.Span] = []
    timing.on_compiling(compiling.append)
    print("| Temperature | Tokens | Tokens a pass | Seconds with 0 | With auto | Speed-up | By question |")
    for temperature in given.temperatures:
        how = configs.Eval(temperature=temperature)
        plain = placed.sampler(configs.Rollout(speculate=0), how, 2, longest)
        auto = placed.sampler(configs.Rollout(speculate="auto"), how, 2, longest)
        seconds: dict[Sampler, list[float]] = {plain: [], auto: []}
        counts: collections.Counter[str] = collections.Counter()
        for q, prompt in enumerate(prompts):
            answers = []
            for sampler in (plain, auto) if q % 2 else (auto, plain):
                while True:  # a run that compiled is repeated
                    compiling.clear()
                    start = time.perf_counter()
                    (group,) = sampler.generate(loaded, [prompt], 2, given.new_tokens, jax.random.key(q))
                    if not compiling:
                        break
                seconds[sampler].append(time.perf_counter() - start)
                answers.append([answer.tokens.tolist() for answer in group])
            if answers[0] != answers[1]:
                sys.exit(f"The answers to question {q} differ.")
            counts += auto.counts
        before, after = np.array(seconds[plain]), np.array(seconds[auto])
        print(
            f"| {temperature} | {counts['drawn_tokens']} | {counts['drawn_tokens'] / counts['answer_passes']:.2f} "
            f"| {before.sum():.1f} | {after.sum():.1f} | {before.sum() / after.sum():.2f} "
            f"| {min(before / after):.2f} to {max(before / after):.2f} |",
            flush=True,
        )


def long_contexts(given: argparse.Namespace) -> None:
    """For an accelerator: recorded groups after 4,096 tokens of each answer's own, through Qwen3-1.7B's shape."""
    groups = replay.read(given.groups, Tokenizer(ModelFiles(given.model)))[: 8 * jax.device_count()]
    shape, filler = (accelerator.TOY, 64) if given.toy else (accelerator.QWEN3_1_7B, 4096)
    script = replay.Script(groups, Architecture.from_config(shape).vocab, filler)
    work = accelerator.Workload(shape, len(groups), len(groups[0].answers))
    seconds = {}
    for wanted in (0, "auto"):
        bench = accelerator.Bench(work, max(map(len, script.texts)), {"rollout.speculate": wanted})
        sampler = bench.layout.sampler(bench.layout.mesh(jax.devices()), script.sampling)
        for _ in range(2):  # the first compiles
            stream = sampler.stream(bench.state.policy.model, script.drafts(), jax.random.key(0), Ending(()))
            next(stream)  # which prefills
            before = sampler.counts["drawn_tokens"]
            start = time.perf_counter()
            collections.deque(stream, 0)
            seconds[wanted] = (time.perf_counter() - start) / (sampler.counts["drawn_tokens"] - before)
        gain = sampler.counts["drawn_tokens"] / sampler.counts["answer_passes"]
        print(f"speculate={wanted}: {1 / seconds[wanted]:.0f} tokens a second, {gain:.2f} a pass", flush=True)
        del bench
    print(f"Speed-up: {seconds[0] / seconds['auto']:.2f}")


def main() -> None:
    parts = {part.__name__: part for part in (acceptance, proposer, model, long_contexts)}
    parser = argparse.ArgumentParser("python -m benchmarks.speculation", description=__doc__)
    add = parser.add_argument
    add("part", choices=parts, help=" ".join(f"{name}: {part.__doc__}" for name, part in parts.items()))
    add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="or its tokenizer; by default %(default)s")
    add("--groups", type=Path, metavar="FILE", help="JSON lines, each with a prompt and its responses")
    add("--proposals", nargs="+", type=int, default=[3, 7])
    add("--gsm8k", default="gsm8k", metavar="FILE", help="GSM8K's training set, if it is not to come from the Hub")
    add("--questions", type=int, default=8)
    add("--new-tokens", type=int, default=256)
    add("--temperatures", nargs="+", type=float, default=[0.6, 1.0])
    add("--toy", action="store_true", help="long_contexts at a tiny size, to see that it works")
    given = parser.parse_args()
    if given.part in ("acceptance", "long_contexts") and not given.groups:
        parser.error(f"{given.part} needs --groups")
    parts[given.part](given)


if __name__ == "__main__":
    main()
