import itertools
import json
import signal
import sys
import threading
import time
import types

import chex
import jax
import numpy as np
import pytest
import scipy.stats
import tiny
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ripo_jax import cli, storage
from ripo_jax.core.errors import Stopped, UserError
from ripo_jax.evaluation import samples, statistics, tables, text
from ripo_jax.rollout.actor import Actor
from ripo_jax.training import evaluate, loop
from ripo_jax.training.run_folder import RunFolder

ONE = jax.devices()[:1]


def test_one_right_of_four():
    assert [statistics.pass_at(k, np.array([1]), 4)[0] for k in (1, 2, 4)] == [0.25, 0.5, 1]
    with pytest.raises(UserError, match="pass@5 needs at least 5 samples"):
        statistics.pass_at(5, np.array([1]), 4)
    assert [statistics.reported_ks(n) for n in (1, 6, 200)] == [[1], [1, 2, 4, 6], [1, 2, 4, 8, 16, 32, 64, 128]]


def test_pass_at_k_is_the_mean_over_all_subsets():
    for right, k in itertools.product(range(8), range(1, 8)):
        subsets = itertools.combinations(range(7), k)
        assert statistics.pass_at(k, np.array([right]), 7) == pytest.approx(np.mean([min(s) < right for s in subsets]))


def test_intervals_are_those_of_resampled_problems():
    binary = np.arange(200) < 60
    assert statistics.interval(binary) == pytest.approx(
        scipy.stats.binom.ppf([0.025, 0.975], 200, 0.3) / 200, abs=0.006
    )
    small, large = np.random.default_rng(0).random(50), np.random.default_rng(1).random(500) + 1
    error = np.sqrt(small.var() / 50 + large.var() / 500) / 2
    expected = (small.mean() + large.mean()) / 2 + np.array([-1.96, 1.96]) * error
    assert statistics.interval(small, large) == pytest.approx(expected, abs=0.15 * error)


def test_the_table_shows_the_best_step_beside_the_last_and_never_mixes_settings():
    def line(step, source, avg, samples=8):
        figures = {"avg": avg, "avg_interval": [avg, avg], "scores": [avg], "samples": samples, "pass_at": {"1": avg}}
        return {"step": step, "source": source, "fingerprint": source, "settings": {"samples": samples}} | figures

    scores = {0: (0.9, 0.9), 10: (0.7, 0.1), 20: (0.5, 0.5), 30: (0.6, 0.2)}
    rows = [line(step, source, avg) for step, pair in scores.items() for source, avg in zip("ab", pair, strict=True)]
    rows += [line(15, "a", 1.0), line(30, "a", 1.0, samples=128), line(30, "one-off", 1.0)]
    assert tables.highlights(tables.by_step(rows)) == {"before": 0, "best": 20, "last": 30}
    assert text.training(rows, {}).split()[-9::3] == ["60.0", "20.0", "40.0"]


@pytest.fixture
def evaluated(settings, tmp_path):
    """Two sets. One repeats a problem and shares one with training; the other has a prompt too long for training."""
    prompts = {"first": ["1+0", "5+5", "6+6", "5+5"], "second": [*(f"{n}+2" for n in range(9)), "12345" * 6]}
    for name, texts in prompts.items():
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps({"prompt": t, "answer": "0"}) + "\n" for t in texts))
    keys = {"task__eval": f"{tmp_path}/first.jsonl, {tmp_path}/second.jsonl", "eval__samples": 4, "eval__every": 2}
    return lambda **changes: settings(**{"steps": 3, "eval__top_p": 0.95, **keys} | changes)


def samples_of(run):
    return {row["file"]: tiny.rows(run / row["file"]) for row in tiny.rows(run / "eval.jsonl")}


def scalars(run, tag):
    return [(event.step, event.value) for event in EventAccumulator(str(run / "tensorboard")).Reload().Scalars(tag)]


