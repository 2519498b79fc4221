"""Whole runs of the real trainer on a tiny model."""

import functools
import importlib.metadata
import json
import logging
import pathlib

import chex
import jax
import numpy as np
import pytest
import tiny
import twins
from tiny import rollouts, stored, timeless

from ripo_jax.core.errors import UserError
from ripo_jax.core.problem import Problem
from ripo_jax.learner import optimizer
from ripo_jax.learner.batches import to_batch
from ripo_jax.rewards import maths
from ripo_jax.training import loop
from ripo_jax.training.run_folder import RunFolder
from ripo_jax.training.trainer import Trainer

ONE = jax.devices()[:1]


def test_what_a_run_stores(settings, model_dir, tmp_path):
    run = tmp_path / "run"
    changes = {"checkpoint__every": 1, "checkpoint__keep": 1, "checkpoint__keep_every": 2, "train__warmup_steps": 4}
    metrics = loop.train(settings(steps=5, rollout__max_prompt_tokens=16, **changes), run, devices=ONE)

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
        phases = [value for key, value in row.items() if key.startswith("seconds_")]
        assert min(phases) >= 0 and sum(phases) <= row["seconds"]
        assert row["logp_gap"] < 1e-4 and row["updates"][0]["kl"] < 1e-9 < row["updates"][1]["kl"]

    record = json.loads((run / "config.json").read_text())
    assert record["format_version"] == 1 and record["config"]["objective"]["delta_low"] == 0.05
    assert record["versions"]["ripo-jax"] == importlib.metadata.version("ripo-jax")
    assert (record["data"]["problems"], record["data"]["overlong"]) == (8, 2)  # 807+5 and 801+8, thrice
    epoch = [answer["prompt"] for step in (1, 2) for answer in rollouts(run, step)[::4]][:8]
    assert len(set(epoch)) == 8
    assert stored(run, 5, "optimizer")["count"] == 10 and "head" not in stored(run, 5)

    loop.train(
        settings(steps=6, rollout__max_prompt_tokens=16, train__warmup_steps=4, checkpoint__keep=1), run, devices=ONE
    )
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["2", "4", "6"]


@pytest.mark.parametrize("objective", ["ripo", "disco"])
def test_four_devices_give_the_answers_and_the_gradient_of_one(objective, settings, model_dir, tmp_path):
    changes = {"steps": 1, "train__minibatch_prompts": 4, "train__grad_clip": None}
    loop.train(settings(objective, **changes), tmp_path / "one", devices=ONE)
    loop.train(settings(objective, mesh__fsdp=2, mesh__tensor=2, rollout__tensor=2, **changes), tmp_path / "four")
    assert rollouts(tmp_path / "one", 1) == rollouts(tmp_path / "four", 1)
    # After one update Adam's first moment is a tenth of the gradient.
    one, four = (
        jax.tree.map(lambda m: 10 * m, stored(tmp_path / run, 1, "optimizer")["mu"]) for run in ("one", "four")
    )
    assert np.abs(one["embedding"]).max() > 1e-2
    chex.assert_trees_all_close(one, four, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("objective", "resumed"), [("disco", False), ("disco", True), pytest.param("ripo", True, marks=pytest.mark.slow)]
)
def test_each_declared_shape_compiles_once(objective, resumed, settings, tmp_path, caplog, monkeypatch, own_programs):
    changes = {"mesh__fsdp": 2, "mesh__tensor": 2, "rollout__tensor": 2}
    if resumed:
        loop.train(settings(objective, steps=1, **changes), tmp_path / "run")
    log = RunFolder.log
    monkeypatch.setattr(RunFolder, "log", lambda *args: (log(*args), logging.warning("Stepped")))
    with jax.log_compiles():
        metrics = loop.train(settings(objective, steps=12, **changes), tmp_path / "run")
    assert metrics[resumed]["seconds_compiling"] > 0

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
    assert later <= {*declared, "jit(_mixed_sum)"}  # which is the checksum
    for name, shapes in declared.items():
        programs = [line for line in compiled if line.split()[1] == name]
        assert len(programs) == len(set(programs)) <= shapes
        assert programs or (objective, name) == ("ripo", "jit(_score)")  # it needs no forward pass of its own


