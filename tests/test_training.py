"""Whole runs of the real trainer on a tiny model."""

import json
import logging

import chex
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tiny

from ripo_jax.errors import UserError
from ripo_jax.training import checkpoints, loop, optimizer
from ripo_jax.training.run_folder import RunFolder

ONE = jax.devices()[:1]


@pytest.fixture
def settings(model_dir, tmp_path):
    return lambda *args, **changes: tiny.run_config(model_dir, tmp_path, *args, **changes)


def stored(workdir, step, model_dir):
    like = optimizer.abstract_state(tiny.load(model_dir).arch, tiny.mesh())
    with checkpoints.Checkpoints(workdir / "checkpoints", checkpoints.config.Checkpoint()) as saved:
        return saved.restore(step, like)


def rollouts(workdir, step):
    return [json.loads(line) for line in (workdir / "rollouts" / f"{step}.jsonl").read_text().splitlines()]


def timeless(metrics):
    return [{key: value for key, value in row.items() if not key.startswith("seconds")} for row in metrics]


def test_what_a_run_stores(settings, model_dir, tmp_path):
    run = tmp_path / "run"
    changes = {"checkpoint__every": 1, "checkpoint__keep": 1, "checkpoint__keep_every": 2, "train__warmup_steps": 4}
    metrics = loop.train(settings(steps=5, rollout__max_prompt_tokens=16, **changes), run, ONE)

    assert [row["learning_rate"] for row in metrics] == pytest.approx([2.5e-4, 5e-4, 7.5e-4, 1e-3, 1e-3])
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["2", "4", "5"]
    for row in metrics:
        answers = rollouts(run, row["step"])
        lengths = [answer["length"] for answer in answers]
        assert len(answers) == 16 and all(answer["reward"] == len(answer["response"]) % 2 for answer in answers)
        assert row["reward"] == np.mean([answer["reward"] for answer in answers])
        assert row["truncated_share"] == np.mean([not answer["finished"] for answer in answers])
        assert (row["length_min"], row["length_max"], row["response_tokens"]) == (
            min(lengths),
            max(lengths),
            sum(lengths),
        )
        assert row["grad_norm"] == pytest.approx(np.mean([update["grad_norm"] for update in row["updates"]]))
        assert row["logp_gap"] < 1e-4 and row["updates"][0]["kl"] < 1e-9 < row["updates"][1]["kl"]

    record = json.loads((run / "config.json").read_text())
    assert record["format_version"] == 1 and record["config"]["objective"]["delta_low"] == 0.05
    assert (record["data"]["problems"], record["data"]["overlong"]) == (8, 2)  # 807+5 and 801+8, thrice
    epoch = [answer["prompt"] for step in (1, 2) for answer in rollouts(run, step)[::4]][:8]
    assert len(set(epoch)) == 8
    assert stored(run, 5, model_dir).count == 10
    with ocp.StandardCheckpointer() as reader:
        assert "head" not in reader.metadata(run / "checkpoints/5/weights").item_metadata.tree


@pytest.mark.parametrize("objective", ["ripo", "disco"])
def test_four_devices_give_the_answers_and_the_gradient_of_one(objective, settings, model_dir, tmp_path):
    changes = {"steps": 1, "train__minibatch_prompts": 4, "train__grad_clip": None}
    loop.train(settings(objective, **changes), tmp_path / "one", ONE)
    loop.train(settings(objective, mesh__fsdp=2, mesh__tensor=2, rollout__tensor=2, **changes), tmp_path / "four")
    assert rollouts(tmp_path / "one", 1) == rollouts(tmp_path / "four", 1)
    # After one update Adam's first moment is a tenth of the gradient.
    one, four = (jax.tree.map(lambda m: 10 * m, stored(tmp_path / run, 1, model_dir).mu) for run in ("one", "four"))
    assert np.abs(one.embedding[...]).max() > 1e-2
    chex.assert_trees_all_close(one, four, atol=1e-5, rtol=0)


