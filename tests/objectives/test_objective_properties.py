"""What must hold for every objective."""

import functools

import chex
import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st

from ripo_jax import objectives

SHAPE = (3, 4, 5)
SEEDS = st.integers(0, 2**31)
VARIANTS = {
    "clip_cov": objectives.make("clip_cov", rate=1),  # so that it draws every candidate, and nothing is left to chance
    "disco graded": objectives.make("disco", graded=True),
    "disco radius": objectives.make("disco", radius=0.1, kl="k3", beta=1),
    "disco clipped": objectives.make("disco", score="clipped_ratio", kl_reg=0.1),
    "ripo equation": objectives.make("ripo", floor=None, ceiling=None, dual_clip=None, beta_low=0.5, beta_high=1),
}
pytestmark = pytest.mark.parametrize("name", sorted({*objectives.NAMES, *VARIANTS}))


@functools.cache
def evaluate(name):
    objective = VARIANTS.get(name) or objectives.make(name)
    return jax.jit(jax.value_and_grad(lambda logp, batch: objective(logp, batch)[0]))


def random_batch(seed):
    rng = np.random.default_rng(seed)
    old, noise = -rng.exponential(2, SHAPE).astype("f"), 0.3 * rng.normal(size=(2, *SHAPE)).astype("f")
    mask = (rng.random(SHAPE) < 0.7) | (np.arange(5) == 2)
    return old + noise[0], objectives.Batch(
        old,
        mask,
        rng.integers(2, size=SHAPE[:2]).astype("f"),
        ref_logp=old + noise[1],
        entropy=-old,
        values=noise[1],
        max_len=6,
    )


@hypothesis.given(seed=SEEDS, junk=st.sampled_from([np.nan, -np.inf, np.inf, 7.0]))
def test_padding_with_tokens_answers_and_groups_changes_nothing(name, seed, junk):
    logp, batch = random_batch(seed)
    loss, grad = evaluate(name)(logp, batch)

    def pad(x, value=junk):
        return np.pad(np.where(batch.mask, x, value) if x.ndim == 3 else x, 1, constant_values=value)

    padded = evaluate(name)(pad(logp), jax.tree.map(pad, batch).replace(mask=pad(batch.mask, False)))
    chex.assert_trees_all_close(padded, (loss, np.pad(grad, 1)), rtol=1e-4, atol=1e-6)


def test_with_everything_masked_the_loss_is_zero(name):
    logp, batch = random_batch(0)
    loss, grad = evaluate(name)(logp, batch.replace(mask=np.zeros(SHAPE, bool)))
    assert loss == 0 and not grad.any()


@hypothesis.given(seed=SEEDS, groups=st.permutations(range(3)), answers=st.permutations(range(4)))
def test_the_order_of_groups_and_answers_changes_nothing(name, seed, groups, answers):
    logp, batch = random_batch(seed)
    loss, grad = evaluate(name)(logp, batch)
    *shuffled, grad = jax.tree.map(lambda x: np.asarray(x)[groups][:, answers], (logp, batch, grad))
    chex.assert_trees_all_close(evaluate(name)(*shuffled), (loss, grad), rtol=1e-4, atol=1e-6)


@hypothesis.given(seed=SEEDS)
def test_extreme_log_probs_give_a_finite_loss_and_gradient(name, seed):
    logp, old, ref = np.random.default_rng(seed).choice(np.array([0, -1e-8, -1, -30, -100, -1e4], "f"), (3, *SHAPE))
    chex.assert_tree_all_finite(evaluate(name)(logp, random_batch(seed)[1].replace(old_logp=old, ref_logp=ref)))