@pytest.mark.parametrize(
    ("objective", "changes", "items"),
    [
        ("dcpo", {"objective__kl_coef": 0.5, "objective__dynamic_sampling": True}, ["objective"]),
        ("ppo", {}, ["critic_weights", "critic_optimizer"]),
    ],
)
def test_a_resumed_run_repeats_an_unbroken_one(objective, changes, items, settings, tmp_path, monkeypatch):
    """The first also needs the reference that it began with, and its place in the data after surplus prompts."""
    config = settings(objective, steps=5, checkpoint__every=2, train__warmup_steps=4, **changes)
    unbroken = loop.train(config, tmp_path / "unbroken", devices=ONE)

    def interrupt(self, metrics, rows, log=RunFolder.log):
        log(self, metrics, rows)
        if metrics["step"] == 3:
            with pathlib.Path(self.path, "metrics.jsonl").open("a") as file:
                file.write('{"step": 4, "rew')
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunFolder, "log", interrupt)
        loop.train(config, tmp_path / "broken", devices=ONE)
    assert timeless(loop.train(config, tmp_path / "broken", devices=ONE)) == timeless(unbroken)
    for item in ["weights", "optimizer", *items]:
        chex.assert_trees_all_equal(*(stored(tmp_path / run, 5, item) for run in ("broken", "unbroken")))
    (aside,) = (tmp_path / "broken/superseded").iterdir()
    assert json.loads((aside / "metrics.jsonl").read_text())["step"] == 3
    if objective == "dcpo":
        assert stored(tmp_path / "broken", 5, "objective")["visits"].sum() == 5 * 4
        assert max(row["sampling_rounds"] for row in unbroken) > 1 and unbroken[-1]["kl_ref"] > 1e-4


@pytest.mark.slow
def test_a_run_is_extended_but_not_turned_into_another(settings, tmp_path):
    run = tmp_path / "run"
    first = loop.train(settings(), run, devices=ONE)
    assert loop.train(settings(steps=1), run, devices=ONE) == first
    with pytest.raises(UserError, match="train.learning_rate was 0.001, now 0.5"):
        loop.train(settings(steps=3, train__learning_rate=0.5), run, devices=ONE)
    config = settings(steps=3)
    with RunFolder(run, config), pytest.raises(UserError, match="Another run is using"):
        loop.train(config, run, devices=ONE)
    (tmp_path / "problems.jsonl").write_text('{"prompt": "1+1", "answer": "2"}')
    with pytest.raises(UserError, match="have changed"):
        loop.train(config, run, devices=ONE)
    extended = loop.train(settings(steps=3, train__microbatch_tokens=64), run, devices=ONE)
    assert extended[:2] == first and [row["step"] for row in extended] == [1, 2, 3]
    (run / "config.json").unlink()
    with pytest.raises(UserError, match="no config.json"):
        loop.train(settings(steps=4), run, devices=ONE)


def test_bad_gradients_are_counted_and_repeats_stop_the_run(settings, tmp_path, monkeypatch):
    apply, poisoned = optimizer.Optimizer.apply, iter([True, False, False, True, True, True])

    def poison(self, state, grads, rate):
        factor = np.nan if next(poisoned) else 1.0
        return apply(self, state, jax.tree.map(lambda g: g * factor, grads), rate)

    monkeypatch.setattr(optimizer.Optimizer, "apply", poison)
    with pytest.raises(UserError, match="not finite in 3 updates in a row, up to step 3"):
        loop.train(settings(steps=9), tmp_path / "run", devices=ONE)
    rows = RunFolder(tmp_path / "run", settings()).metrics()
    assert [row["skipped_updates"] for row in rows] == [1, 1]
    assert rows[0]["updates"][0]["grad_norm"] is None and rows[0]["grad_norm"] == rows[0]["updates"][1]["grad_norm"]


