"""Steps that do not wait for their longest answers."""

import collections
import dataclasses

import chex
import jax
import numpy as np
import processes
import pytest
import tiny
import twins

from ripo_jax.core.errors import UserError
from ripo_jax.learner.learner import Learner
from ripo_jax.rollout.carrying import Quota
from ripo_jax.storage import changes, path
from ripo_jax.training import checkpoints, loop
from ripo_jax.training.trainer import Trainer

ONE = jax.devices()[:1]
CARRY = {"rollout__spare_prompts": 3, "rollout__max_new_tokens": 44, "train__learning_rate": 1e-2}
LONG = {"rollout__max_new_tokens": 108, "rollout__prompts": 3, "train__minibatch_prompts": 3}


@pytest.fixture
def trained(monkeypatch):
    """For each step, the weights before it and its groups."""
    steps, update = [], Learner.update

    def watched(self, state, groups, *rest):
        steps.append((jax.tree.map(np.array, state.policy.model), groups))
        return update(self, state, groups, *rest)

    monkeypatch.setattr(Learner, "update", watched)
    return steps


def stored_progress(config, run):
    return checkpoints.find(path(run)).progress(Trainer(config, devices=ONE).prompts)


def logp_under(model, group, answer):
    rows = twins.padded([group.prompt, [0] * 20], [answer.tokens, []], 108)
    return np.asarray(twins.scores(model, *rows)[0][0, : len(answer.tokens)])


def test_a_step_waits_for_enough_groups_and_for_the_overdue():
    quota = Quota.of([2, 1, 0, 0], count=2, max_staleness=2)
    complete = np.array([[1, 0, 0, 0], [0, 1, 1, 1], [1, 0, 1, 1]], bool)
    assert list(map(quota.is_met, complete)) == [False, False, True] and quota.chosen(complete[2]) == [0, 2]


@pytest.mark.slow
@pytest.mark.parametrize("staleness", [1, 3])
def test_tokens_keep_their_policys_log_probs_and_no_prompt_is_lost(settings, trained, tmp_path, staleness):
    config = settings(steps=8, rollout__max_staleness=staleness, rollout__slots=12, **CARRY | LONG)
    rows = loop.train(config, tmp_path / "run", devices=ONE)
    gaps = [row["logp_gap"] for row in rows if row["logp_gap"] is not None]
    assert len(gaps) > 4 and 0 < max(gaps) < 1e-4
    assert min(staleness, 2) <= max(row["staleness_max"] for row in rows) <= staleness
    kinds = collections.Counter()
    for step, ((_, groups), row) in enumerate(zip(trained, rows, strict=True)):
        stale = total = 0
        for group, answer in [(g, answer) for g in groups for answer in g.episodes]:
            models = [model for model, _ in trained[max(step - staleness, 0) : step + 1]]
            drew = np.array([abs(logp_under(model, group, answer) - answer.logp) < 1e-4 for model in models])
            assert drew[-1, answer.carried :].all() and drew[:-1, : answer.carried].any(axis=0).all()
            stale, total = stale + answer.carried, total + len(answer.tokens)
            kinds[answer.carried > 0, answer.carried < len(answer.tokens)] += 1
        assert row["carried_share"] == stale / total
        scored = [answer for g in groups if len(set(g.rewards)) > 1 for answer in g.episodes] or groups[0].episodes[:1]
        fresh = sum(len(answer.tokens) - answer.carried for answer in scored)
        assert (row["logp_gap"] is None) == (fresh == 0)
    assert len(kinds) == 3  # new, old, and partly each

    progress = stored_progress(config, tmp_path / "run")
    problems = [group.number for _, groups in trained for group in groups] + [g.number for g in progress.carried]
    started = np.concatenate([np.random.default_rng([0, epoch]).permutation(10) for epoch in range(4)])[: 8 * 3 + 3]
    assert sorted(problems) == sorted(started) and progress.position == len(started)


