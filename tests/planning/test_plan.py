import json
import os
import subprocess
import sys

import needs
import numpy as np
import processes
import pytest
import tiny
from jax.experimental.pallas import tpu as pltpu

from ripo_jax import cli
from ripo_jax.cluster import hardware
from ripo_jax.models import comparisons, costs, weights
from ripo_jax.models.architecture import Architecture
from ripo_jax.planning import report
from ripo_jax.sampler.speculation import USUAL_RATES

GIB = 2**30
QWEN3_8B = 8_190_735_360  # parameters
SHORT_STEP = "--config.rollout.prompts=32"  # its padding is found sooner


def flags(model, *more):
    return ["plan", "--config=ripo_qwen", f"--config.model.path={needs.shared('data/models') / model}", *more]


@pytest.fixture
def plan(capsys, monkeypatch):
    monkeypatch.delattr(weights, "load")
    return lambda *arguments: (cli.main(flags(*arguments, "--json")), json.loads(capsys.readouterr().out))[1]


def test_the_figures_follow_from_the_model_s_shape(plan):
    figures = plan("Qwen3-8B", "--devices=v6e:4x4")
    resident, rollout, update = figures["memory"].values()
    assert figures["checkpoint_bytes"] == 12 * QWEN3_8B
    expected = [n * QWEN3_8B for n in (4 / 16, 8 / 16, 4 / 16, 2 / 2)]
    actual = [resident["weights"], resident["optimizer"], update["gradient"], rollout["sampler copy"]]
    assert figures["sampler"]["tensor"] == 2 and actual == pytest.approx(expected, rel=1e-3)
    full_answer = 16_384 * 36 * 2 * 8 * 128 * 2
    assert figures["sampler"]["full_length_answers"] == 8 * (2 * rollout["cache"] // full_answer)
    assert min(figures["peaks"].values()) > 0.7 * 31.25 * GIB and max(figures["peaks"].values()) < 0.9 * 31.25 * GIB
    dense = 8 * QWEN3_8B * 1024 * figures["assumed_tokens"]["mean"] / (16 * 918e12)
    assert dense < figures["least_seconds"]["update"] < 1.3 * dense


@pytest.mark.parametrize("devices", ["v6e:4x4", "h100:8"])
def test_speculation_saves_the_reads_of_the_tokens_that_it_gains_and_takes_memory(plan, devices):
    auto, plain = (
        plan("Qwen3-1.7B", f"--devices={devices}", SHORT_STEP, f"--config.rollout.speculate={n}") for n in ("auto", 0)
    )
    gain = 1 + np.cumprod(USUAL_RATES[: auto["sampler"]["proposals"]]).sum()
    assert [figures["sampler"]["tokens_per_pass"] for figures in (auto, plain)] == pytest.approx([gain, 1])
    assert 1.5 < plain["least_seconds"]["rollout"] / auto["least_seconds"]["rollout"] < gain
    assert auto["peaks"]["rollout"] > plain["peaks"]["rollout"]


def test_a_tpu7x_chip_is_two_devices_and_is_billed_once(plan):
    figures = plan("Qwen3-8B", "--devices=tpu7x:2x2x2", "--config.eval.every=0", SHORT_STEP)
    assert [figures["machines"][key] for key in ("chips", "devices", "per_host")] == [8, 16, 8]
    assert figures["memory"]["resident"]["weights"] == pytest.approx(4 * QWEN3_8B / 16, rel=1e-3)
    dense = 8 * QWEN3_8B * 256 * figures["assumed_tokens"]["mean"] / (8 * 2307e12)
    assert dense < figures["least_seconds"]["update"] < 1.3 * dense
    assert figures["run"]["least_chip_hours"] == pytest.approx(8 * 300 * sum(figures["least_seconds"].values()) / 3600)
    assert "8 × TPU7x, as 16 devices, 8 to a host" in report.text(figures)


@pytest.mark.parametrize(("name", "version", "devices"), [("v6e:2x2", "v6e", 1), ("tpu7x:2x2x1", "7x", 2)])
def test_a_tpu_s_figures_are_near_those_that_jax_has_for_a_core(name, version, devices):
    chip, core = hardware.named(name).chip, pltpu.get_tpu_info_for_chip(pltpu.ChipVersion(version), 1)
    expected = (core.hbm_capacity_bytes, core.bf16_ops_per_second, core.mem_bw_bytes_per_second, devices)
    assert (chip.memory, chip.flops, chip.bandwidth, chip.devices_per_chip) == pytest.approx(expected, rel=0.03)


def test_a_mixture_holds_all_its_experts_and_computes_with_the_active_ones(plan):
    figures = plan("Qwen3-30B-A3B", "--devices=v6e:8x8", "--config.mesh.tensor=4", SHORT_STEP)
    whole, experts = 30_532_122_624, 48 * 128 * 3 * 768 * 2048
    assert figures["model"]["parameters"] == whole and figures["checkpoint_bytes"] == 12 * whole
    assert figures["model"]["active_parameters"] == whole - experts * 120 // 128
    assert figures["memory"]["resident"]["weights"] == pytest.approx(4 * whole / 64, rel=0.01)
    # A host's four chips would each hold 14 GiB of it.
    assert (figures["sampler"]["tensor"], figures["sampler"]["replicas_sharing_experts"]) == (4, 2)
    copy = 2 * (experts / 8 + (whole - experts) / 4)
    assert figures["memory"]["rollout"]["sampler copy"] == pytest.approx(copy, rel=0.01)
    active = 8 * 3e9 * 256 * figures["assumed_tokens"]["mean"] / (64 * 918e12)
    assert active < figures["least_seconds"]["update"] < 2.2 * active
    assert "30.5B parameters (3.35B for each token)" in (text := report.text(figures)) and "it fits" in text


def test_gemma_s_plan_says_which_kernels_cannot_serve_it(plan):
    figures = plan("gemma-3-1b-it", "--devices=v6e:2x2", SHORT_STEP)
    assert figures["model"]["parameters"] == 999_885_952
    assert figures["attention"] == {"train": "splash", "rollout": "xla"}
    assert "decoding falls back to the slower xla: paged takes no heads of size 256" in report.text(figures)


@pytest.mark.parametrize(("tokens", "kernel"), [(3072, "mosaic"), (3073, "xla")])
def test_a_window_that_holds_every_sequence_costs_no_kernel(plan, tokens, kernel):
    figures = plan(
        "Olmo-3.1-32B-Instruct", "--devices=h100:16", f"--config.rollout.max_new_tokens={tokens}", SHORT_STEP
    )
    assert figures["attention"]["rollout"] == kernel and bool(figures["fallbacks"]) == (kernel == "xla")
    figures = plan(
        "Olmo-3.1-32B-Instruct", "--devices=a100:32", f"--config.rollout.max_new_tokens={tokens}", SHORT_STEP
    )
    assert figures["attention"]["train"] == kernel.replace("mosaic", "cudnn")


def test_each_slice_holds_a_whole_copy_of_the_weights(plan):
    figures = plan("Qwen3-8B", "--devices=2xv6e:4x4", SHORT_STEP)
    assert figures["mesh"] == {"data": 2, "fsdp": 16, "tensor": 1}
    assert figures["memory"]["resident"]["weights"] == pytest.approx(4 * QWEN3_8B / 16, rel=1e-3)
    assert "32 × TPU v6 lite in 2 slices" in report.text(figures)


def test_a_run_s_hours_count_its_steps_and_evaluations(plan, tmp_path):
    """The benchmark and the file have as many problems as a step, so an evaluation takes a rollout's time."""
    (tmp_path / "own.jsonl").write_text("\n".join(json.dumps({"prompt": f"{i}?", "answer": "1"}) for i in range(2)))
    sources = f"--config.task.eval=aime24,{tmp_path}/own.jsonl,hf:some/set,{tmp_path}/absent.jsonl"
    figures = plan("Qwen3-8B", "--devices=b200:8", "--config.steps=50", sources, SHORT_STEP)
    run, seconds = figures["run"], figures["least_seconds"]
    assert run["evaluations"] == len([0, 20, 40, 50]) and run["eval_problems"] == 30 + 2
    assert run["least_chip_hours"] == pytest.approx(8 * (54 * seconds["rollout"] + 50 * seconds["update"]) / 3600)
    assert f"leaves out evaluation on hf:some/set, {tmp_path}/absent.jsonl" in report.text(figures)


def test_devices_that_do_not_divide_the_hidden_size_go_to_data(plan):
    assert plan("Qwen3-8B", "--devices=h100:24")["mesh"] == {"data": 3, "fsdp": 8, "tensor": 1}
    with pytest.raises(SystemExit, match="must divide the model's hidden size"):
        plan("Qwen3-8B", "--devices=h100:24", "--config.mesh.fsdp=24")


def test_8b_fits_one_gpu_only_with_lora(plan, capsys):
    cli.main(flags("Qwen3-8B", "--devices=h100:1"))
    assert "does NOT fit" in (text := capsys.readouterr().out) and "none fits" in text
    figures = plan("Qwen3-8B", "--devices=h100:1", "--config.model.lora_rank=32")
    adapters = 36 * 32 * (2 * 8192 + 2 * 5120 + 3 * 16_384)
    assert figures["memory"]["resident"] == {"weights": 2 * QWEN3_8B + 4 * adapters, "optimizer": 8 * adapters}
    assert max(figures["peaks"].values()) < 0.9 * figures["machines"]["memory"]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--devices=v6e:16x16", "too few for the 256 devices(.|\n)*Suggested: --config.mesh.tensor=(8|16)"),
        ("--devices=v5:4x4", "Did you mean v5"),
        ("--devices=v5e-64", "as in v5e:4x4"),
        ("--devices=v5p:4x4", "as in v5p:2x2x4"),
        ("--devices=v5e:999x999", "at most"),
        ("--devices=tpu7x-16", "as in tpu7x:2x2x4"),
        ("--devices=2xh100:8", "as in h100:16"),
        ("--topology=h100:8", "TPUs only"),
        ("--median-tokens=0", "--median-tokens must be"),
    ],
)
def test_a_mistake_is_explained(argument, message):
    with pytest.raises(SystemExit, match=message):
        cli.main(flags("Qwen3-8B", argument))