@pytest.mark.slow
@pytest.mark.parametrize("bad", ["policy", "critic"])
def test_with_a_critic_the_model_whose_gradient_is_bad_stays(bad, settings, model_dir, tmp_path, monkeypatch):
    def poison(self, state, grads, rate, apply=optimizer.Optimizer.apply):
        factor = np.nan if state.model.arch.critic == (bad == "critic") else 1.0
        return apply(self, state, jax.tree.map(lambda g: g * factor, grads), rate)

    monkeypatch.setattr(optimizer.Optimizer, "apply", poison)
    (row,) = loop.train(settings("ppo", steps=1), run := tmp_path / "run", devices=ONE)
    counts = [stored(run, 1, item)["count"] for item in ("optimizer", "critic_optimizer")]
    assert row["skipped_updates"] == 2 and counts == ([0, 2] if bad == "policy" else [2, 0])
    same = stored(run, 1, "weights" if bad == "policy" else "critic_weights")["gate"]
    np.testing.assert_array_equal(same, tiny.load(model_dir).weights["gate"])


@pytest.mark.parametrize(
    ("objective", "reward", "message"),
    [
        ("ripo", "broken", "ZeroDivisionError"),
        ("disco", "length", "objective.threshold"),
        ("dapo", "never", "needs 4 groups with both right and wrong answers, but found 0 among 40"),
    ],
)
def test_unusable_rewards_stop_the_run(objective, reward, message, settings, tmp_path):
    with pytest.raises(UserError, match=message):
        loop.train(settings(objective, reward, task__require_finished=True), tmp_path / "run", devices=ONE)


def test_a_failed_grading_gets_the_lowest_reward(settings, tmp_path):
    (row,) = loop.train(settings("disco", "signed", steps=1), tmp_path / "run", devices=ONE)
    failed = [answer["reward"] for answer in rollouts(tmp_path / "run", 1) if answer["status"] == "error"]
    assert 1 <= row["effective_negatives"] <= 3
    assert failed and failed == [-1] * row["grading_errors"]


@pytest.mark.parametrize(("reward", "warnings"), [("0", 1), ("len(response) % 2", 0)])
def test_a_run_with_nothing_to_learn_from_says_so_once(reward, warnings, settings, tmp_path, caplog):
    (tmp_path / "own.py").write_text(f"def reward(response, problem):\n    return {reward}")
    loop.train(settings(task__reward=f"{tmp_path}/own.py:reward"), tmp_path / "run", devices=ONE)
    assert caplog.text.count("nothing to learn from") == warnings


@pytest.mark.slow
def test_a_timeout_a_nan_and_a_wrong_answer_are_counted_apart(settings, tmp_path):
    (tmp_path / "own.py").write_text(
        "import time\n"
        "def reward(response, problem):\n"
        "    if problem.answer == 'slow':\n"
        "        time.sleep(600)\n"
        "    return float(problem.answer)\n"
    )
    sizes = {"rollout__group_size": 1, "task__timeout_s": 1}
    config = settings(steps=1, task__reward=f"{tmp_path}/own.py:reward", **sizes)
    problems = [{"prompt": str(i), "answer": answer} for i, answer in enumerate(["slow", "nan", "nan", "0"])]
    (tmp_path / "problems.jsonl").write_text("\n".join(map(json.dumps, problems)))
    (row,) = loop.train(config, tmp_path / "run", devices=ONE)
    assert (row["grading_timeouts"], row["grading_errors"], row["reward"]) == (1, 2, 0)
    statuses = {answer["answer"]: answer["status"] for answer in rollouts(tmp_path / "run", 1)}
    assert statuses == {"slow": "timeout", "nan": "error", "0": "graded"}


def test_a_gold_in_the_prompt_earns_nothing(settings, tmp_path):
    config = settings(steps=1, task__reward="math")
    problems = [{"prompt": rf"\boxed{{{i}}}", "answer": str(i)} for i in range(4)]
    (tmp_path / "problems.jsonl").write_text("\n".join(map(json.dumps, problems)))
    loop.train(config, tmp_path / "run", devices=ONE)
    answers = rollouts(tmp_path / "run", 1)
    assert any(answer["finished"] for answer in answers) and not any(answer["reward"] for answer in answers)
    assert all(maths.grade(a["prompt"] + a["response"], Problem([], a["answer"])) == 1 for a in answers)


