"""The CPU benchmark at toy size and without its peers. Nothing here depends on how long anything takes."""

import itertools
import json

import jax
import numpy as np
import pytest

from benchmarks import __main__ as command
from benchmarks import parts, random_model, tail, timing, workloads
from benchmarks.results import Result, Target
from benchmarks.workloads import TOY
from ripo_jax import config
from ripo_jax.models import costs
from ripo_jax.sampler.sizes import Sizes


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


def test_skipped_groups_earn_no_arithmetic(toy):
    work = workloads.Workload(toy.model, TOY.short, workloads.additions(2))
    lengths = [[3, 4], [1, 2]]
    assert work.forward_flops([0, 1], lengths, [True, False]) == work.forward_flops([0], lengths[:1])
    assert work.forward_flops([0, 1], lengths, [False, False]) == 0


def test_the_long_tail_is_simulated_as_worked_out_by_hand():
    """One of two groups is trained on. The one of 40 tokens is carried once, with 8 drawn, and is then waited for."""
    rollout = config.Rollout(prompts=1, spare_prompts=1, max_staleness=1, group_size=2)
    coming = iter(np.array([[40, 4], [8, 8], [12, 4], [4, 4]]))
    steps = tail.simulate(rollout, Sizes(1, 8, 100, 16, 200, 1, horizon=4), 1, coming)
    found = [(step.decode_steps, step.trained, step.stale) for step in itertools.islice(steps, 3)]
    assert found == [(8, 16, 0), (32, 44, 12), (0, 16, 16)]


@pytest.mark.slow
def test_the_command_times_steps_and_outlives_a_failed_part(tmp_path, capsys):
    out = tmp_path / "results.json"
    flags = ["--toy", "--no-peer", "--repeats=2", f"--gsm8k={tmp_path / 'missing.jsonl'}", f"--out={out}"]
    assert command.main(["long", "short", *flags]) == 1
    record = json.loads(out.read_text())
    assert record["machine"]["flops"] > 0 and "jax" in record["machine"]["versions"]
    assert "missing.jsonl" in record["parts"]["long"]["error"]
    run = record["parts"]["short"]["raw"]["ours"]
    assert len(run["steps"]) == 2 and run["compiled_in"][0] == 1 and run["peak_bytes"] > 1e8
    for step in run["steps"]:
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
