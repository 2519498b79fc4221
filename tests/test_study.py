"""The study's plan and statistics, on made-up results; and that its page shows the real ones."""

import collections
import json
import math
import re

import needs
import numpy as np
import pytest
import scipy.stats
import tiny

from ripo_jax import config_files, objectives, storage
from ripo_jax.storage import hub
from study import __main__ as command
from study import claims, effects, page, plan, results


@pytest.fixture(autouse=True)
def in_the_checkout(monkeypatch):
    monkeypatch.chdir(needs.ROOT)


@pytest.fixture(autouse=True, scope="module")
def configs_loaded_once():
    """The plan asks for the same configs over and over. An own objective's is loaded anew, as its file may change."""
    load = config_files.load
    loaded = {}

    def remembering(spec, overrides):
        if overrides["objective.name"] not in objectives.NAMES:
            return load(spec, overrides)
        key = (spec, *overrides.items())
        if key not in loaded:
            loaded[key] = load(spec, overrides)
        return loaded[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(config_files, "load", remembering)
        yield


def made_up(trial, accuracy):
    return {
        **{"key": trial.key, **trial._asdict(), "spike": 2.0, "entropy": [0.5, 0.45, 0.4, 0.3]},
        "failed": accuracy is None,
        "pass_at": {"1": [accuracy] * 4, "64": [0.9] * 4},
        "accuracy": {"0": 0.2, "15": accuracy},
    }


def played(methods, score):
    known = {}
    for trial in plan.trials(methods, known):
        known[trial.key] = made_up(trial, score(trial))
    return list(known.values())


@pytest.mark.parametrize(
    ("method", "peak", "rates", "best"),
    [
        ("grpo", 1, [3e-4, 1.5e-4, 6e-4, 1.2e-3, 2.4e-3], 2.4e-3),
        ("grpo", 8e-5, [3e-4, 1.5e-4, 7.5e-5, 3.75e-5, 1.06e-4], 7.5e-5),
        ("grpo", 4e-6, [3e-4, 7.5e-5, 1.87e-5, 3.74e-5, 9.35e-6], 9.35e-6),
        ("grpo", 4e-4, [3e-4, 1.5e-4, 6e-4, 4.24e-4, 3.57e-4], 4.24e-4),
        ("ripo kl", 1, [3e-4, 1.5e-4, 6e-4, 1.2e-3, 2.4e-3], 2.4e-3),
        ("disco", 1, [3e-4, 3e-4, 3e-4, 1.5e-4, 6e-4], 6e-4),
    ],
)
def test_tuning_climbs_towards_the_best_rate_and_delta(method, peak, rates, best):
    def score(trial):
        wrong_delta = trial.settings.get("objective.delta", "0.001") != "0.001"
        rate = float(trial.settings["train.learning_rate"])
        return 0 if rate > 10 * peak else 0.5 - (abs(math.log(rate / peak)) + wrong_delta) / 100

    rows = [row for row in played([method], score) if row["method"] == method]
    assert [float(row["settings"]["train.learning_rate"]) for row in rows] == [*rates, *[best] * 5]
    assert rows[-1]["settings"].get("objective.delta") == ("0.001" if method == "disco" else None)


def test_tuning_returns_to_a_rate_that_it_passed_over():
    def score(trial):
        rate = float(trial.settings["train.learning_rate"])
        return 0 if rate > 2e-4 else 0.3 + rate

    rates = [float(row["settings"]["train.learning_rate"]) for row in played(["grpo"], score)]
    assert rates[:3] == [3e-4, 7.5e-5, 1.5e-4] and rates[-1] == 1.5e-4


def test_a_run_that_breaks_down_loses_the_tuning_or_is_named():
    def score(trial):
        rate = float(trial.settings["train.learning_rate"])
        return None if rate > 3e-4 or (trial.method, trial.seed) == ("gspo", 3) else 0.3 + rate

    rows = played(["grpo", "gspo"], score)
    table = page.tables(rows)["methods"]
    assert "| `grpo` | 0.0003 |" in table and "| `gspo`" not in table and table.endswith("some seed: `gspo`.")


def test_only_the_present_version_of_an_own_objective_is_shown(tmp_path):
    own = tmp_path / "mine.py"
    known = {}
    sources = {accuracy: f"def f(logp, batch):\n    return logp.sum() * {accuracy}" for accuracy in (0.3, 0.1)}
    for accuracy, source in sources.items():
        own.write_text(source)
        known |= {row["key"]: row for row in played([f"{own}:f"], lambda _, x=accuracy: x)}
    for accuracy, source in sources.items():
        own.write_text(source)
        assert [results.accuracy(row) for row in plan.current(known)] == pytest.approx([accuracy] * 10)
    own.write_text(source.replace("def f", "def renamed"))
    assert plan.current(known) == []


def test_the_stored_model_is_the_one_that_the_results_began_from():
    assert hub.ModelFiles(plan.MODEL).stamp().startswith("91f43143")


def test_the_measures():
    run = {"pass_at": {"1": [0.8, 0.4, 0.2, 0.0], "64": [1, 1, 0.6, 0.2]}, "entropy": [0.5, 9, 0.4, 0.3, 0.2]}
    run["accuracy"] = {"0": 0.2, "5": 0.4, "10": 0.37}
    expected = {"points": 35, "points_at_64": 70, "easy": 60, "hard": 10, "gain": 17, "fall": 3, "entropy_kept": 60}
    assert {name: getattr(effects, name)(run) for name in expected} == pytest.approx(expected)


def test_every_method_gets_the_same_budget_away_from_what_is_reported():
    rows = played(plan.METHODS, lambda trial: 0.3)
    tuning = [row for row in rows if row["stage"] == "tuning"]
    assert collections.Counter(row["method"] for row in tuning) == dict.fromkeys(plan.METHODS, 5)
    assert set(objectives.NAMES) < set(plan.METHODS) and not {row["seed"] for row in tuning} & set(plan.SEEDS)
    assert plan.Trial("tuning", "grpo", 100, plan.METHODS["grpo"]).job.config.task.eval == "countdown_tune"
    table = page.complete(rows, "reported", plan.SEEDS)
    named = {name for tests in claims.CLAIMS.values() for test in tests for name in (test.method, test.less) if name}
    assert len(table) == 25 + 7 + 1 + 1 + 3 + 2 and named <= set(table)


def test_an_effect_is_a_paired_t_interval():
    ours, theirs = np.random.default_rng(0).uniform(0.2, 0.4, (2, 5))
    table = {name: {i: {"pass_at": {"1": [x]}} for i, x in enumerate(xs)} for name, xs in (("a", ours), ("b", theirs))}
    expected = scipy.stats.ttest_rel(100 * ours, 100 * theirs).confidence_interval()
    assert effects.effect(table, effects.points, "a", "b")[1:3] == pytest.approx(tuple(expected))
    relative = effects.effect(table, effects.points, "a", "b", relative=True)
    assert relative.mean == pytest.approx(np.mean(100 * (ours - theirs) / ours.mean()))


@pytest.mark.parametrize("name", ["points", "points_at_64", "reach", "hard", "hard_less_easy"])
def test_a_difference_covers_the_problems_where_runs_have_scores_for_them(name):
    """All seeds agree, so the interval is that of a mean of four levels' means, by Welch and Satterthwaite."""
    measure = getattr(effects, name)
    rng = np.random.default_rng(0)
    ours, theirs = rng.integers(0, 65, (2, 4, 10)) * rng.integers(0, 2, (2, 4, 10))

    def run(right):
        return {"pass_at": {"1": right.mean(1) / 64, "64": (right > 0).mean(1)}, "right": right.tolist()}

    def alone(right, level, problem):
        kept = np.zeros((4, 1), int)
        kept[level] = right[level, problem]
        return measure(run(kept))

    parts = np.array([[alone(ours, i, j) - alone(theirs, i, j) for j in range(10)] for i in range(4)])
    variances = parts.var(axis=1, ddof=1) / 10
    half = scipy.stats.t.ppf(0.975, 9 * variances.sum() ** 2 / (variances**2).sum()) * variances.sum() ** 0.5
    table = {"a": {seed: run(ours) for seed in range(3)}, "b": {seed: run(theirs) for seed in range(3)}}
    found = effects.effect(table, measure, "a", "b")
    assert found[:3] == pytest.approx(parts.mean(axis=1).sum() + np.array([0, -half, half]))
    del table["b"][1]["right"]
    assert "†" not in str(found) and str(effects.effect(table, measure, "a", "b")).endswith("†")


@pytest.mark.parametrize(
    ("bounds", "verdict"),
    [
        ({"above": 0}, "supported"),
        ({"above": 2}, "inconclusive"),
        ({"above": 4}, "contradicted"),
        ({"below": 0}, "contradicted"),
        ({"above": 0, "below": 4}, "supported"),
        ({"above": 0, "below": 2.5}, "inconclusive"),
    ],
)
def test_verdicts(bounds, verdict):
    assert effects.verdict(effects.Effect(2, 1, 3), **bounds) == verdict


@pytest.mark.parametrize(
    ("leads", "verdict"), [({}, "supported"), ({"ppo dapo": 0}, "inconclusive"), ({"ppo": -1}, "contradicted")]
)
def test_a_claim_holds_only_if_all_its_parts_do(leads, verdict):
    def score(trial):
        return 0.3 if trial.method == "ppo ripo" else 0.3 - leads.get(trial.method, 1) / 10 + (trial.seed - 2) / 1000

    lines = page.tables(played(["ppo"], score))["claims"].splitlines()
    assert [line.split(" | ")[-1] for line in lines[5:7]] == ["runs are missing |", f"**{verdict}** |"]


def test_a_summary_of_a_run(tmp_path):
    metrics = [
        {"entropy": 1 / n, "kl": n, "skipped_updates": n // 2, "updates": [{"grad_norm": 0}, {"grad_norm": n}]}
        for n in (1, 2, 8)
    ]
    decades = {"tokens_by_decade": [0.9, 0.1, 0], "clipped_low_by_decade": [0, 0.5, None]}
    metrics = [row | decades | {"clipped_high_by_decade": [0.1, 0.1, None]} for row in metrics]
    evaluations = [
        {"step": step, "samples": samples, "pass_at": {"1": x, str(samples): 2 * x}, "avg": x, "scores": [0.25, x]}
        for step, samples, scores in ((0, 4, (0.1, 0.2)), (3, 4, (0.3, 0.4)), (3, 64, (0.35, 0.45)))
        for x in scores
    ]
    for name, rows in (("metrics", metrics), ("eval", evaluations)):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert results.summary(storage.path(tmp_path), curves=True) == {
        **{"steps": 3, "pass_at": {"1": [0.35, 0.45], "64": [0.7, 0.9]}, "accuracy": {"0": 0.15, "3": 0.35}},
        **{
            "entropy": [1, 0.5, 0.125],
            "right": [[16, 22], [16, 29]],
            "spike": 4,
            "skipped_updates": 5,
            "kl": 3.667,
            "clipped_low": 0.05,
            "clipped_high": 0.1,
        },
    }


def test_the_results_are_those_of_the_plan_and_the_page_shows_them():
    known = results.read(needs.ROOT / "study/results.jsonl")
    methods = [name for name in plan.METHODS if name not in ("sapo", "rloo")]  # not run yet
    planned = {trial.key: trial for trial in (*plan.trials(methods, known), *plan.real_trials())}
    assert {key for key, row in known.items() if ":" not in row["method"]} == set(planned)
    assert all(known[key].get("failed") or known[key]["steps"] == one.job.config.steps for key, one in planned.items())
    text = (needs.ROOT / "docs/study.md").read_text()
    assert page.filled(text, page.tables(plan.current(known))) == text


def test_the_setting_leaves_room_to_learn_and_grpo_uses_it():
    rows = results.read(needs.ROOT / "study/results.jsonl").values()
    runs = page.complete(list(rows), "reported", plan.SEEDS)["grpo"].values()
    assert all(0.1 < run["accuracy"]["0"] < 0.3 for run in runs)
    assert all(effects.gain(run) >= 10 and effects.entropy_kept(run) < 90 for run in runs)


@pytest.mark.slow
def test_an_own_objective_joins_with_one_argument(model_dir, tmp_path, monkeypatch):
    """On a tiny config, with the least budget and seeds."""
    base = tiny.run_config(model_dir, tmp_path, steps=1, task__eval=str(tmp_path / "problems.jsonl"))
    small = {key: str(value) for key, value in base.flat().items() if not key.startswith("objective.")}
    load = config_files.load
    monkeypatch.setattr(config_files, "load", lambda _, own: load("study", small | own))
    least = {"BUDGET": 1, "SEEDS": range(2), "_TUNING": {"eval.every": "0"}, "MODEL": str(model_dir)}
    for name, value in least.items():
        monkeypatch.setattr(plan, name, value)
    (own := tmp_path / "mine.py").write_text(
        "def mine(logp, batch):\n    return -(batch.rewards[..., None] * logp).mean()"
    )
    file = tmp_path / "results.jsonl"
    shown = tmp_path / "page.md"
    argv = [f"--objectives={own}:mine", f"--results={file}", f"--page={shown}", f"--workdir={tmp_path / 'runs'}"]
    command.main(argv)
    assert [(row["stage"], row["seed"]) for row in tiny.rows(file)] == [
        ("tuning", 100),
        ("reported", 0),
        ("reported", 1),
    ]
    assert re.search(r"mine.py:mine` \| 0.001 \| \d", shown.read_text())
    assert "mine.py:mine" in (tmp_path / "page/objectives.svg").read_text()

    monkeypatch.setattr(command.sweep, "run", lambda *_: pytest.fail("it ran"))
    command.main(argv)
    own.write_text(own.read_text() + " * 2")
    with pytest.raises(pytest.fail.Exception, match="it ran"):
        command.main(argv)
