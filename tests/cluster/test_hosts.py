"""Two real processes of two devices each, on loopback."""

import dataclasses
import json
import signal

import chex
import processes
import pytest
import safetensors.numpy
import tiny

from ripo_jax.training import evaluate, export, loop

TWO = {"hosts": 2, "devices": 2}


@pytest.mark.slow
def test_two_hosts_outlive_a_preemption_and_agree_with_one(model_dir, tmp_path):
    """With dynamic sampling the hosts keep different groups, and with three prompts their shares are unequal.

    The two speculate, and the one does not.
    """
    sizes = {"rollout__prompts": 3, "train__minibatch_prompts": 3, "rollout__group_size": 6, "rollout__slots": 12}
    layout = {"mesh__fsdp": 2, "mesh__tensor": 2, "rollout__tensor": 2, "rollout__speculate": 3}
    sizes |= {"task__eval": str(tmp_path / "problems.jsonl"), "eval__samples": 3}
    config = processes.holding_config(
        model_dir, tmp_path, "dapo", steps=5, train__learning_rate=1e-4, **sizes, **layout
    )
    flag, run = processes.config_flag(config, tmp_path), tmp_path / "two"

    with processes.held(tmp_path, run, 2, flag, **TWO) as (first, second):
        second.send_signal(signal.SIGTERM)
        assert "Saved step 2" in first.ends_with(143) and "Saved" not in second.ends_with(143)
    assert [row["step"] for row in tiny.rows(run / "metrics.jsonl")] == [1, 2] and not (
        run / "rollouts/3.jsonl"
    ).exists()

    with processes.launched(tmp_path, flag, f"--workdir={run}", **TWO) as (first, second):
        assert "Resuming after step 2" in first.ends_with(0) and "Mean reward" not in second.ends_with(0)

    config = dataclasses.replace(config, rollout=dataclasses.replace(config.rollout, speculate=0))
    one = loop.train(config, tmp_path / "one")
    two = tiny.rows(run / "metrics.jsonl")
    assert max(row["sampling_rounds"] for row in one) > 1 and min(row["tokens_per_pass"] for row in two) > 1
    for step, (ours, theirs) in enumerate(zip(two, one, strict=True), 1):
        assert tiny.rollouts(run, step) == tiny.rollouts(tmp_path / "one", step)
        for key in ("step", "reward", "entropy", "response_tokens", "loss", "grad_norm"):
            assert ours[key] == pytest.approx(theirs[key], abs=1e-5), key
        assert ours["logp_gap"] < 1e-4
    assert tiny.rows(run / "eval.jsonl") == tiny.rows(tmp_path / "one/eval.jsonl")
    with processes.launched(tmp_path, "eval", f"--workdir={run}", "--config.eval.samples=1", **TWO) as running:
        assert ["pass@1" in process.ends_with(0) for process in running] == [True, False]
    once = dataclasses.replace(config, eval=dataclasses.replace(config.eval, samples=1))
    assert tiny.rows(run / "eval.jsonl")[-1:] == evaluate.evaluate(once, tmp_path / "one")
    moments = [tiny.stored(folder, 5, "optimizer")["mu"] for folder in (run, tmp_path / "one")]
    chex.assert_trees_all_close(*moments, atol=1e-6, rtol=0)

    with processes.launched(tmp_path, "export", f"--workdir={run}", "--out=out", "--dtype=float32", **TWO) as running:
        assert ["Exported step 5" in process.ends_with(0) for process in running] == [True, False]
    export.export(tmp_path / "one", tmp_path / "out_one", dtype="float32")
    ours, theirs, start = (
        safetensors.numpy.load_file(f / "model.safetensors")
        for f in (tmp_path / "out", tmp_path / "out_one", model_dir)
    )
    # Adam magnifies rounding where the true gradient is 0, as it is for most of a key's bias.
    ours, theirs = ({name: x for name, x in tensors.items() if "k_proj.bias" not in name} for tensors in (ours, theirs))
    chex.assert_trees_all_close(ours, theirs, atol=1e-5, rtol=0)
    assert abs(ours["model.norm.weight"] - start["model.norm.weight"]).max() > 1e-4


SPREAD_IN_SMALL_ROUNDS = """
from ripo_jax.cluster import hosts
from ripo_jax.sampler import sizes
hosts._ROUND_BYTES = 1024
sizes._spreads = lambda *_: [2]
"""


@pytest.mark.slow
def test_two_hosts_that_each_sample_with_half_the_experts_agree_with_one(tmp_path):
    """The answers with their routes take many rounds to reach the other host."""
    model = tiny.write_model(tmp_path / "model", **tiny.FAMILIES["qwen3_moe"])
    config = tiny.run_config(model, tmp_path, mesh__tensor=2, rollout__tensor=2, train__learning_rate=1e-4)
    flags = (processes.config_flag(config, tmp_path), f"--workdir={tmp_path / 'two'}")
    with processes.launched(tmp_path, *flags, code=SPREAD_IN_SMALL_ROUNDS, **TWO) as running:
        for process in running:
            process.ends_with(0)
    assert json.loads((tmp_path / "two/config.json").read_text())["sizes"]["sampler"]["spread"] == 2
    for ours, theirs in zip(
        tiny.rows(tmp_path / "two/metrics.jsonl"), loop.train(config, tmp_path / "one"), strict=True
    ):
        for key in ("reward", "entropy", "response_tokens", "loss", "grad_norm", "routing_gap", "expert_load_max"):
            assert ours[key] == pytest.approx(theirs[key], abs=1e-5), key
        assert ours["logp_gap"] < 1e-4 and ours["routing_gap"] == 0