def test_steps_and_seeds_draw_afresh_and_the_sampled_ids_are_trained_on(settings, tmp_path):
    """The tokens a, b would be encoded again as the one token ab, which would show as a gap."""
    groups = []
    for seed in (0, 1):
        still = {"train__learning_rate": 0, "train__minibatch_prompts": 4, "objective__entropy_coef": 1}
        config = settings(seed=seed, steps=4, rollout__temperature=5, **still)  # so hot that a, b is often drawn
        (tmp_path / "problems.jsonl").write_text('{"prompt": "1+1"}')
        assert all(row["logp_gap"] < 1e-4 for row in loop.train(config, tmp_path / str(seed), devices=ONE))
        groups += [rollouts(tmp_path / str(seed), step) for step in (1, 2, 3, 4)]
    assert len({tuple(answer["response"] for answer in answers) for answers in groups}) == 8
    tokens_if_split = [
        (len(a["response"].replace("<s>", "_")) + a["finished"], a) for answers in groups for a in answers
    ]
    assert any("ab" in a["response"] and n == a["length"] for n, a in tokens_if_split)


def first_step(config):
    """Its metrics, and the groups and the batch that it trained on."""
    trainer = Trainer(config, devices=ONE)
    groups = trainer.sample()
    return trainer.update(groups), groups, to_batch(groups, config.rollout.max_new_tokens, config.train.mask_truncated)


@pytest.mark.slow
@pytest.mark.parametrize(("temperature", "top_p", "top_k"), [(0.6, 0.7, 0), (1.3, 1.0, 6)])
def test_the_first_ratio_is_one_at_any_temperature_and_truncation(temperature, top_p, top_k, settings, model_dir):
    sampling = {"rollout__temperature": temperature, "rollout__top_p": top_p, "rollout__top_k": top_k}
    config = settings(steps=1, reward="has_a", train__minibatch_prompts=4, **sampling)
    row, groups, batch = first_step(config)
    assert row["logp_gap"] < 1e-4 and row["kl"] < 1e-8
    assert row["clipped_low"] == row["clipped_high"] == row["clipped_dual"] == 0

    pairs = [(group.prompt, answer.tokens) for group in groups for answer in group.episodes]
    tokens, source = twins.padded(*zip(*pairs, strict=True), 12)
    rows, mask = np.arange(16)[:, None], batch.mask.reshape(16, 12)
    logits = twins.logits(tiny.load(model_dir), tokens)[rows, source, : tiny.VOCAB]
    p = np.asarray(jax.nn.softmax(logits / temperature))[mask]
    drawn = np.take_along_axis(p, tokens[rows, source + 1][mask, None], -1)
    np.testing.assert_allclose(batch.old_logp[batch.mask], np.log(drawn[:, 0]), atol=1e-4)
    assert (p * (p > drawn)).sum(-1).max() < top_p and (p > drawn).sum(-1).max() < (top_k or tiny.VOCAB)


@pytest.mark.parametrize("mask_truncated", [pytest.param(False, marks=pytest.mark.slow), True])
def test_the_closing_eos_is_trained_on_and_a_truncated_answer_unless_masked(
    mask_truncated, settings, tmp_path, monkeypatch
):
    """The tokenizer pads with its EOS, which the prompt holds too."""
    config = settings(steps=1, train__mask_truncated=mask_truncated)
    (tmp_path / "problems.jsonl").write_text('{"prompt": "<s>1</s>2="}')
    row, groups, batch = first_step(config)
    assert groups[0].prompt.tolist() == [tiny.TOKENS.index(t) for t in ("<s>", "1", "</s>", "2", "=")]
    answers = [answer.tokens for group in groups for answer in group.episodes]
    closed = [tokens[-1] in (tiny.EOS, tiny.END) for tokens in answers]
    assert any(tokens[-1] == tiny.EOS for tokens in answers) and not all(closed)
    lengths = [len(tokens) * (ended or not mask_truncated) for tokens, ended in zip(answers, closed, strict=True)]
    np.testing.assert_array_equal(batch.mask.reshape(16, 12), np.arange(12) < np.array(lengths)[:, None])
    assert row["logp_gap"] < 1e-4


def test_dynamic_sampling_trains_on_the_first_groups_whose_live_answers_are_mixed(settings, tmp_path):
    config = settings("dapo", "has_a", steps=1, train__mask_truncated=True, rollout__temperature=5, seed=1)
    (row,) = loop.train(config, tmp_path / "run", devices=ONE)
    answers = rollouts(tmp_path / "run", 1)
    groups = [answers[i : i + 4] for i in range(0, len(answers), 4)]
    mixed = [q for q, group in enumerate(groups) if len({a["reward"] for a in group if a["finished"]}) > 1]
    assert len(groups) == 4 * row["sampling_rounds"] > 4 and row["reward"] == np.mean([a["reward"] for a in answers])
    assert [q for q, group in enumerate(groups) if group[0]["kept"]] == mixed[:4]
    assert row["groups_by_success"][0] == row["groups_by_success"][4] == 0


