"""What a report pools, tabulates and plots, before anything is drawn."""

import folders
import numpy as np
import pytest
from folders import evaluation, group, steps
from numpy.testing import assert_allclose

from ripo_jax.evaluation import tables
from ripo_jax.reporting import answers, benchmarks, evaluation_plots, experiments, runs, training_plots


@pytest.fixture
def pools(tmp_path):
    """Each keyword is a run's name and what its folder holds."""

    def make(**given):
        return experiments.pool(runs.load([folders.write(tmp_path / name, **own) for name, own in given.items()]))

    return make


def table(pools):
    return benchmarks.table(benchmarks.evaluated(pools))


def named(plots, name):
    return {plot.name: plot for plot in plots}[name]


def test_only_runs_that_differ_in_seed_and_in_how_they_were_carried_out_are_pooled(pools):
    found = pools(
        a={},
        b={"seed": 1, "steps": 9},
        again={"seed": 1},
        data={"seed": 2, "facts": {"data_fingerprint": "other"}},
        tau1={"objective": {"name": "disco", "tau": 1}},
        tau5={"objective": {"name": "disco", "tau": 5}, "seed": 1},
        hub={"seed": 3, "metrics": None},
    )
    assert {each.label: [run.name for run in each.runs] for each in found} == {
        "ripo (a)": ["a", "b"],
        "ripo (again)": ["again"],
        "ripo (data)": ["data"],
        "disco tau=1": ["tau1"],
        "disco tau=5": ["tau5"],
        "base": ["hub"],
    }


def test_runs_are_named_by_enough_of_their_paths_and_count_once(tmp_path):
    paths = [folders.write(tmp_path / name / "seed0") for name in ("x", "y")]
    assert [run.name for run in runs.load([*paths, f"{paths[0]}/"])] == ["x/seed0", "y/seed0"]


def test_a_curve_is_the_mean_and_range_of_the_seeds_that_have_each_step(pools):
    found = pools(
        a={"metrics": steps(reward=[0.1, 0.2, None, 0.8], entropy=[None] * 4, kl=[0] * 4)},
        b={"metrics": steps(reward=[0.3, 0.8]), "seed": 1},
        c={"metrics": steps(reward=[0.8, 0.2]), "seed": 2},
    )
    (plot,) = training_plots.curves(found)
    (line,) = plot.lines
    assert_allclose([line.x, line.mean], [[1, 2, 3, 4], [0.4, 0.4, np.nan, 0.8]])
    assert_allclose([line.low, line.high], [[0.1, 0.2, np.nan, 0.8], [0.8, 0.8, np.nan, 0.8]])
    assert line.whole.tolist() == [True, True, False, False]


def test_a_long_curve_is_averaged_in_windows(pools):
    count = 3 * training_plots.MOST_POINTS
    (line,) = training_plots.curves(pools(a={"metrics": steps(reward=[s**2 for s in range(1, count + 1)])}))[0].lines
    assert_allclose(line.x, np.arange(2, count, 3))
    assert_allclose(line.mean, line.x**2 + 2 / 3)  # the mean of (x − 1)², x² and (x + 1)²


def test_clipping_weighs_each_step_by_its_tokens_of_that_probability(pools):
    metrics = steps(
        tokens_by_decade=[[0.9, 0.1, 0], [0.7, 0.3, 0]], clipped_high_by_decade=[[0, 0.5, None], [0.16, 0.1, None]]
    )
    (line,) = named(training_plots.diagnostics(pools(a={"metrics": metrics})), "clipped_high").lines
    assert_allclose(line.mean, [0.7 * 0.16 / 1.6, (0.1 * 0.5 + 0.3 * 0.1) / 0.4, np.nan])


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        ([[0, 1, 0, 0], [0, 0.25, 0.75, 0]], [0, 1, 1, 0]),  # even within each step, though the difficulty drifts
        ([[0, 1, 0, 0], [0, 0.5, 0.5, 0]], [0, 1.5 / 1.25, 0.5 / 0.75, 0]),
    ],
)
def test_weight_by_difficulty_is_relative_to_even_weights_for_mixed_groups(pools, weights, expected):
    groups = [[0.9, 0.1, 0, 0], [0, 0.2, 0.6, 0.2], [0, 0, 0, 1]]
    metrics = steps(groups_by_success=groups, weight_by_success=[*weights, [None] * 4])
    (line,) = named(training_plots.diagnostics(pools(a={"metrics": metrics})), "weight").lines
    assert_allclose([line.x, line.mean], [[0, 1 / 3, 2 / 3, 1], expected])


