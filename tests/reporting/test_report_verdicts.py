"""Which differences a report shades, and how often it does so by chance."""

import csv
import re

import folders
import numpy as np
import pytest
from folders import evaluation

from ripo_jax.reporting import benchmarks, estimates, report

# Problems, samples of each, and the deviations in logits: of a seed, and of a method's knack for a problem.
WORLDS = {
    "alike seeds": (200, 4, 0, 0),
    "unlike seeds": (200, 4, 0.3, 0),
    "few problems": (30, 8, 0.3, 0),
    "frequent ties": (30, 1, 0, 0),
    "other strengths": (200, 4, 0.1, 0.7),
}


def simulated(rng, difficulty, seeds, world, lead=0.0):
    problems, samples, of_seed, of_method = world
    logits = difficulty + lead + rng.normal(0, of_method, problems) + rng.normal(0, of_seed, (len(seeds), 1))
    logits = logits + rng.normal(0, 0.5, logits.shape)  # each run has its own luck with each problem
    scores = rng.binomial(samples, 1 / (1 + np.exp(-logits))) / samples
    group = estimates.Evaluated(0, "", {}, {"set": "same"}, {})
    return estimates.Highlight(group, "last", list(seeds), [1] * len(seeds), [{"set": {"scores": x}} for x in scores])


def shaded(comparisons, world, first, second, lead=0.0):
    rng = np.random.default_rng(0)
    verdicts = []
    for _ in range(comparisons):
        difficulty = rng.normal(-1, 2, world[0])
        a, b = simulated(rng, difficulty, first, world, lead), simulated(rng, difficulty, second, world)
        verdicts.append(benchmarks.Entry(a, b, []).verdict(estimates.difference(a, b, ["set"])))
    return [verdict for verdict in verdicts if verdict]


@pytest.mark.parametrize("world", WORLDS)
@pytest.mark.parametrize(("first", "second"), [(range(3), range(3)), (range(5), range(5)), (range(3), range(3, 8))])
def test_about_one_in_twenty_comparisons_of_equals_is_shaded(world, first, second):
    """5% of 1,000 is 50, with a deviation of 7. The interval may err on the wide side."""
    count = len(shaded(1000, WORLDS[world], first, second))
    print(world, len(first), len(second), count)
    assert 20 <= count <= 70


def test_a_real_lead_is_found():
    assert shaded(50, WORLDS["unlike seeds"], range(5), range(5), lead=1.5) == ["up"] * 50


@pytest.fixture
def reported(tmp_path):
    """Takes each method's leads, by seed, over a shared start. Returns the CSV's rows and the page's shades."""

    def make(**leads):
        start = np.linspace(0.1, 0.5, 50)
        runs = []
        for name, by_seed in leads.items():
            for seed, lead in by_seed.items():
                lines = [evaluation(0, start.tolist()), evaluation(5, (start + lead).tolist())]
                runs.append(folders.write(tmp_path / f"{name}{seed}", seed, (), lines, objective={"name": name}))
        report.write(runs, tmp_path / "page.html", tmp_path)
        rows = csv.DictReader((tmp_path / "differences.csv").read_text().splitlines())
        shades = re.findall(r'<td class="number\s+(up|down)">', (tmp_path / "page.html").read_text())
        return list(rows), shades

    return make


def test_two_seeds_give_no_verdict_however_clear_the_lead(reported):
    (*gains, _, last), shades = reported(grpo={0: 0.1, 1: 0.1}, ripo={0: 0.3, 1: 0.3})
    assert not shades and [row["interval_over"] for row in gains] == ["problems"] * 2
    assert float(last["aime"]) == pytest.approx(0.2)
    assert last["aime low"] == last["aime high"] == last["interval_over"] == ""


def test_a_lead_on_every_problem_is_no_win_if_the_seeds_disagree(reported):
    (*_, last), shades = reported(grpo={0: 0.2, 1: 0.21, 2: 0.22}, ripo={0: 0.25, 1: 0.19, 2: 0.22})
    assert float(last["aime low"]) < 0 < float(last["aime"]) and last["interval_over"] == "seeds and problems"
    assert shades == ["up", "up"]  # the gains of both over their start


def test_seeds_are_paired_by_number_and_not_by_order(reported):
    (*_, last), _ = reported(grpo={0: 0.1, 1: 0.3, 2: 0.5}, ripo={2: 0.47, 0: 0.08, 1: 0.29})
    half = 4.3027 * 0.01 / 3**0.5  # the differences are −0.02, −0.01 and −0.03
    assert [float(last[f"aime {end}"]) for end in ("low", "high")] == pytest.approx([-0.02 - half, -0.02 + half], 1e-3)


@pytest.mark.parametrize(("baseline_steps", "verdicts"), [((0,), ["", "up"]), ((5,), ["", "up"]), ((5, 9), ["up"] * 2)])
def test_a_best_checkpoint_is_shaded_only_against_the_best_of_as_many(baseline_steps, verdicts):
    def group(steps, lead):
        lines = {step: {"aime": evaluation(step, (np.linspace(0.1, 0.5, 50) + lead).tolist())} for step in steps}
        return estimates.Evaluated(0, "", {}, {"aime": "same"}, dict.fromkeys(range(3), lines))

    best, last = benchmarks.table([group(baseline_steps, 0), group((5, 9), 0.3)]).differences
    assert [entry.verdict(entry.cells[0]) for entry in (best, last)] == verdicts