def test_training_evaluates_keeps_every_sample_and_takes_the_same_course(evaluated, settings, tmp_path):
    run = tmp_path / "run"
    metrics = loop.train(evaluated(), run, devices=ONE)
    assert tiny.timeless(metrics) == tiny.timeless(
        loop.train(evaluated(eval__every=0), tmp_path / "never", devices=ONE)
    )
    chex.assert_trees_all_equal(tiny.stored(run, 3), tiny.stored(tmp_path / "never", 3))
    assert not (tmp_path / "never/eval.jsonl").exists()

    rows = tiny.rows(run / "eval.jsonl")
    assert [(row["step"], row["problems"]) for row in rows] == list(itertools.product((0, 2, 3), (3, 10)))
    for row in rows:
        drawn = tiny.rows(run / row["file"])
        assert [(s["problem"], s["sample"]) for s in drawn] == list(np.ndindex(row["problems"], 4))
        right = np.reshape([len(sample["response"]) % 2 for sample in drawn], (-1, 4))
        assert [row["avg"], row["pass_at"]["1"]] == pytest.approx([right.mean()] * 2)
        assert row["pass_at"]["4"] == pytest.approx(right.max(axis=1).mean()) and row["scores"] == [*right.mean(axis=1)]
        assert row["truncated_share"] == np.mean([not sample["finished"] for sample in drawn])
        assert row["length_mean"] == np.mean([sample["length"] for sample in drawn])
    assert list(json.loads((run / "config.json").read_text())["shared_with_training"].values()) == [1, 0]
    assert scalars(run, "train/reward") == [(row["step"], row["reward"]) for row in metrics]
    assert scalars(run, f"eval/{rows[1]['source']}/avg") == [(r["step"], pytest.approx(r["avg"])) for r in rows[1::2]]


@pytest.mark.slow
def test_an_interrupted_evaluation_goes_on_where_it_stopped(evaluated, tmp_path, monkeypatch):
    """The 13 problems take two rounds at each evaluation. The ninth round of all is the last evaluation's second."""
    run, config, attempt, asked = tmp_path / "run", evaluated(), Actor.play, []
    loop.train(config, tmp_path / "whole", devices=ONE)

    def count(self, model, prompts, *rest, **named):
        asked.append(len(prompts))
        if len(asked) == 9:
            signal.raise_signal(signal.SIGTERM)
        return attempt(self, model, prompts, *rest, **named)

    monkeypatch.setattr(Actor, "play", count)
    with pytest.raises(Stopped):
        loop.train(config, run, devices=ONE)
    assert {row["step"] for row in tiny.rows(run / "eval.jsonl")} == {0, 2}
    (partial,) = (run / "eval/3").glob("second*")
    partial.write_text(partial.read_text() + '{"problem": 5, "sample": 0}\n{"problem": 5, "sam')  # as a kill leaves it
    loop.train(config, run, devices=ONE)
    assert asked[7:] == [8, 5, 5]
    assert samples_of(run) == samples_of(tmp_path / "whole")
    assert tiny.rows(run / "eval.jsonl") == tiny.rows(tmp_path / "whole/eval.jsonl")