STUCK_REWARD = """
import pathlib, time

def stuck(response, problem):
    here = pathlib.Path(__file__).parent
    if problem.answer == "evaluated" and (here / "trap").exists() and (here / "two/rollouts/1.jsonl").exists():
        (here / "caught").touch()
        time.sleep(3600)
    return len(response) % 2
"""


@pytest.mark.slow
def test_two_hosts_stop_within_an_evaluation_and_then_count_each_of_three_problems_once(settings, tmp_path):
    """The reward hangs in the evaluation after step 1, so the hosts end only if they do not wait for it."""
    (tmp_path / "stuck.py").write_text(STUCK_REWARD)
    (tmp_path / "three.jsonl").write_text("\n".join(json.dumps({"prompt": p, "answer": "evaluated"}) for p in "123"))
    keys = {"task__reward": f"{tmp_path}/stuck.py:stuck", "task__timeout_s": 3600, "eval__samples": 1}
    config = settings(steps=1, task__eval=str(tmp_path / "three.jsonl"), **keys)
    flag, run = processes.config_flag(config, tmp_path), tmp_path / "two"

    with processes.held(tmp_path, run, 1, flag, hosts=2) as running:
        running[1].send_signal(signal.SIGTERM)
        for process in running:
            process.ends_with(143)
    assert [row["step"] for row in tiny.rows(run / "eval.jsonl")] == [0]

    with processes.launched(tmp_path, flag, f"--workdir={run}", hosts=2) as (first, second):
        assert "Resuming after step 1" in first.ends_with(0)
        second.ends_with(0)
    rows = tiny.rows(run / "eval.jsonl")
    assert [(row["step"], row["problems"]) for row in rows] == [(0, 3), (1, 3)]
    for row in rows:
        samples = tiny.rows(run / row["file"])
        assert [sample["prompt"] for sample in samples] == ["<s>1=", "<s>2=", "<s>3="]
        assert row["avg"] == pytest.approx(sum(len(sample["response"]) % 2 for sample in samples) / 3)


MISTAKES = """
import json, jax
from ripo_jax import config_files
from ripo_jax.cluster import joining
from ripo_jax.core.errors import UserError
from ripo_jax.training import loop, run_folder

run_folder.VISIBLE_WITHIN_SECONDS = 0
joining.join()
me, shared = jax.process_index(), {shared!r}
for workdir, keys in [
    (shared, {{"seed": str(me)}}),
    (shared, {{"task.train": "only_on_0.jsonl"}}),
    (shared, {{"task.train": "differs.jsonl"}}),
    ("not_shared", {{}}),
    (shared, {{}}),
    (shared, {{"steps": "3"}}),
]:
    try:
        print("Outcome", json.dumps(len(loop.train(config_files.load({config!r}, keys), workdir))))
    except UserError as error:
        print("Outcome", json.dumps(str(error)))
"""


@pytest.mark.slow
def test_under_slurm_one_host_s_mistake_stops_both_and_an_idle_host_holds_no_one_up(settings, tmp_path):
    config = processes.config_flag(
        settings(
            "ppo",
            model__lora_rank=2,
            objective__kl_coef=0.1,
            rollout__prompts=1,
            train__minibatch_prompts=1,
            rollout__group_size=1,
            mesh__tensor=2,
            rollout__slots=None,
        ),
        tmp_path,
    )
    code = MISTAKES.format(shared=str(tmp_path / "run"), config=config.removeprefix("--config="))
    port = str(processes.free_port())
    slurm = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "2", "SLURM_LOCALID": "0"}
    slurm |= {"JAX_COORDINATOR_PORT": port, "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
    for host in "01":
        (tmp_path / host).mkdir()
        (tmp_path / host / "differs.jsonl").write_text(json.dumps({"prompt": host}))
    (tmp_path / "0/only_on_0.jsonl").write_text('{"prompt": "1"}')

    def start(host):
        return processes.Process(tmp_path, [], 1, code, slurm | {"SLURM_PROCID": host}, tmp_path / host)

    with start("0") as first, start("1") as second:
        outcomes = [
            [line for line in p.ends_with(0).splitlines() if line.startswith("Outcome")] for p in (first, second)
        ]
    expected = [
        "differ in seed",
        "On host 1: The source",
        "differ in data_fingerprint",
        "Not every host sees",
        "Outcome 2",
        "Outcome 3",
    ]
    for own in outcomes:
        assert all(part in line for part, line in zip(expected, own, strict=True)), own
