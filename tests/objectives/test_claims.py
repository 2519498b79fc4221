"""The papers' analytic claims, the diagnostics that show them, and this project's own extensions."""

import functools

import chex
import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats

from ripo_jax import objectives
from ripo_jax.objectives import diagnostics

G = 8
EVERY_SUCCESS_RATE = (np.arange(G) < np.arange(G + 1)[:, None]).astype(float)  # group k has k right answers


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64():
        yield


def batch_of(rewards, tokens=3, seed=0):
    old = -np.random.default_rng(seed).exponential(size=(*np.shape(rewards), tokens))
    return objectives.Batch(old, np.ones(old.shape, bool), np.array(rewards, float), max_len=tokens)


@functools.partial(jax.jit, static_argnums=0)
def evaluate(objective, logp, batch):
    """The loss, the metrics and the gradient. Equal objectives share a program."""
    (loss, metrics), grad = jax.value_and_grad(objective, has_aux=True)(logp, batch)
    return loss, metrics, grad


def gradient(objective, batch, logp=None):
    _, _, grad = evaluate(objective, batch.old_logp if logp is None else logp, batch)
    return np.asarray(grad)


def highest_probability(objective, p):
    """How far a right answer's token of probability p can rise before its gradient stops, by scanning."""
    ratios = np.linspace(1, 3, 20_001)
    shape = (1, 2, len(ratios))
    batch = objectives.Batch(np.full(shape, np.log(p)), np.ones(shape), np.array([[1, 0]]))
    return p * ratios[gradient(objective, batch, batch.old_logp + np.log(ratios))[0, 0] != 0].max()


def test_ripo_lets_likely_and_rare_tokens_move_the_same_distance():
    fixed = objectives.make("grpo")
    ripo = objectives.make("ripo", delta_low=0.02, delta_high=0.02)
    assert [highest_probability(fixed, p) for p in (0.8, 0.01)] == pytest.approx([0.96, 0.012], rel=1e-3)
    reached = np.array([highest_probability(ripo, p) for p in (0.8, 0.01)])
    assert reached == pytest.approx([0.92, 0.024], rel=1e-2)  # as the paper rounds them
    p = np.array([0.8, 0.01])
    assert p * (reached / p - 1) ** 2 == pytest.approx([0.02, 0.02], rel=2e-3)


@pytest.mark.parametrize(
    ("name", "weight"),
    [
        ("grpo", lambda p: np.sqrt(p * (1 - p) * (G - 1) / G)),  # the proposition has the population's deviation
        ("dr_grpo", lambda p: p * (1 - p)),
        ("ripo_disco", lambda p: 0.5 + 0 * p),
        ("disco", lambda p: 1 + 0 * p),
    ],
)
def test_on_policy_each_is_disco_b_with_a_weight_by_difficulty(name, weight):
    batch = batch_of(EVERY_SUCCESS_RATE)
    p = EVERY_SUCCESS_RATE.mean(1)
    discriminative = gradient(objectives.make("disco_b", score="ratio"), batch)
    actual = gradient(objectives.make(name, **({"score": "ratio"} if name == "disco" else {})), batch)
    np.testing.assert_allclose(actual, weight(p)[:, None, None] * discriminative, rtol=1e-5)

    part, whole = jax.jit(diagnostics.by_success)(batch.rewards > 0, actual, batch)["weight_by_success"]
    expected = weight(p) * (p % 1 > 0)
    np.testing.assert_allclose(part / whole, expected / expected.sum(), rtol=1e-5)


def test_clipping_and_distance_by_decade():
    p = np.array([0.5, 0.2, 0.05, 1e-9])
    ratios = np.array([[1.3, 1.0, 1.3, 1.0], [1.0, 0.7, 1.0, 0.7]])
    batch = objectives.Batch(np.log(np.tile(p, (1, 2, 1))), np.ones((1, 2, 4), bool), np.array([[1, 0]]))

    def shares(name):
        logp = batch.old_logp + np.log(ratios)
        by_probability = jax.jit(diagnostics.by_probability, static_argnums=0)
        fractions = by_probability(objectives.make(name), logp, batch, np.ones((1, 2), bool))
        return {key.removesuffix("_by_decade"): part / whole for key, (part, whole) in fractions.items()}

    nan = np.nan
    np.testing.assert_allclose(shares("grpo")["tokens"], [0.5, 0.25, 0, 0, 0, 0.25])
    np.testing.assert_allclose(shares("grpo")["clipped_high"], [0.25, 0.5, nan, nan, nan, 0])
    np.testing.assert_allclose(shares("grpo")["clipped_low"], [0.25, 0, nan, nan, nan, 0.5])
    np.testing.assert_allclose(shares("ripo")["clipped_high"], [0, 0, nan, nan, nan, 0])
    np.testing.assert_allclose(
        shares("disco")["distance"], 0.09 * np.array([0.7 / 4, 0.05 / 2, nan, nan, nan, 1e-9 / 2])
    )