@pytest.mark.parametrize(("objective", "recompute"), [("disco", False), ("ripo", True)])
@pytest.mark.slow
def test_trust_regions_begin_at_the_step_s_start(settings, trained, tmp_path, objective, recompute):
    config = settings(objective, train__recompute_old=recompute, train__minibatch_prompts=4, rollout__slots=28, **CARRY)
    row = loop.train(config, tmp_path / "run", devices=ONE)[1]
    model, groups = trained[1]
    counted = [g for g in groups if len(set(g.rewards)) > 1]
    ratios = np.concatenate([logp_under(model, g, answer) - answer.logp for g in counted for answer in g.episodes])
    assert np.mean(np.exp(ratios) - 1 - ratios) > 1e-3 and row["kl"] < 1e-8
    assert not any(row[key] for key in row.keys() & {"hinge_active", "clipped_low", "clipped_high", "clipped_dual"})


@pytest.mark.slow
@pytest.mark.parametrize(("objective", "speculate", "stop"), [("ripo", 3, 1), ("dapo", 0, 2)])
def test_a_resume_is_exact(settings, tmp_path, objective, speculate, stop):
    config = settings(objective, steps=4, rollout__slots=28, rollout__speculate=speculate, **CARRY)
    whole = loop.train(config, tmp_path / "whole", devices=ONE)
    loop.train(dataclasses.replace(config, steps=stop), tmp_path / "parts", devices=ONE)
    assert tiny.timeless(loop.train(config, tmp_path / "parts", devices=ONE)) == tiny.timeless(whole)
    assert whole[stop]["carried_share"] > 0 and (whole[stop]["tokens_per_pass"] > 1) == bool(speculate)
    for item in ("weights", "carried"):
        chex.assert_trees_all_equal(*(tiny.stored(tmp_path / run, 4, item) for run in ("whole", "parts")))


@pytest.mark.slow
def test_a_branch_with_other_groups_starts_the_carried_prompts_again(settings, trained, tmp_path):
    config = settings(steps=1, rollout__slots=28, **CARRY)
    loop.train(config, tmp_path / "first", devices=ONE)
    carried = stored_progress(config, tmp_path / "first").carried
    loop.train(settings(rollout__group_size=3), tmp_path / "branch", devices=ONE, branch=f"{tmp_path / 'first'}:1")
    assert [group.number for group in trained[1][1][:3]] == [group.number for group in carried]
    assert not any(answer.carried for group in trained[1][1] for answer in group.episodes)


@pytest.mark.slow
def test_a_tiny_model_still_learns(settings, tmp_path):
    keys = CARRY | {"train__learning_rate": 2e-3, "rollout__group_size": 8, "rollout__slots": 56}
    rows = loop.train(settings("ripo", "has_a", steps=12, **keys), tmp_path / "run", devices=ONE)
    rewards = [row["reward"] for row in rows]
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.3 and np.mean([row["carried_share"] for row in rows]) > 0.3


@pytest.mark.parametrize("spare", [0, 3])
def test_a_run_that_carried_under_the_first_rules_marks_the_step(spare):
    record = {"config": {"rollout": {"spare_prompts": spare}}}
    now = {"grading_rules": None}
    marks = changes.sentences(changes.up_to(7, record, now, reread=False))
    assert marks == ["After step 7, carried tokens were trained on by newer rules."] * bool(spare)
    assert not changes.up_to(7, record | {"carrying_rules": changes.CARRYING_RULES}, now, reread=False)


def test_more_spare_prompts_than_a_step_can_take_back_are_refused(settings):
    with pytest.raises(UserError, match="spare_prompts must be at most rollout.prompts"):
        settings(rollout__spare_prompts=5)


@pytest.mark.slow
def test_two_hosts_carry_answers_that_call_a_tool(settings, tmp_path):
    (tmp_path / "tool.py").write_text(
        "def t(text, problem):\n    return '12'\nt.closing, t.before, t.after = 'b', '', ''"
    )
    config = settings(steps=2, tool__name=f"{tmp_path / 'tool.py'}:t", rollout__slots=28, **CARRY)
    flag, run = processes.config_flag(config, tmp_path), tmp_path / "run"
    for steps in (2, 4):
        with processes.launched(tmp_path, flag, f"--workdir={run}", f"--config.steps={steps}", hosts=2) as running:
            for process in running:
                process.ends_with(0)
    rows = tiny.rows(run / "metrics.jsonl")
    assert len(rows) == 4 and rows[2]["carried_share"] > 0
    assert max(row["logp_gap"] or 0 for row in rows) < 1e-4 and rows[0]["tool_calls"] > 0
