"""Signals, kills, other devices, timers and branches."""

import json
import os
import shutil
import signal
import threading

import chex
import jax
import numpy as np
import processes
import psutil
import pytest
import tiny

from ripo_jax import storage
from ripo_jax.core.errors import Stopped, UserError
from ripo_jax.learner.optimizer import Optimizer
from ripo_jax.rollout.collector import Collector
from ripo_jax.sampler.sampler import Sampler
from ripo_jax.training import loop, saving
from ripo_jax.training.trainer import Trainer

ONE = jax.devices()[:1]


def saved(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


@pytest.mark.slow
def test_signals_and_a_kill_during_a_save_lead_to_the_unbroken_result(model_dir, tmp_path):
    config = processes.holding_config(model_dir, tmp_path, steps=6, checkpoint__every=4, train__warmup_steps=5)
    flag, run = processes.config_flag(config, tmp_path), tmp_path / "broken"
    for step, number in ((1, signal.SIGTERM), (2, signal.SIGINT)):
        with processes.held(tmp_path, run, step, flag) as (process,):
            with pytest.raises(UserError, match="Another run is using"):
                loop.train(config, run, devices=ONE)
            workers = psutil.Process(process.pid).children()
            for target in (*workers, process) if number == signal.SIGTERM else (process,):  # as Slurm sends it
                target.send_signal(number)
            assert "Traceback" not in process.ends_with(128 + number)
        assert saved(run)[-1] == str(step) and len(tiny.rows(run / "metrics.jsonl")) == step
        assert workers and not any(worker.is_running() for worker in workers)

    with processes.launched(tmp_path, flag, f"--workdir={run}", code=processes.DIE_IN_SAVE.format(step=4)) as (
        process,
    ):
        process.ends_with(-signal.SIGKILL)
    assert saved(run) == ["1", "2", "4.orbax-checkpoint-tmp", "4.unfinished"]

    resumed, whole = (loop.train(config, folder, devices=ONE) for folder in (run, tmp_path / "whole"))
    assert tiny.timeless(resumed) == tiny.timeless(whole)
    assert saved(run) == ["4", "6"]
    for item in ("weights", "optimizer"):
        chex.assert_trees_all_equal(tiny.stored(run, 6, item), tiny.stored(tmp_path / "whole", 6, item))


def test_a_signal_during_the_update_lets_it_finish(settings, tmp_path, monkeypatch):
    apply = Optimizer.apply
    monkeypatch.setattr(Optimizer, "apply", lambda *args: (signal.raise_signal(signal.SIGTERM), apply(*args))[1])
    with pytest.raises(Stopped):
        loop.train(settings(steps=9), tmp_path / "run", devices=ONE)
    assert saved(tmp_path / "run") == ["1"] and tiny.stored(tmp_path / "run", 1, "optimizer")["count"] == 2
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_signal_during_a_rollout_ends_it_after_one_dispatch(settings, tmp_path, monkeypatch):
    run, decode, dispatches = tmp_path / "run", Sampler._run_decode, []

    def interrupted(*args):
        dispatches.append(second_step := (run / "rollouts/1.jsonl").exists())
        if second_step:
            signal.raise_signal(signal.SIGTERM)
        return decode(*args)

    monkeypatch.setattr(Sampler, "_run_decode", interrupted)
    with pytest.raises(Stopped):
        loop.train(settings(steps=9), run, devices=ONE)
    assert dispatches.count(False) > 1 and dispatches.count(True) == 1
    assert saved(run) == ["1"] and len(tiny.rows(run / "metrics.jsonl")) == 1
    assert not (run / "rollouts/2.jsonl").exists()


@pytest.mark.slow
def test_a_checkpoint_of_four_devices_opens_on_two_and_one(settings, tmp_path):
    four = {"mesh__fsdp": 2, "mesh__tensor": 2, "rollout__tensor": 2}
    loop.train(settings(checkpoint__every=1, **four), tmp_path / "4")
    for count in (2, 1):
        run, devices = shutil.copytree(tmp_path / "4", tmp_path / str(count)), jax.devices()[:count]
        shutil.rmtree(run / "checkpoints/2")
        with Trainer(settings(), workdir=run, devices=devices) as trainer:
            state = trainer.state
        adam = state.policy.optimizer_state[0]
        assert adam.mu["gate"].addressable_shards[0].data.shape == (2, 64, 32 // count)
        chex.assert_trees_all_equal(jax.device_get(state.policy.model.trained()), tiny.stored(run, 1))
        for name, stored in tiny.stored(run, 1, "optimizer").items():
            chex.assert_trees_all_equal(jax.device_get(getattr(adam, name)), stored)
        loop.train(settings(rollout__slots=5, train__microbatch_tokens=16), run, devices=devices)
        assert tiny.rollouts(run, 2) == tiny.rollouts(tmp_path / "4", 2)


def test_the_timer_saves(settings, tmp_path):
    for minutes, expected in ((1e-9, ["1", "2", "3"]), (60, ["3"])):
        config = settings(steps=3, checkpoint__every=0, checkpoint__keep=9, checkpoint__minutes=minutes)
        loop.train(config, tmp_path / str(minutes), devices=ONE)
        assert saved(tmp_path / str(minutes)) == expected


def test_a_local_path_becomes_absolute_and_a_bucket_s_keeps_its_scheme(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert str(storage.path("runs/a")) == f"{tmp_path}/runs/a"
    assert str(storage.path("gs://bucket/runs") / "a") == "gs://bucket/runs/a" and not list(tmp_path.iterdir())


def test_a_copy_without_its_marker_is_reported_and_left(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loop.train(settings(checkpoint__every=1), "run", devices=ONE)  # a relative path
    (marker := tmp_path / "run/checkpoints/2/commit_success.txt").unlink()
    with pytest.raises(UserError, match=f"{tmp_path}/run/checkpoints/2 has no commit_success.txt"):
        loop.train(settings(steps=3), "run", devices=ONE)
    marker.touch()
    (tmp_path / "run/checkpoints/1/commit_success.txt").unlink()
    assert len(loop.train(settings(steps=4, checkpoint__every=1), "run", devices=ONE)) == 4
    assert saved(tmp_path / "run") == ["1", "3", "4"] and "gate" in tiny.stored(tmp_path / "run", 1)


@pytest.mark.slow
def test_a_branch_goes_on_from_its_parent_under_new_settings(settings, tmp_path):
    parent, origin = tmp_path / "parent", f"{tmp_path / 'parent'}:2"
    before = loop.train(settings(steps=3, checkpoint__every=1), parent, devices=ONE)
    same = loop.train(settings(steps=3), tmp_path / "same", devices=ONE, branch=origin)
    assert tiny.timeless(same) == tiny.timeless(before)

    for changes, branch, message in (
        ({}, f"{parent}:1", "no complete checkpoint of step 1. It has: 2, 3"),
        ({"model__lora_rank": 2}, origin, "model.lora_rank was 0, now 2"),
        ({"steps": 2}, origin, "goes on counting from step 2"),
    ):
        with pytest.raises(UserError, match=message):
            loop.train(settings(**{"steps": 3} | changes), tmp_path / "refused", devices=ONE, branch=branch)
    with pytest.raises(UserError, match="did not branch from"):
        loop.train(settings(steps=4), parent, devices=ONE, branch=origin)
    assert not (tmp_path / "refused").exists()

    child, frozen = tmp_path / "child", {"train__learning_rate": 0}
    loop.train(settings("ppo", steps=3, **frozen), child, devices=ONE, branch=origin)
    chex.assert_trees_all_equal(tiny.stored(child, 3), tiny.stored(parent, 2))
    np.testing.assert_array_equal(tiny.stored(child, 2, "critic_weights")["gate"], tiny.stored(parent, 2)["gate"])
    assert tiny.rollouts(child, 3) == tiny.rollouts(parent, 3)
    shutil.rmtree(parent)
    after = loop.train(settings("ppo", steps=4, **frozen), child, devices=ONE, branch=origin)
    assert after[:2] == before[:2] and ["value_loss" in row for row in after] == [False, False, True, True]
    assert json.loads((child / "config.json").read_text())["branched_from"] == [str(parent), 2]


@pytest.mark.slow
def test_a_checkpoint_that_cannot_be_deleted_or_is_a_link_stops_nothing(settings, tmp_path, monkeypatch):
    run, keep = tmp_path / "run", {"checkpoint__every": 1, "checkpoint__keep": 1}
    loop.train(settings(steps=1, **keep), run, devices=ONE)
    (run / "checkpoints/1").symlink_to((run / "checkpoints/1").rename(tmp_path / "archived"))
    with monkeypatch.context() as patch:
        patch.setattr(storage, "remove", os.rmdir)  # which fails, as the folder is not empty
        loop.train(settings(steps=3, **keep), run, devices=ONE)
    assert saved(run) == ["1", "2", "2.unfinished", "3"]
    loop.train(settings(steps=4, **keep), run, devices=ONE)
    assert saved(run) == ["1", "4"] and (tmp_path / "archived/commit_success.txt").exists()


def test_a_save_runs_behind_sampling_and_holds_little_on_the_host(settings, tmp_path, monkeypatch):
    sampled, in_memory, sizes = threading.Event(), set(), []
    collect = Collector.collect

    def take(self, key):
        assert sampled.wait(60)  # a save that held the run up would wait here in vain
        in_memory.add(key)
        sizes.append(len(in_memory))

    def sample(self, model):
        if (tmp_path / "run/rollouts/1.jsonl").exists():  # step 1's save has begun, and has had no array yet
            assert not sizes
            sampled.set()
        return collect(self, model)

    monkeypatch.setattr(Collector, "collect", sample)
    monkeypatch.setattr(saving, "_IN_MEMORY_GB", 2e-5)  # a little over the largest array
    monkeypatch.setattr(saving._InBackground, "on_transfer_end", take)
    monkeypatch.setattr(saving._InBackground, "on_write_end", lambda self, key: in_memory.discard(key))
    loop.train(settings(checkpoint__every=1), tmp_path / "run", devices=ONE)
    assert len(sizes) == 2 * (3 * 14 + 1) and max(sizes) < 20
