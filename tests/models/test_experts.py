"""The grouped product and the mixture of experts, against every expert computed for every token."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from test_kernels import normal, with_gradient

from ripo_jax.cluster import sharding
from ripo_jax.models import experts, products, transformer
from ripo_jax.models.architecture import Experts
from ripo_jax.models.kernels import grouped

WAYS = {
    "a CPU's blocks": functools.partial(grouped.in_blocks, grouped.Blocks(rows=4, wave=1)),
    "a GPU's waves": functools.partial(grouped.in_blocks, grouped.Blocks(rows=4, wave=3)),
    "ragged_dot": grouped.ragged,
}


@pytest.mark.parametrize("way", WAYS)
def test_each_row_gets_its_own_group_s_matrix(way):
    inputs, cotangent = (normal(0, 23, 6), normal(1, 5, 7, 6)), normal(2, 23, 7)
    fast = jax.jit(lambda sizes: with_gradient(lambda *both: WAYS[way](*both, sizes), inputs, cotangent))
    for sizes in ([4, 0, 13, 1, 5], [0, 0, 0, 0, 23], [9, 2, 0, 3, 0], [0] * 5):
        group = np.repeat(np.arange(6), [*sizes, 23 - sum(sizes)])  # the sixth stands for none

        def plain(x, matrices, group=group):
            return jnp.einsum("ri,xoi,rx->ro", x, matrices, jax.nn.one_hot(group, 5))

        chex.assert_trees_all_close(fast(np.array(sizes, np.int32)), with_gradient(plain, inputs, cotangent), atol=1e-5)


def test_an_expert_without_a_visit_is_never_read():
    matrices = normal(1, 3, 7, 6)
    matrices[1] = np.nan
    assert np.isfinite(jax.jit(grouped.product)(normal(0, 9, 6), matrices, jnp.array([4, 0, 5]))).all()


def mixed(how, router, matrices, x, replayed):
    routing = experts.route(how, router, x, replayed)

    def widen(product, own, x):
        return jnp.tanh(product(x, own["gate"]))

    return experts.mix(how, widen, lambda product, own, x: product(x, own["down"]), matrices, x, routing)


def plainly_mixed(how, router, matrices, x, replayed):
    probabilities = jax.nn.softmax(x @ router.T)
    own = jnp.argsort(-probabilities)[..., : how.active]
    weights = probabilities * jax.nn.one_hot(jnp.where(replayed < 0, own, replayed), how.count).sum(axis=2)
    weights /= weights.sum(axis=-1, keepdims=True) if how.normalised else 1
    hidden = jnp.tanh(jnp.einsum("bte,xme->btxm", x, matrices["gate"]))
    return jnp.einsum("btxm,xem,btx->bte", hidden, matrices["down"], weights)


@pytest.mark.parametrize(("normalised", "device"), [(True, "cpu"), (False, "NVIDIA H100"), (True, "TPU v6 lite")])
def test_a_replay_fixes_the_experts_and_no_token_is_dropped(normalised, device, monkeypatch):
    """All tokens of one row go to the same two experts. Those of the other choose for themselves."""
    monkeypatch.setattr(products, "_device_kind", lambda: device)
    how = Experts(count=6, active=2, normalised=normalised)
    inputs = (normal(0, 6, 8), {"gate": normal(1, 6, 5, 8), "down": normal(2, 6, 8, 5)}, normal(3, 2, 40, 8))
    replayed = np.stack([np.tile([4, 1], (40, 1)), np.full((40, 2), experts.OWN_CHOICE)])
    fast, slow = (
        with_gradient(functools.partial(way, how, replayed=replayed), inputs, normal(4, 2, 40, 8))
        for way in (mixed, plainly_mixed)
    )
    chex.assert_trees_all_close(fast, slow, atol=1e-4, rtol=1e-4)


def test_each_device_ranks_the_experts_for_its_own_rows():
    mesh = tiny.mesh(fsdp=4)
    x = jax.device_put(normal(0, 4, 6, 8), sharding.named(mesh, ("rows",), (4,)))
    with jax.set_mesh(mesh):
        program = jax.jit(lambda x: experts.route(Experts(6, 2, True), normal(1, 6, 8), x, None)).lower(x).compile()
    assert "all-gather" not in program.as_text()


@pytest.mark.parametrize("remat", ["light", "full"])
def test_the_backward_pass_does_not_choose_experts_again(remat):
    layer = transformer.rematerialised(
        lambda router, x: experts.route(Experts(6, 2, True), router, x, None).weights, remat
    )
    gradient = jax.make_jaxpr(jax.grad(lambda *inputs: jnp.sum(layer(*inputs) ** 2)))(
        normal(0, 6, 8), normal(1, 1, 5, 8)
    )
    assert str(gradient).count("top_k") == 1