def test_flops_are_counted_by_hand():
    """A prompt of 3 and an answer of 2 put 4 tokens through the layers, with 10 pairs, and 2 through the head."""
    matrices = 2 * (2 * 32 * 32 + 2 * 16 * 32 + 3 * 64 * 32)
    expected = 2 * matrices * 4 + 4 * 2 * 32 * 10 + 2 * 24 * 32 * 2
    assert costs.forward_flops(Architecture.from_config(tiny.CONFIG), np.array([3]), np.array([[2]])) == expected
    assert costs.cached_tokens_read(np.array([3]), np.array([[2]])) == 3 + 4


def test_flops_count_the_active_experts_and_the_pairs_within_a_window():
    """As above, with 3 experts of 12. With a window of 2 there are 7 pairs."""
    arch = Architecture.from_config(tiny.CONFIG | tiny.MIXTURE | {"use_sliding_window": True, "sliding_window": 2})
    matrices = 2 * (2 * 32 * 32 + 2 * 16 * 32 + 3 * 3 * 12 * 32)
    expected = 2 * matrices * 4 + 4 * 2 * 32 * 7 + 2 * 24 * 32 * 2
    assert costs.forward_flops(arch, np.array([3]), np.array([[2]])) == expected


@pytest.mark.parametrize("tolerance", [comparisons.TOLERANCE, 0])
def test_check_reports_each_finding_and_leaves_nothing(tolerance, settings, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(comparisons, "TOLERANCE", tolerance)
    with pytest.raises(SystemExit) as stop:
        cli.main(["check", processes.config_flag(settings("dapo", "never"), tmp_path), f"--workdir={tmp_path}/runs"])
    verdicts = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert verdicts == ["ok", "ok", *["ok" if tolerance else "FAILED"] * 2, "ok", "ok"]
    assert stop.value.code == (0 if tolerance else 1) and not list((tmp_path / "runs").iterdir())


@pytest.mark.tpu
def test_ripo_on_8b_compiles_for_a_v5e_pod_and_fits():
    env = os.environ | {"PYTHONPATH": str(needs.libtpu()), "XLA_FLAGS": "", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    # With the default of 256 slots to a replica, its hidden states would be just the size of a part of a matrix.
    arguments = flags(
        "Qwen3-8B", "--topology=v5e:4x4", "--config.mesh.tensor=2", "--config.rollout.slots=960", "--json"
    )
    command = [*needs.no_network(), sys.executable, needs.ROOT / "main.py", *arguments]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    figures = json.loads(result.stdout)
    compiled = figures["compiled"]
    assert max(program["peak"] for program in compiled.values()) < 0.92 * 15.75 * GIB
    assert figures["peaks"]["rollout"] == pytest.approx(compiled["decode"]["peak"], rel=0.2)
    assert figures["peaks"]["update"] == pytest.approx(compiled["update, 16384 tokens"]["peak"], rel=0.2)
    # The smallest part of any matrix is 256 × 4,096. The copy shows that gathers of weights would be seen.
    largest = {name: max(map(np.prod, compiled[name]["gathers"]), default=0) for name in ("decode", "weight copy")}
    assert largest["decode"] < 256 * 4096 < largest["weight copy"]