@pytest.mark.parametrize("params", [{"tau": 0.5}, {"tau": None}, {"score": "ratio"}])
def test_graded_disco_is_disco_for_two_valued_rewards(params):
    batch = batch_of(3 * EVERY_SUCCESS_RATE - 1)
    logp = batch_of(EVERY_SUCCESS_RATE, seed=1).old_logp
    results = [evaluate(objectives.make("disco", graded=on, **params), logp, batch) for on in (False, True)]
    chex.assert_trees_all_close(*results, rtol=1e-12, atol=1e-15)


def test_graded_disco_follows_its_formula():
    rewards = np.array([0.0, 0.25, 0.25, 1.0, 0.5])
    tau = 0.7
    batch = batch_of([rewards, np.full(5, 0.3)])
    s = np.asarray(batch.old_logp[0]).mean(1)
    gaps = np.maximum(rewards[:, None] - rewards, 0)
    terms = [g.sum() * (s[i] - tau * np.log(g @ np.exp(s / tau) / g.sum())) for i, g in enumerate(gaps) if g.any()]
    loss, _ = jax.jit(objectives.make("disco", graded=True, tau=tau))(batch.old_logp, batch)
    assert loss == pytest.approx(-sum(terms) / gaps.sum() / 2, abs=1e-12)


def test_graded_disco_when_the_best_scored_answer_has_almost_no_weight():
    scores = np.array([-1, -9, -0.1], "f")
    rewards = np.array([1, -5, 0.99999994], "f")
    objective = objectives.make("disco", graded=True, tau=0.1)
    single, double = (
        gradient(objective, objectives.Batch(scores.astype(t).reshape(1, 3, 1), np.ones((1, 3, 1)), rewards[None]))
        for t in "fd"
    )
    np.testing.assert_allclose([single.ravel(), double.ravel()], [[-0.5, 0.5, 0]] * 2, atol=1e-5)


@pytest.mark.parametrize("radius", [0.01, 0.5])
def test_automatic_tau_reaches_the_radius_at_any_scale(radius):
    batch = batch_of(EVERY_SUCCESS_RATE)
    automatic = objectives.make("disco", radius=radius)
    _, metrics, grad = jax.device_get(evaluate(automatic, batch.old_logp, batch))
    weights = [scipy.special.softmax(batch.old_logp[k, k:].mean(-1) / metrics["tau"]) for k in range(1, G)]
    assert np.mean([scipy.stats.entropy(w, np.ones(len(w))) for w in weights[:-1]]) == pytest.approx(radius)
    assert metrics["effective_negatives"] == pytest.approx(np.mean([1 / np.sum(w**2) for w in weights]))
    np.testing.assert_allclose(grad, gradient(objectives.make("disco", tau=float(metrics["tau"])), batch), atol=1e-12)
    np.testing.assert_allclose(grad, gradient(automatic, batch.replace(old_logp=1e-4 * batch.old_logp)), atol=1e-9)


@pytest.mark.parametrize(
    ("params", "rewards", "tau"),
    [
        ({"radius": 5}, EVERY_SUCCESS_RATE, 10),  # beyond log G
        ({"radius": 0.1}, EVERY_SUCCESS_RATE[[0, 7, 8]], 10),  # no mixed group has two negatives
        ({"radius": 0.1, "score": "ratio"}, EVERY_SUCCESS_RATE, 1),
    ],
)
def test_automatic_tau_falls_back_on_the_default(params, rewards, tau):
    batch = batch_of(rewards)
    _, metrics = jax.jit(objectives.make("disco", **params))(batch.old_logp * (1 + 1e-7), batch)
    assert metrics["tau"] == tau


def test_truncated_importance_weights_scale_each_token_s_gradient():
    batch = batch_of([[1, 0]])
    batch = batch.replace(sampler_logp=batch.old_logp - np.log([0.5, 1.5, 9.0]))
    weighted, plain = (gradient(objectives.make("ripo", tis_cap=cap), batch) for cap in (2, None))
    np.testing.assert_allclose(weighted, plain * np.array([0.5, 1.5, 2.0]))


def test_micro_groups_takes_the_token_mean_per_chunk():
    batch = batch_of([[1, 0], [0, 1]])
    batch.mask[1, :, 1:] = False  # six tokens in one group, two in the other
    chunked, whole = (gradient(objectives.make("ripo", micro_groups=n), batch) for n in (1, None))
    np.testing.assert_allclose(chunked, whole * np.array([8 / 12, 8 / 4])[:, None, None])


def test_clip_cov_draws_evenly_among_its_candidates():
    batch = batch_of([[1, 0]], tokens=5)
    batch = batch.replace(old_logp=np.array([[[-1.0] * 5, [-5.0] * 4 + [-3.0]]]))
    objective = objectives.make("clip_cov", rate=0.3)

    def dropped(key):
        return jax.grad(lambda x: objective(x, batch.replace(key=key))[0])(batch.old_logp).ravel() == 0

    draws = np.asarray(jax.jit(jax.vmap(dropped))(jax.random.split(jax.random.key(0), 900)))
    assert set(draws.sum(1)) == {3} and not draws[:, 9].any()
    assert scipy.stats.chisquare(draws[:, :9].sum(0)).pvalue > 0.001