@pytest.mark.parametrize("resumed", [False, True])
def test_each_declared_shape_compiles_once(resumed, settings, tmp_path, caplog, monkeypatch):
    changes = {"mesh__fsdp": 2, "mesh__tensor": 2, "rollout__tensor": 2}
    if resumed:
        loop.train(settings("disco", steps=1, **changes), tmp_path / "run")
    log = RunFolder.log
    monkeypatch.setattr(RunFolder, "log", lambda *args: (log(*args), logging.warning("Stepped")))
    with jax.log_compiles():
        loop.train(settings("disco", steps=12, **changes), tmp_path / "run")

    lines = [line for line in caplog.messages if line.startswith(("Compiling", "Stepped"))]
    compiled = [line.partition(" Argument mapping")[0] for line in lines if line != "Stepped"]
    later = {line.split()[1] for line in lines[lines.index("Stepped") :] if line != "Stepped"}
    sizes = json.loads((tmp_path / "run/config.json").read_text())["sizes"]
    declared = {
        "jit(prefill)": 2,
        "jit(decode)": 1,
        "jit(_score)": len(sizes["row_lengths"]),
        "jit(_accumulate)": len(sizes["row_lengths"]),
    }
    assert later <= set(declared)
    for name, shapes in declared.items():
        programs = [line for line in compiled if line.split()[1] == name]
        assert 0 < len(programs) == len(set(programs)) <= shapes


def test_a_resumed_run_repeats_an_unbroken_one(settings, model_dir, tmp_path, monkeypatch):
    config = settings(steps=5, checkpoint__every=2, train__warmup_steps=4)
    unbroken = loop.train(config, tmp_path / "unbroken", ONE)

    def interrupt(self, metrics, rows, log=RunFolder.log):
        log(self, metrics, rows)
        if metrics["step"] == 3:
            with (self.path / "metrics.jsonl").open("a") as file:
                file.write('{"step": 4, "rew')
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunFolder, "log", interrupt)
        loop.train(config, tmp_path / "broken", ONE)
    assert timeless(loop.train(config, tmp_path / "broken", ONE)) == timeless(unbroken)
    chex.assert_trees_all_equal(*(stored(tmp_path / run, 5, model_dir) for run in ("broken", "unbroken")))


def test_a_run_is_extended_but_not_turned_into_another(settings, tmp_path):
    run = tmp_path / "run"
    first = loop.train(settings(), run, ONE)
    assert loop.train(settings(steps=1), run, ONE) == first
    with pytest.raises(UserError, match="train.learning_rate was 0.001, now 0.5"):
        loop.train(settings(steps=3, train__learning_rate=0.5), run, ONE)
    config = settings(steps=3)
    with RunFolder(run, config), pytest.raises(UserError, match="Another run is using"):
        loop.train(config, run, ONE)
    (tmp_path / "problems.jsonl").write_text('{"prompt": "1+1", "answer": "2"}')
    with pytest.raises(UserError, match="have changed"):
        loop.train(config, run, ONE)
    extended = loop.train(settings(steps=3, train__microbatch_tokens=64), run, ONE)
    assert extended[:2] == first and [row["step"] for row in extended] == [1, 2, 3]


def test_bad_gradients_are_counted_and_repeats_stop_the_run(settings, tmp_path, monkeypatch):
    apply, poisoned = optimizer.Optimizer.apply, iter([True, False, False, True, True, True])

    def poison(self, state, grads, rate):
        factor = np.nan if next(poisoned) else 1.0
        return apply(self, state, jax.tree.map(lambda g: g * factor, grads), rate)

    monkeypatch.setattr(optimizer.Optimizer, "apply", poison)
    with pytest.raises(UserError, match="not finite in 3 updates in a row, up to step 3"):
        loop.train(settings(steps=9), tmp_path / "run", ONE)
    rows = RunFolder(tmp_path / "run", settings()).metrics()
    assert [row["skipped_updates"] for row in rows] == [1, 1]
    assert rows[0]["updates"][0]["grad_norm"] is None and rows[0]["grad_norm"] == rows[0]["updates"][1]["grad_norm"]


@pytest.mark.parametrize(
    ("objective", "reward", "message"),
    [("ripo", "broken", "ZeroDivisionError"), ("disco", "length", "objective.threshold")],
)
def test_unusable_rewards_stop_the_run(objective, reward, message, settings, tmp_path):
    with pytest.raises(UserError, match=message):
        loop.train(settings(objective, reward), tmp_path / "run", ONE)
