"""Each family's packed and sharded gradient against the plain one, and the replay of a mixture's routing."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
import tiny
import twins
from test_gradient import (
    LENGTHS,
    LIMIT,
    SegmentBackend,
    accumulated,
    assert_adapters_follow_the_chain_rule,
    assert_same_gradient,
    passes,
    sampled_by,
    shifted,
    unsplit,
)

from ripo_jax import objectives
from ripo_jax.core.episodes import Routes
from ripo_jax.learner.batches import to_batch
from ripo_jax.learner.gradient import Gradient
from ripo_jax.learner.packing import Packer
from ripo_jax.learner.passes import Compute
from ripo_jax.models import backends

RIPO = objectives.make("ripo")
SEGMENTS = SegmentBackend("segments", "", grain=64, shares_prompts=False, windows="compiled")


def model_of(family, folder):
    return tiny.load(tiny.write_model(folder, **tiny.FAMILIES[family]))


@pytest.mark.parametrize(
    ("family", "how"),
    [
        *((family, {"mesh": (1, 2, 2)}) for family in tiny.NEWER),
        ("gemma3", {"layerwise": True, "short_remat": "light"}),
        ("gemma3", {"mesh": (1, 2, 2), "attention": SEGMENTS, "short_remat": "light"}),
        ("qwen3_moe", {"layerwise": True, "short_remat": "light"}),
        ("qwen3_moe", {"mesh": (1, 1, 4), "short_remat": "full"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_packed_rows_on_any_mesh_give_one_device_s_unsplit_gradient(family, how, tmp_path):
    old = model_of(family, tmp_path)
    groups, model = sampled_by(old), shifted(old, 0.03)
    grads, _ = accumulated(RIPO, model, old, groups, **how)
    assert_same_gradient(grads, unsplit(RIPO, model, old, groups)[1])


def test_experts_are_cut_between_devices(tmp_path):
    loaded = tiny.load(tiny.write_model(tmp_path, **tiny.MIXTURE), tiny.mesh(fsdp=2, tensor=2)).weights
    assert [loaded[name].addressable_shards[0].data.shape for name in ("up", "down")] == [
        (2, 4, 12, 16),
        (2, 4, 16, 12),
    ]


def test_each_expert_s_adapter_gets_the_gradient_of_the_chain_rule(tmp_path):
    assert_adapters_follow_the_chain_rule(model_of("qwen3_moe", tmp_path), mesh=(1, 2, 2))


def with_routes_of(router, groups):
    """The groups with the routes that another model's plain pass takes, and those routes as [answers, T, L, A]."""
    pairs = [(group.prompt, answer.tokens) for group in groups for answer in group.episodes]
    routes = np.asarray(twins.routes(router, twins.padded(*zip(*pairs, strict=True), LIMIT)[0]))
    for q, g in np.ndindex(4, 4):
        last = len(groups[q].prompt) - 1
        own = Routes(routes[4 * q + g, :last], routes[4 * q + g, last : last + LENGTHS[q][g]])
        groups[q].episodes[g] = dataclasses.replace(groups[q].episodes[g], routes=own)
    return groups, routes


@pytest.mark.parametrize(
    ("name", "how"),
    [("ripo", {"mesh": (1, 2, 2)}), ("disco", {"layerwise": True, "short_remat": "light"})],
    ids=["sharded", "layerwise"],
)
def test_the_update_sends_each_token_where_the_sampler_did(name, how, tmp_path, monkeypatch):
    old = model_of("qwen3_moe", tmp_path)
    objective, model = objectives.make(name), shifted(old, 0.03)
    groups, routes = with_routes_of(shifted(old, -0.1), sampled_by(old))
    free = unsplit(objective, model, old, groups)[1]
    plain = twins.scores

    def replaying(own, *rows):
        return plain(own, *rows, replayed=None if own is old else routes)

    monkeypatch.setattr(twins, "scores", replaying)
    expected = unsplit(objective, model, old, groups)[1]
    assert np.linalg.norm(expected["up"] - free["up"]) > 0.1 * np.linalg.norm(free["up"])
    assert_same_gradient(accumulated(objective, model, old, groups, **how)[0], expected)


def test_the_gap_and_the_load_count_the_scored_tokens_and_the_reference_routes_for_itself(tmp_path):
    old = model_of("qwen3_moe", tmp_path)
    groups, routes = with_routes_of(shifted(old, -0.03), sampled_by(old))
    objective = objectives.make("grpo", kl_coef=0.1)  # no answer is skipped
    packer = Packer(1, 64, 14, LIMIT, dataclasses.replace(backends.XLA, grain=64))
    gradient = Gradient(objective, passes(old.arch, (1, 1, 1), Compute()), packer)
    batch = gradient.prepare(to_batch(groups, LIMIT, False))
    minibatch = gradient.minibatch(groups, batch, old, reference=old, recompute_old=True)
    measures = gradient(old, minibatch, moved=False)[1]
    np.testing.assert_allclose(minibatch.batch.ref_logp, batch.old_logp, atol=1e-4)
    assert measures.metrics["kl"] < 1e-9 and measures.metrics["logp_gap"] > 0.01  # the old policy's pass replays too

    pairs = [(group.prompt, answer.tokens) for group in groups for answer in group.episodes]
    tokens, source = twins.padded(*zip(*pairs, strict=True), LIMIT)
    used, preferred = (
        np.sort(np.asarray(x)[np.arange(16)[:, None], source][np.reshape(batch.mask, (16, LIMIT))])
        for x in (routes, twins.routes(old, tokens, jnp.asarray(routes)))
    )
    gap = (used != preferred).any(axis=-1).mean()
    assert 0.1 < gap < 0.9 and measures.metrics["routing_gap"] == pytest.approx(gap)
    visits, even = measures.fractions["expert_load"]
    assert visits.tolist() == [np.bincount(used[:, layer].ravel(), minlength=8).tolist() for layer in range(2)]
    np.testing.assert_allclose(even, len(used) * 3 / 8)


def test_a_group_whose_prompt_was_changed_routes_for_itself(tmp_path):
    old = model_of("qwen3_moe", tmp_path)
    groups, _ = with_routes_of(old, sampled_by(old))
    groups[1] = dataclasses.replace(groups[1], prompt=groups[1].prompt[2:])
    for q, has_routes in ((1, False), (2, True)):
        (micro,) = Packer(1, 64, 14, LIMIT).pack(groups, np.tile(np.arange(4)[:, None] == q, 4), replay=True)
        assert (micro.routes >= 0).any() == has_routes


def test_a_window_that_holds_every_sequence_is_kept_from_a_kernel_that_takes_none(tmp_path):
    """The rows are longer than the window."""
    old = tiny.load(tiny.write_model(tmp_path, **tiny.FAMILIES["gemma3"] | {"sliding_window": 14 + LIMIT}))
    groups, model = sampled_by(old), shifted(old, 0.03)
    unable = dataclasses.replace(SEGMENTS, windows="no")
    grads, _ = accumulated(RIPO, model, old, groups, attention=unable, drops_window=True)
    assert_same_gradient(grads, unsplit(RIPO, model, old, groups)[1])
    with pytest.raises(ValueError, match="cannot keep a window"):
        accumulated(RIPO, model, old, groups, attention=unable)