def test_the_time_of_no_phase_is_shown_too_and_compiling_is_not(pools):
    apart = steps(seconds=[110, 20], seconds_rollout=[6, 16], seconds_compiling=[100, 0])
    together = steps(seconds=[110, 20], seconds_rollout=[106, 17])
    (bars,) = training_plots.time(pools(a={"metrics": apart}, b={"metrics": together}))
    assert bars.parts == {"rollout": [11, 17], "other": [4, 3]} and "compiled for 100 s" in bars.caption


def test_each_seed_brings_its_own_best_checkpoint_by_the_mean_of_the_benchmarks(pools):
    def lines(*pairs):
        return [
            evaluation(10 * i, [score] * size, source)
            for i, pair in enumerate(pairs)
            for source, size, score in zip(("small", "large"), (2, 50), pair, strict=True)
        ]

    result = table(
        pools(
            a={"evaluations": lines((0.1, 0.1), (0.9, 0.3), (0.2, 0.6))},
            b={"evaluations": lines((0.1, 0.3), (0.1, 0.1), (0.5, 0.5)), "seed": 1},
        )
    )
    assert result.columns == ["small", "large", "Mean"] and not result.notes
    rows = [(row.checkpoint.kind, row.checkpoint.steps) for row in result.results]
    assert rows == [("before", [0, 0]), ("best", [10, 20]), ("last", [20, 20])]
    values = [[cell.value for cell in row.cells] for row in result.results]
    assert_allclose(values, [[0.1, 0.2, 0.15], [0.7, 0.4, 0.55], [0.35, 0.55, 0.45]])


def test_a_difference_is_paired_by_problem(pools):
    rng = np.random.default_rng(0)
    base = rng.uniform(0, 0.8, 400)
    gain = rng.uniform(0, 0.2, 400)
    result = table(
        pools(
            a={"evaluations": [evaluation(0, base.tolist())], "metrics": None},
            b={"evaluations": [evaluation(5, (base + gain).tolist())]},
        )
    )
    for entry, values in ((result.results[0], base), (result.differences[-1], gain)):
        half = 1.96 * values.std() / 400**0.5
        assert_allclose(entry.cells[0], values.mean() + np.array([0, -half, half]), atol=0.1 * half)


def test_runs_that_were_evaluated_differently_are_neither_pooled_nor_compared_in_silence(pools):
    first = [evaluation(5, [0, 1], source) for source in ("aime", "amc", "extra")]
    second = [evaluation(5, [1, 1], source, mark, temperature=0.6) for source, mark in (("aime", "x"), ("amc", "same"))]
    result = table(pools(a={"evaluations": first}, b={"evaluations": second, "seed": 1}))
    assert result.columns == ["aime", "amc", "extra", "Mean"]
    assert [cell and cell.value for cell in result.results[-1].cells] == [1, 1, None, 1]
    assert [cell and cell.value for cell in result.differences[-1].cells] == [None, 0.5, None, None]
    settings, problems, mean, seeds = result.notes
    assert seeds.endswith("until each has 3 seeds.")
    assert "ripo (seed 0): temperature=1.0; ripo (seed 1): temperature=0.6" in settings
    assert "problems of aime differ" in problems and mean.endswith("aime, amc.")


def test_an_unfinished_seed_is_pointed_out(pools):
    ahead = [evaluation(step, [0, 1]) for step in (0, 5)]
    behind = [evaluation(0, [0, 1])]
    result = table(pools(a={"evaluations": ahead}, b={"evaluations": behind, "seed": 1}))
    assert result.notes == ["The seeds of ripo were last evaluated at different steps."]