@pytest.mark.slow
def test_results_of_steps_that_run_again_are_set_aside(evaluated, tmp_path):
    run = tmp_path / "run"
    first = loop.train(evaluated(eval__every=1), run, devices=ONE)
    (run / "checkpoints/3").rename(tmp_path / "lost")
    loop.train(evaluated(eval__every=1, eval__samples=2, task__eval=f"{tmp_path}/first.jsonl"), run, devices=ONE)
    assert [(row["step"], row["samples"]) for row in tiny.rows(run / "eval.jsonl")][-3:] == [(2, 4), (2, 2), (3, 2)]
    assert len(list(run.glob("superseded/*/eval/3/*"))) == 2 and len(list(run.glob("eval/3/*.jsonl"))) == 1
    assert scalars(run, "train/reward") == [(row["step"], row["reward"]) for row in first]


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.slow
def test_a_checkpoint_or_a_model_alone_gives_what_training_measured(rank, evaluated, tmp_path):
    changes = {"model__lora_rank": rank, "steps": 2, "train__learning_rate": 0.01}
    loop.train(evaluated(**changes), tmp_path / "during", devices=ONE)
    loop.train(evaluated(eval__every=0, **changes), tmp_path / "after", devices=ONE)
    expected = tiny.rows(tmp_path / "during/eval.jsonl")
    assert expected[1]["length_mean"] != expected[3]["length_mean"]
    with RunFolder(tmp_path / "after", evaluated(**changes)):  # as if it were still training
        assert evaluate.evaluate(evaluated(**changes), tmp_path / "after", devices=ONE) == expected[2:]
    alone = evaluated(**changes, task__eval=f"{tmp_path}/second.jsonl")
    assert evaluate.evaluate(alone, tmp_path / "model", devices=jax.devices()[: 1 + rank // 2]) == [expected[1]]


def test_the_command(evaluated, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loop.train(evaluated(steps=1, eval__every=0), "run", devices=ONE)
    for flags, message in (
        ([], "eval needs --workdir"),
        (["--workdir=run", "--step=4"], "no complete checkpoint of step 4"),
        (["--workdir=run", "--config.model.lora_rank=2"], "is of another model"),
        (["--workdir=run", "--config.task.eval="], "task.eval is not set"),
        (["--workdir=run", "--config.eval.max_new_tokens=5000"], "the model's context is 4096"),
        (["--workdir=nowhere"], "is not the folder of a run"),
    ):
        with pytest.raises(SystemExit, match=message):
            cli.main(["eval", *flags])
    for _ in range(2):
        cli.main(["eval", "--workdir=run", "--config.eval.samples=6"])
    first, second = tiny.rows(tmp_path / "run/eval.jsonl")
    (line,) = {line for line in capsys.readouterr().out.splitlines() if line.startswith("pass@6")}
    values = [100 * row["pass_at"]["6"] for row in (first, second)]
    assert line.split()[1:] == [f"{value:.1f}" for value in (*values, np.mean(values))]


@pytest.mark.slow
def test_weights_and_biases_gets_one_run_across_launches(settings, tmp_path, monkeypatch):
    opened, logged = [], []
    run = types.SimpleNamespace(
        log=logged.append, finish=lambda: logged.append("end"), define_metric=lambda *_, **__: 0
    )
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match="wandb is not installed"):
        loop.train(settings(log__wandb_project="p"), tmp_path / "run", devices=ONE)
    fake = types.SimpleNamespace(init=lambda **how: (opened.append(how), run)[1], __spec__="present")
    monkeypatch.setitem(sys.modules, "wandb", fake)
    for steps in (1, 2):
        metrics = loop.train(settings(steps=steps, log__wandb_project="p"), tmp_path / "run", devices=ONE)
    assert opened[0]["id"] == opened[1]["id"] and opened[1]["config"]["steps"] == 2 and logged[1::2] == ["end"] * 2
    assert [(row["step"], row["train/loss"]) for row in logged[::2]] == [(row["step"], row["loss"]) for row in metrics]


def test_a_line_that_a_kill_cut_short_stops_nothing_and_another_reward_gets_its_own(evaluated, tmp_path):
    def measure(reward):
        config = evaluated(task__eval=f"{tmp_path}/first.jsonl", reward=reward)
        return evaluate.evaluate(config, tmp_path / "alone", devices=ONE)[0]["avg"]

    assert measure("always") == 1
    with (tmp_path / "alone/eval.jsonl").open("a") as file:
        file.write('{"step": 0, "sou')
    assert measure("never") == 0 and len(tiny.rows(tmp_path / "alone/eval.jsonl")) == 2


def test_two_processes_that_record_at_once_both_keep_their_line(tmp_path, monkeypatch):
    """The first is held between reading the file and writing it."""
    run, has_read, read = storage.path(tmp_path), threading.Event(), samples.read_rows

    def slowly(file):
        rows = read(file)
        if not has_read.is_set():
            has_read.set()
            time.sleep(0.5)
        return rows

    monkeypatch.setattr(samples, "read_rows", slowly)
    first = threading.Thread(target=samples.Store(run).record, args=[[{"step": 1, "file": "eval/1/a.jsonl"}]])
    first.start()
    assert has_read.wait(60)
    samples.Store(run).record([{"step": 2, "file": "eval/2/a.jsonl"}])
    first.join()
    assert [row["step"] for row in tiny.rows(tmp_path / "eval.jsonl")] == [1, 2]
