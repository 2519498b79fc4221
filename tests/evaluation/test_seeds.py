"""Intervals over seeds and problems, against the textbook's where only one of the two varies."""

import numpy as np
import pytest
import scipy.stats

from ripo_jax.evaluation import seeds


def half(test):
    low, high = test.confidence_interval()
    return pytest.approx((high - low) / 2)


def test_where_only_seeds_vary_it_is_students_or_welchs():
    rng = np.random.default_rng(0)
    a, b, c = rng.normal(size=4), rng.normal(size=4), 3 * rng.normal(size=6)
    first, second, third = ([np.tile(x[:, None], (1, 7))] for x in (a, b, c))
    assert seeds.margin(first) == half(scipy.stats.ttest_1samp(a, 0))
    assert seeds.margin_of_difference(first, second, paired=True) == half(scipy.stats.ttest_rel(a, b))
    assert seeds.margin_of_difference(first, third, paired=False) == half(scipy.stats.ttest_ind(a, c, equal_var=False))


@pytest.mark.parametrize(("count", "paired"), [(3, True), (5, False), (1, False)])
def test_where_only_problems_vary_it_is_paired_by_problem(count, paired):
    a, b = np.random.default_rng(0).normal(size=(2, 12))
    found = seeds.margin_of_difference([np.tile(a, (3, 1))], [np.tile(b, (count, 1))], paired)
    assert found == half(scipy.stats.ttest_rel(a, b))


def test_benchmarks_weigh_alike_whatever_their_sizes():
    rng = np.random.default_rng(0)
    small, large = rng.normal(size=5), rng.normal(size=80)
    found = seeds.margin([np.tile(small, (3, 1)), np.tile(large, (3, 1))])
    assert found == half(scipy.stats.ttest_ind(small / 2, -large / 2, equal_var=False))


def test_noise_counts_once():
    """The seeds' means 3, 4, 5 have variance 1, the problems' 1, 7 have 18, and the residuals' mean square is 2."""
    scores = np.array([[1.0, 5], [0, 8], [2, 8]])
    of_seeds, of_problems = scipy.stats.t.ppf(0.975, [2, 1]) ** 2 * [1 / 3, 18 / 2 - 2 / 6]
    assert seeds.margin([scores]) == pytest.approx((of_seeds + of_problems) ** 0.5)


def test_a_problem_without_a_score_is_left_out_and_one_seeds_gap_is_filled():
    a, b = np.random.default_rng(0).normal(size=(2, 3, 9))
    a[0, 1] = a[1:, 1].mean() + a[0, 2:].mean() - a[1:, 2:].mean()  # Yates's value for a missing plot
    a[:, 0] = np.nan
    expected = seeds.margin_of_difference([a[:, 1:]], [b[:, 1:]], paired=False)
    a[0, 1] = b[:, 0] = np.nan
    assert seeds.margin_of_difference([a], [b], paired=False) == pytest.approx(expected)


def test_one_problem_or_equal_scores_give_a_finite_margin():
    assert seeds.margin([np.array([[0.0], [1], [1]])]) == half(scipy.stats.ttest_1samp([0, 1, 1], 0))
    assert seeds.margin([np.zeros((3, 4))]) == 0


def test_gaps_do_not_make_unlike_seeds_look_alike():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(3, 1)) + rng.normal(size=40) / 10
    gaps = np.arange(40) % 4 == np.arange(3)[:, None]
    assert seeds.margin([np.where(gaps, np.nan, scores)]) == pytest.approx(seeds.margin([scores]))


def test_gaps_are_filled_exactly_where_seeds_share_few_problems():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(3, 1)) + rng.normal(size=60)
    gaps = (np.arange(60) % 3 != np.arange(3)[:, None]) & (np.arange(60) >= 3)
    assert seeds.margin([np.where(gaps, np.nan, scores)]) == pytest.approx(seeds.margin([scores]))


@pytest.mark.parametrize("last", [1, 0.9999])
def test_seeds_that_tie_or_nearly_keep_their_noise(last):
    """Each solves another problem of 30. The residuals' squares sum to 2, over 2 · 29 degrees of freedom."""
    scores = np.eye(3, 30) * [[1], [1], [last]]
    assert seeds.margin([scores]) == pytest.approx((2 / 58 / 90) ** 0.5, rel=1e-3)