@pytest.mark.slow
def test_a_run_that_dynamic_sampling_stopped_goes_on_with_more_rounds(settings, tmp_path):
    dapo, run = functools.partial(settings, "dapo", rollout__group_size=7), tmp_path / "run"
    with pytest.raises(UserError, match="max_rounds resumes"):
        loop.train(dapo(steps=99, objective__max_rounds=1), run, devices=ONE)
    before = RunFolder(run, dapo()).metrics()
    after = loop.train(dapo(steps=len(before) + 1), run, devices=ONE)
    assert before and after[:-1] == before and after[-1]["sampling_rounds"] > 1


def test_the_reference_and_the_critic_exist_only_where_needed(settings):
    states = [Trainer(settings(name), devices=ONE).state for name in ("grpo", "grpo_er", "ppo")]
    assert [(s.reference is not None, s.critic is not None) for s in states] == [(0, 0), (1, 0), (0, 1)]


def test_the_critic_learns(settings, tmp_path):
    """Every return is 1 and every value starts at 0."""
    metrics = loop.train(
        settings("ppo", "always", steps=10, train__critic_learning_rate=3e-3), tmp_path / "run", devices=ONE
    )
    assert metrics[0]["updates"][0]["value_loss"] == 0.5 and metrics[-1]["value_loss"] < 0.05


@pytest.mark.slow
def test_trpa_with_four_levels_in_bfloat16(settings, tmp_path):
    changes = {"objective__levels": "input", "objective__tis_cap": 2, "task__require_finished": True}
    config = settings("trpa", "signed", steps=1, model__dtype="bfloat16", train__minibatch_prompts=4, **changes)
    (row,) = loop.train(config, tmp_path / "run", devices=ONE)
    statuses = {"graded": 2, "error": 3, "no_answer": 4}
    levels = np.reshape(
        [1 if a["reward"] > 0 else statuses[a["status"]] for a in rollouts(tmp_path / "run", 1)], (4, 4)
    )
    assert {3, 4} <= set(levels.flat) and row["pairs"] == np.sum(levels[:, :, None] < levels[:, None])
    assert row["kl"] < 1e-8 and row["loss"] == pytest.approx(np.log(2), abs=1e-3)


def test_an_own_objective_has_parameters_entropies_and_state(settings, tmp_path):
    source = """
def loss(logp, batch, bonus=0.5, state={"updates": 0}):
    entropy = batch.entropy.sum() / batch.mask.sum()
    metrics = {"entropy": entropy, "seen": state["updates"], "learning_rate": 7, "updates": 8}
    metrics |= {"tokens_by_decade": 9, "critic_grad_norm": float("nan")}
    return -bonus * entropy, metrics, {"updates": state["updates"] + 1}
"""
    (tmp_path / "own.py").write_text(source)
    name, run = f"{tmp_path}/own.py:loss", tmp_path / "run"
    loop.train(settings(name, steps=2, objective__bonus=2), run, devices=ONE)
    metrics = loop.train(settings(name, steps=6, objective__bonus=2), run, devices=ONE)
    assert [update["seen"] for row in metrics for update in row["updates"]] == list(range(12))
    assert metrics[0]["loss"] == pytest.approx(-2 * metrics[0]["objective_entropy"])
    assert [metrics[0][key] for key in ("learning_rate", "objective_learning_rate", "objective_updates")] == [
        1e-3,
        7,
        8,
    ]
    assert (metrics[0]["objective_tokens_by_decade"], metrics[0]["skipped_updates"]) == (9, 0)
    assert metrics[-1]["entropy"] > metrics[0]["entropy"] + 0.05
    assert json.loads((run / "config.json").read_text())["objective_source"] == source
    (tmp_path / "own.py").write_text(source.replace("-bonus", "bonus"))
    with pytest.raises(UserError, match="objective's file"):
        loop.train(settings(name, steps=7, objective__bonus=2), run, devices=ONE)