@pytest.mark.parametrize(("scores", "text"), [([0, 1], "50.0"), ([-1, 1], "0.000"), ([0.1, 1], "0.550")])
def test_only_shares_are_shown_in_percent(pools, scores, text):
    result = table(pools(a={"evaluations": [evaluation(0, scores, pass_at={"1": 0.5})]}))
    assert result.number(result.results[0].cells[0].value) == text


def test_pass_at_k_takes_the_most_samples_while_the_table_keeps_its_settings(pools):
    lines = [evaluation(step, [step / 10], pass_at={"1": step / 10, "4": 0.7}) for step in (0, 3, 6)]
    lines.append(evaluation(3, [0.25], pass_at={"1": 0.25, "16": 0.9, "2": 0.4}, samples=16, temperature=0.6))
    found = pools(a={"evaluations": lines})
    (plot,) = evaluation_plots.pass_at_k(found)
    trained, before = plot.lines
    assert_allclose([trained.x, trained.mean], [[1, 2, 16], [0.25, 0.4, 0.9]])
    assert [high for _, high in trained.whiskers] == [0.25, 0.4, 0.9]
    assert before.dotted and before.mean.tolist() == [0, 0.7]
    assert plot.caption == "Step 3, 16 samples: ripo. The lines differ in temperature (0.6, 1.0)."
    (curve,) = evaluation_plots.curves(benchmarks.evaluated(found), table(found))
    assert curve.lines[0].mean.tolist() == [0, 0.3, 0.6]


def test_a_large_group_keeps_its_rare_right_answer_and_a_long_answer_its_ends(pools):
    text = "start" + "." * answers.LONGEST_TEXT + "end"
    rows = group(0, [0.4] * 63 + [0.9], text)
    (found,) = pools(a={"rollouts": {1: rows}, "objective": {"name": "disco", "threshold": 0.5}})
    (shown,) = answers.sample(found.runs).groups
    assert (shown.right, shown.size) == (1, 64)
    assert [answer.right for answer in shown.answers] == [True] + [False] * (answers.MOST_ANSWERS - 1)
    start, left_out, end = shown.answers[0].text
    assert start.startswith("start") and end.endswith("end") and len(start) + left_out + len(end) == len(text)
    assert left_out > 0


def test_a_groups_preview_skips_the_chat_template(pools):
    rows = [row for i in range(2) for row in group(i, [1], prompt=f"<system>Be brief.\n<user>Compute {i} + 1.")]
    (found,) = pools(a={"rollouts": {1: rows}})
    assert [each.preview for each in answers.sample(found.runs).groups] == ["Compute 0 + 1.", "Compute 1 + 1."]


def test_a_one_off_on_many_benchmarks_displaces_neither_the_curve_nor_its_best_step():
    curve = [evaluation(step, [score]) for step, score in enumerate((0, 0.9, 0.2, 0.1))]
    others = [evaluation(step, [0.5], source=name) for step in (2, 3) for name in "abcdef"]
    record = {"eval_settings": curve[0]["settings"], "eval_fingerprints": {"aime": "same"}}
    assert list(tables.by_step(curve + others[6:])) == [0, 1, 2, 3] and 1 in tables.best_steps(curve + others, record)


@pytest.mark.parametrize(("weights", "count"), [("same", 1), ("other", 2)])
def test_seeds_are_pooled_by_their_model_and_not_by_its_path(weights, count, pools):
    moved = {"seed": 1, "model": {"path": "copy"}, "facts": {"model_contents": {"weights": weights}}}
    assert len(pools(a={"facts": {"model_contents": {"weights": "same"}}}, b=moved)) == count


@pytest.mark.parametrize("key", ["reward_parts", "reward_by_source"])
def test_each_part_and_each_source_has_a_curve(pools, key):
    found = pools(a={"metrics": steps(**{key: [{"a/b": 0.25, "c": 1}, {"c": 2}, {"a/b": 0.75, "c": None}]})})
    first, second = training_plots.curves(found)
    assert (first.name, first.title.split()[-1]) == (f"{key}_1_a_b", "a/b")
    assert_allclose([first.lines[0].mean, second.lines[0].mean], [[0.25, np.nan, 0.75], [1, 2, np.nan]])
