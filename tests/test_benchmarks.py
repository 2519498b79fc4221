"""The CPU benchmark at toy size and without its peers. Nothing here depends on how long anything takes."""

import itertools
import json
import os
import sys

import jax
import numpy as np
import pytest

from benchmarks import __main__ as command
from benchmarks import (
    experts,
    parts,
    processes,
    random_model,
    recipes,
    replay,
    speculation,
    tail,
    timing,
    turns,
    workloads,
)
from benchmarks.results import Result, Target, ratio_of_neighbours
from benchmarks.workloads import TOY
from ripo_jax import config
from ripo_jax.models import costs
from ripo_jax.sampler.sizes import Sizes
from ripo_jax.sampler.speculation import PassTime, Speculation

# Its steps need the job's megabytes, and after the last it fails.
TRAINER = """
import json, mmap, os, sys
from benchmarks import turns

job = json.load(sys.stdin)
for megabytes in job["needs"]:
    with mmap.mmap(-1, (1 + megabytes) * 2**20) as block:
        block[::1024] = b"x" * (len(block) // 1024)
    turns.hand_over(job, {"pid": os.getpid()})
sys.exit("out of steps")
"""


def trainer(needs):
    return processes.steps([sys.executable, "-c", TRAINER], {"needs": needs})


@pytest.fixture(autouse=True)
def one_device(monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")


@pytest.fixture
def toy(tmp_path):
    model = random_model.write(tmp_path / "toy", TOY.thin_width, ends=True)
    return parts.Parts(model, "arithmetic", TOY, 1, False, {"task.workers": 1}, 1e11, tmp_path)


def test_nested_spans_count_once():
    assert timing.covered([(1, 2), (0, 4), (3, 5), (7, 8)]) == 6


def test_a_round_that_compiles_is_not_timed():
    double, calls = jax.jit(lambda x: 2 * x), []
    found = timing.after_warm_up(lambda: None, {"work": lambda: calls.append(double(np.ones(3)))}, 2)
    assert (len(calls), len(found["work"]["seconds"])) == (3, 2)


def test_the_table_has_medians_spreads_and_verdicts():
    columns = {"ours": {"seconds": [3.0, 1.0, 8.0], "compiling": 1234.5}, "peer": {"seconds": [6.0]}}
    targets = [Target("speed", 2, "at least", 2.5), Target("memory", 0.4, "at most", 0.5)]
    assert [" ".join(line.split()) for line in str(Result("About.", columns, targets, {})).splitlines()] == [
        "About.",
        "ours peer",
        "seconds 3 (1 to 8) 6",
        "compiling 1,234 -",
        "speed: 2 (target: at least 2.5, MISSED)",
        "memory: 0.4 (target: at most 0.5, met)",
    ]


def test_a_ratio_is_between_neighbours():
    assert ratio_of_neighbours({"seconds": [2, 4, 9]}, {"seconds": [1, 3, 3]}, "seconds") == 2  # of the medians, 4 / 3


@pytest.mark.parametrize(
    ("same_steps", "order", "timed"),
    [
        (False, "a1 b1 a2 a3 b2 a4 b3 a5 b4", [[3, 5], [2, 4]]),
        (True, "a1 b1 a2 b2 a3 b3 a4 b4 a5 b5", [[4, 5], [4, 5]]),
    ],
)
def test_sides_take_turns_and_no_round_that_compiles_is_timed(same_steps, order, timed):
    taken = []

    def side(name, compiles):
        for step in itertools.count(1):
            taken.append(f"{name}{step}")
            yield {"step": step, "seconds_compiling": step in compiles}

    found = turns.alternate({"a": side("a", [2]), "b": side("b", [3])}, 2, same_steps)
    assert taken == order.split()
    assert [[step["step"] for step in run["timed"]] for run in found.values()] == timed
    with pytest.raises(ChildProcessError, match="Only 0 of 12 rounds"):
        turns.alternate({"a": side("a", range(99))}, 2)


def test_a_side_that_fails_ends_the_other(toy):
    sides = {"a": trainer([0] * 9), "b": trainer([0])}
    pid = next(sides["a"])["pid"]
    with pytest.raises(ChildProcessError, match="status 1:\nout of steps"):
        toy._alternate(sides)
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux can forget a peak.")
def test_each_step_has_its_own_peak():
    steps = trainer([0, 40, 0])
    before, during, after = (next(steps)["peak_bytes"] / 2**20 for _ in range(3))
    steps.close()
    assert (during - before, after - before) == pytest.approx((40, 0), abs=4)


@pytest.mark.parametrize(
    ("peaks", "compiled", "values", "met"),
    [
        ([4, 5, 3, 5.1], [1, 3], [1, 2], True),
        ([4, 4, 5, 4], [1], [3, 25, 0], False),
        ([9, 4, 4, 5, 6], [1], [4, 0, 50], False),
        ([1, 2, 3, 4], [4], [0, 0], False),
    ],
)
def test_memory_is_level_only_if_it_stays_so_after_the_last_new_shape(peaks, compiled, values, met):
    steps = [{"peak_bytes": 1e9 * peak, "seconds_compiling": n in compiled} for n, peak in enumerate(peaks, 1)]
    targets = parts.memory_over_steps("", steps).targets
    assert [target.value for target in targets] == pytest.approx(values)
    assert all(target.met for target in targets) == met


def test_skipped_groups_earn_no_arithmetic(toy):
    work = workloads.Workload(toy.model, TOY.short, workloads.additions(2))
    lengths = [[3, 4], [1, 2]]
    assert work.forward_flops([0, 1], lengths, [True, False]) == work.forward_flops([0], lengths[:1])
    assert work.forward_flops([0, 1], lengths, [False, False]) == 0


def test_the_long_tail_is_simulated_as_worked_out_by_hand():
    """One of two groups is trained on. The one of 40 tokens is carried once, with 8 drawn, and is then waited for."""
    rollout = config.Rollout(prompts=1, spare_prompts=1, max_staleness=1, group_size=2)
    coming = iter(np.array([[40, 4], [8, 8], [12, 4], [4, 4]]))
    steps = tail.simulate(rollout, Sizes(1, 8, 100, 16, 200, 1, passes=4), 1, coming)
    found = [(step.decode_steps, step.trained, step.stale) for step in itertools.islice(steps, 3)]
    assert found == [(8, 16, 0), (32, 44, 12), (0, 16, 16)]


@pytest.mark.parametrize(("proposals", "rate", "passes"), [(0, 1, 12), (3, 1, 3), (3, 0, 12)])
def test_a_recipe_s_passes_are_simulated_as_worked_out_by_hand(proposals, rate, passes):
    time = PassTime(weights=1, products=0, cache=0, attention=0, draw=0)
    sizes = Sizes(1, 8, 100, 16, tail.PROMPT_TOKENS + 20, 1)
    found = recipes.simulate(np.array([[12, 4]]), sizes, 1, time, Speculation((proposals,)), np.full(3, rate))
    assert found == (passes, 12 / passes)


def test_a_replay_counts_the_tokens_of_each_pass():
    """After its first token, the answer can be copied from the prompt."""
    text = list(range(10, 19))
    assert speculation.replayed([replay.Recorded([*text, 5], [text])], 3, at_once=1).tolist() == [1, 0, 0, 2]


@pytest.mark.slow
def test_the_command_times_steps_and_outlives_a_failed_part(tmp_path, capsys):
    out = tmp_path / "results.json"
    flags = ["--toy", "--no-peer", "--repeats=2", f"--gsm8k={tmp_path / 'missing.jsonl'}", f"--out={out}"]
    assert command.main(["long", "short", *flags]) == 1
    record = json.loads(out.read_text())
    assert record["machine"]["flops"] > 0 and "jax" in record["machine"]["versions"]
    assert "missing.jsonl" in record["parts"]["long"]["error"]
    run = record["parts"]["short"]["raw"]["ours"]
    assert len(run["timed"]) == 2 and run["all"][0]["seconds_compiling"] > 0
    for step in run["timed"]:
        assert step["seconds_compiling"] == 0 and step["peak_bytes"] > 1e8
        assert sorted(map(int, step["prompts"])) == list(range(TOY.short.prompts))
        assert np.shape(step["lengths"]) == TOY.short[:2]
    assert "share of matrix speed" in capsys.readouterr().out


@pytest.mark.slow
def test_ragged_draws_the_given_lengths(toy):
    lengths = costs.long_tailed((TOY.ragged.prompts,), TOY.ragged_median, TOY.ragged.new_tokens)
    assert toy.ragged().columns["ours"]["tokens"] == lengths.sum()


@pytest.mark.slow
def test_skipping_keeps_the_gradient(toy):
    result = toy.uniform()
    assert list(result.columns) == ["all mixed", "half uniform"]
    assert result.raw["gradient_error"] < 1e-5


@pytest.mark.slow
def test_disco_is_timed_beside_ripo(toy):
    assert {name: len(column["seconds"]) for name, column in toy.disco().columns.items()} == {"RIPO": 1, "DisCO": 1}


@pytest.mark.slow
def test_launch_reaches_the_first_token(toy):
    assert [len(column["seconds"]) for column in toy.launch().columns.values()] == [1, 1]


@pytest.mark.slow
def test_scaling_draws_ten_times_the_tokens(toy):
    result, base = toy.scaling(), np.prod(TOY.scaling)
    assert [column["tokens"] for column in result.columns.values()] == [[base], [10 * base], [10 * base]]
    assert len(result.targets) == 4


@pytest.mark.slow
def test_the_experts_benchmark_times_an_even_and_an_uneven_routing():
    even, uneven = (experts.measure(512, 16, 8, skew, repeats=1) for skew in (0, 2))
    assert even["largest_load"] * 2 < uneven["largest_load"] <= 128 / 8
    for part in (even["forward"], even["with_gradient"]):
        assert part["ratio"] == part["mixture_seconds"] / part["dense_seconds"]
