"""The packed, accumulated, sharded gradient against that of the whole padded mini-batch."""

import dataclasses
import functools

import chex
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
import twins
from hypothesis import strategies as st

from ripo_jax import config, objectives
from ripo_jax.cluster import allocator
from ripo_jax.core.episodes import Episode, Group
from ripo_jax.learner import layerwise, update_rules
from ripo_jax.learner.batches import to_batch
from ripo_jax.learner.critic import Critic
from ripo_jax.learner.gradient import Gradient
from ripo_jax.learner.packing import Packer
from ripo_jax.learner.passes import Compute, Passes, Scores, read_scores
from ripo_jax.learner.policy_passes import policy_passes
from ripo_jax.models import backends, head, transformer, weights
from ripo_jax.models.architecture import Architecture
from ripo_jax.models.transformer import MATRICES, Transformer, rope
from ripo_jax.objectives import own

LIMIT, TEMPERATURE = 40, 0.8
PROMPT_LENGTHS = [1, 9, 5, 14]
LENGTHS = [[40, 1, 3, 12], [2, 2, 31, 7], [5, 9, 1, 4], [1, 1, 18, 40]]
REWARDS = [[1, 0, 0, 0], [1, 1, 0, 1], [1, 1, 1, 1], [0, 1, 1, 0]]
CARRIED = [[25, 1, 0, 10], [0, 0, 0, 0], [5, 4, 1, 0], [1, 1, 18, 40]]  # the 10 end within a tool's reply
# One objective for each way through the trainer. `test_objective_promises.py` checks that every other fits its way.
KINDS = [
    ("ripo", {"micro_groups": 2, "tis_cap": 2}),  # runs inside each micro-batch, and skips uniform groups
    ("ppo", {"kl_coef": 0.1, "entropy_coef": 0.05}),  # the same with values, a reference and entropies, and skips none
    ("disco", {}),  # needs a forward pass first
    ("disco", {"delta": 10}),  # slack, so uniform groups are skipped after that pass
    ("clip_cov", {"rate": 0.02, "cov_low": 0.1, "kl_coef": 0.1}),  # a forward pass, a reference and a random draw
]


def make_groups(prompt_lengths, lengths, rewards):
    """Random tokens, EOS among them. Long answers have a stretch that the environment wrote."""
    rng = np.random.default_rng(0)

    def episode(n):
        mask = ~np.isin(np.arange(n), [8, 9, 10])
        return Episode(rng.integers(tiny.VOCAB, size=n), np.zeros(n, "f"), np.zeros(n, "f"), mask, n < LIMIT)

    return [
        Group(None, q, rng.integers(tiny.VOCAB, size=size), episodes=[episode(n) for n in group]).rescored(reward)
        for q, (size, group, reward) in enumerate(zip(prompt_lengths, lengths, rewards, strict=True))
    ]


def plain_scores(model, groups):
    pairs = [(group.prompt, answer.tokens) for group in groups for answer in group.episodes]
    scores = twins.scores(model, *twins.padded(*zip(*pairs, strict=True), LIMIT), TEMPERATURE)
    return [x.reshape(len(groups), -1, LIMIT) for x in scores]


def sampled_by(model):
    groups = make_groups(PROMPT_LENGTHS, LENGTHS, REWARDS)
    logp, entropy = map(np.asarray, plain_scores(model, groups))
    for q, g in np.ndindex(4, 4):
        n = LENGTHS[q][g]
        groups[q].episodes[g] = dataclasses.replace(
            groups[q].episodes[g], logp=logp[q, g, :n], entropy=entropy[q, g, :n]
        )
    return groups


def shifted(model, size):
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda w: w + size * rng.normal(size=w.shape).astype("f"), model)


def extras(old_logp):
    """What PPO, Clip-Cov and truncated importance weights need."""
    values, gap = np.random.default_rng(2).normal(size=(2, 4, 4, LIMIT)).astype("f")
    return {"values": values, "key": jax.random.key(3), "sampler_logp": old_logp + gap}


def unsplit(objective, model, old, groups, mask_truncated=False):
    mask = np.zeros((4, 4, LIMIT), bool)
    for q, g in np.ndindex(4, 4):
        answer = groups[q].episodes[g]
        mask[q, g, : len(answer.tokens)] = answer.mask & (answer.finished or not mask_truncated)
    (old_logp, _), (ref_logp, _) = plain_scores(old, groups), plain_scores(shifted(old, -0.02), groups)
    (logp, entropy), pull_back = jax.vjp(lambda model: plain_scores(model, groups), model)

    batch = objectives.Batch(
        old_logp, mask, np.array(REWARDS, "f"), ref_logp=ref_logp, max_len=LIMIT, **extras(old_logp)
    )

    def loss(logp, entropy):
        return objective(logp, batch.replace(entropy=entropy))[0]

    value, cotangents = jax.jit(jax.value_and_grad(loss, (0, 1)))(logp, entropy)
    return value, pull_back(list(cotangents))[0].trained()


def passes(arch, mesh, compute):
    return policy_passes(arch, tiny.mesh(*mesh), compute, head.Distribution(tiny.VOCAB, TEMPERATURE))


def accumulated(objective, model, old, groups, mesh=(1, 1, 1), tokens=64, mask_truncated=False, grain=None, **how):
    """Rows are multiples of `grain`. By default all have one length, so that one program serves them."""
    compute = Compute(**how)

    def place(model):
        return jax.device_put(model, weights.shardings(model.arch, tiny.mesh(*mesh)))

    packer = Packer(mesh[0] * mesh[1], tokens, 14, LIMIT, dataclasses.replace(compute.attention, grain=grain or tokens))
    gradient = Gradient(objective, passes(model.arch, mesh, compute), packer)
    batch = to_batch(groups, LIMIT, mask_truncated)
    wanted = {k: x for k, x in extras(batch.old_logp).items() if k != "sampler_logp" or objective.tis_cap}
    batch = gradient.prepare(batch.replace(**wanted))
    reference = place(shifted(old, -0.02)) if objective.needs_reference else None
    minibatch = gradient.minibatch(groups, batch, place(old), reference, recompute_old=compute.dtype != jnp.float32)
    grads, report = jax.device_get(gradient(place(model), minibatch, moved=model is not old))
    return grads, report.metrics


def assert_same_gradient(actual, expected):
    largest = max(float(jnp.abs(leaf).max()) for leaf in jax.tree.leaves(expected))
    assert largest > 1e-3
    chex.assert_trees_all_close(actual, jax.device_get(expected), atol=1e-5 * max(largest, 1), rtol=0)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):  # small weights too
        assert np.linalg.norm(ours - theirs) <= 1e-3 * np.linalg.norm(theirs) + 1e-6 * largest


@pytest.fixture(scope="module")
def old(model_dir):
    return tiny.load(model_dir)


@pytest.mark.parametrize(("name", "params"), KINDS, ids=str)
def test_each_kind_of_objective_gives_the_unsplit_gradient_on_four_devices(old, name, params):
    objective, groups, model = objectives.make(name, **params), sampled_by(old), shifted(old, 0.03)
    loss, expected = unsplit(objective, model, old, groups)
    grads, metrics = accumulated(objective, model, old, groups, (1, 2, 2), tokens=80)
    assert_same_gradient(grads, expected)
    np.testing.assert_allclose(metrics["loss"], loss, rtol=1e-4, atol=1e-6)
    if name.startswith("disco"):
        assert (metrics["hinge_active"] > 0) == ("delta" not in params)


@pytest.mark.parametrize("name", ["ripo", "disco"])
@pytest.mark.parametrize(("mesh", "tokens"), [((1, 1, 1), 16), ((2, 2, 1), 64), ((1, 1, 1), 4400)], ids=str)
def test_micro_batch_size_and_mesh_change_nothing(old, name, mesh, tokens):
    """At 4,400 the row is long enough for blockwise attention and rematerialisation."""
    objective, groups, model = objectives.make(name), sampled_by(old), shifted(old, 0.03)
    grads, _ = accumulated(objective, model, old, groups, mesh, tokens, grain=16)
    assert_same_gradient(grads, unsplit(objective, model, old, groups)[1])


@pytest.mark.parametrize(
    ("case", "remat", "tied"), [(("grpo", {"entropy_coef": 0.05}), "light", True), (("disco", {}), "full", False)]
)
def test_a_call_for_each_layer_changes_nothing(case, remat, tied, tmp_path, monkeypatch):
    monkeypatch.setattr(layerwise, "_GRAIN", 32)  # so that the head takes fewer tokens than a row has
    peaks = []
    monkeypatch.setattr(allocator.Trimmer, "at_peak", lambda self: peaks.append(self))
    old = tiny.load(tiny.write_model(tmp_path, tie_word_embeddings=tied))
    objective, groups, model = objectives.make(case[0], **case[1]), sampled_by(old), shifted(old, 0.03)
    loss, expected = unsplit(objective, model, old, groups)
    grads, metrics = accumulated(objective, model, old, groups, tokens=96, layerwise=True, short_remat=remat)
    assert len(peaks) == 1  # for all the rows
    assert_same_gradient(grads, expected)
    np.testing.assert_allclose(metrics["loss"], loss, rtol=1e-4)


def test_a_call_for_each_layer_follows_a_model_with_other_stages(tmp_path, monkeypatch):
    monkeypatch.setattr(transformer, "embed", lambda arch, rows: jnp.tanh(3 * rows))
    monkeypatch.setattr(transformer, "final_norm", lambda arch, scale, x: transformer.rms_norm(arch, 1 + scale, x))
    old = tiny.load(tiny.write_model(tmp_path, rms_norm_eps=0.0123))  # so that no other test shares its programs
    objective, groups, model = objectives.make("ripo"), sampled_by(old), shifted(old, 0.03)
    grads, _ = accumulated(objective, model, old, groups, tokens=96, layerwise=True)
    assert_same_gradient(grads, unsplit(objective, model, old, groups)[1])


@pytest.mark.parametrize("family", ["qwen2_tied", "qwen3_moe"])
@pytest.mark.parametrize("remat", ["off", "light"])
def test_a_layer_keeps_no_copy_of_its_matrices(family, remat, tmp_path):
    model = tiny.load(tiny.write_model(tmp_path, **tiny.FAMILIES[family]))
    stack, row = model.stack(), np.zeros((1, 5), np.int32)
    inputs = np.zeros((1, 5, 32), "f"), (rope(model.arch, row), row, None)
    _, kept, _ = layerwise._layer.eval_shape(model.arch, remat, stack, 0, *inputs)
    assert not {leaf.shape for leaf in jax.tree.leaves(kept)} & {stack[name].shape[1:] for name in MATRICES}


def segments_only(q, k, v, until, window=None):
    """Reads the mask as splash attention and cuDNN do."""
    same = until[:, None, :, None] == until[:, None, None]
    return jax.nn.dot_product_attention(
        q, k, v, mask=same, is_causal=True, local_window_size=window and (window - 1, 0)
    )


class SegmentBackend(backends.Backend):
    def kernel(self, name):
        return segments_only


def test_repeated_prompts_light_recomputation_and_spread_heads_change_nothing(old):
    """Four devices share two key/value heads."""
    objective, groups, model = objectives.make("ripo"), sampled_by(old), shifted(old, 0.03)
    attention = SegmentBackend("segments", "", grain=64, shares_prompts=False, answers_per_row=5)
    grads, _ = accumulated(objective, model, old, groups, (1, 1, 4), attention=attention, short_remat="light")
    assert_same_gradient(grads, unsplit(objective, model, old, groups)[1])


def assert_adapters_follow_the_chain_rule(old, **how):
    objective, groups, arch = objectives.make("ripo"), sampled_by(old), dataclasses.replace(old.arch, lora_rank=4)
    adapters = shifted(weights.fresh(arch, tiny.mesh(), jax.random.key(0)), 0.005)

    def merged(adapters):
        products = {name: adapters[f"{name}_lora_b"] @ adapters[f"{name}_lora_a"] for name in MATRICES}
        return {name: old.weights[name] + 32 / 4 * product for name, product in products.items()}

    matrices, pull_back = jax.vjp(merged, adapters)
    whole = unsplit(objective, old.updated(matrices), old, groups)[1]
    grads, _ = accumulated(objective, Transformer(arch, old.weights | adapters), old, groups, **how)
    assert_same_gradient(grads, pull_back({name: whole[name] for name in MATRICES})[0])


@pytest.mark.parametrize("how", [{"mesh": (1, 2, 2)}, {"layerwise": True}], ids=str)
def test_adapters_get_the_gradient_that_the_chain_rule_gives_through_merged_weights(old, how):
    assert_adapters_follow_the_chain_rule(old, **how)


@pytest.mark.parametrize("name", ["ripo", "disco"])
@pytest.mark.parametrize("mask_truncated", [False, True])
def test_a_policy_that_has_not_moved(old, name, mask_truncated):
    objective, groups = objectives.make(name), sampled_by(old)
    grads, metrics = accumulated(objective, old, old, groups, mask_truncated=mask_truncated)
    assert_same_gradient(grads, unsplit(objective, old, old, groups, mask_truncated)[1])
    assert metrics["logp_gap"] < 1e-4
    assert all(value == 0 for key, value in metrics.items() if key.startswith(("clipped", "hinge")))


def test_in_bfloat16_the_trainer_s_own_old_log_probs_give_a_ratio_of_one(old):
    grads, metrics = accumulated(objectives.make("ripo"), old, old, sampled_by(old), dtype=jnp.bfloat16)
    chex.assert_type(jax.tree.leaves(grads), jnp.float32)
    assert metrics["kl"] < 1e-8 and 1e-3 < metrics["logp_gap"] < 0.2


def test_uniform_groups_are_skipped_and_the_gap_is_still_measured(old):
    gradient = Gradient(objectives.make("ripo"), passes(old.arch, (1, 1, 1), Compute()), Packer(1, 64, 14, LIMIT))
    batch = gradient.prepare(to_batch(sampled_by(old), LIMIT, False))
    assert gradient.minibatch(sampled_by(old), batch, old).active.sum(1).tolist() == [4, 4, 0, 4]
    all_wrong = make_groups(PROMPT_LENGTHS, LENGTHS, np.zeros((4, 4)))  # and sampler log-probs of 0
    grads, metrics = accumulated(objectives.make("ripo"), old, old, all_wrong)
    assert metrics["logp_gap"] > 1 and not any(leaf.any() for leaf in jax.tree.leaves(grads))


def partly_carried(start):
    """Groups whose `CARRIED` tokens a policy before `start` drew, and the ratio of the two on each token."""
    groups, earlier = sampled_by(start), sampled_by(shifted(start, -0.05))
    ratio = np.ones((4, 4, LIMIT), "f")
    for q, g in np.ndindex(4, 4):
        now, then, n = groups[q].episodes[g], earlier[q].episodes[g], CARRIED[q][g]
        logp, entropy = np.r_[then.logp[:n], now.logp[n:]], np.r_[then.entropy[:n], now.entropy[n:]]
        groups[q].episodes[g] = dataclasses.replace(now, logp=logp, entropy=entropy, carried=n)
        ratio[q, g, : len(logp)] = np.where(now.mask, np.exp(now.logp - logp), 1)
    assert ratio.min() < 0.5 and ratio.max() > 3
    return groups, ratio


def with_carried(objective, model, start, groups, dtype=jnp.float32, recompute_old=False):
    """The mini-batch, and a function that gives its gradient and metrics."""
    packer = Packer(1, 64, 14, LIMIT, dataclasses.replace(backends.XLA, grain=64))
    gradient = Gradient(objective, passes(start.arch, (1, 1, 1), Compute(dtype)), packer)
    batch = jax.device_get(gradient.prepare(to_batch(groups, LIMIT, False)))
    minibatch = gradient.minibatch(groups, batch, start, recompute_old=recompute_old)
    return minibatch, lambda: jax.device_get(gradient(model, minibatch, moved=model is not start))


def as_if_drawn_by(start, model, groups, derivative):
    """The gradient of a loss with this `derivative(logp, batch)`, for a batch that knows nothing of carrying."""
    old_logp, entropy = plain_scores(start, groups)
    mask = to_batch(groups, LIMIT, False).mask
    batch = objectives.Batch(old_logp, mask, np.array(REWARDS, "f"), entropy=entropy, sampler_logp=old_logp)
    logp, pull_back = jax.vjp(lambda model: plain_scores(model, groups)[0], model)
    return pull_back(jax.jit(derivative)(logp, batch))[0].trained()


def wraps_capped_gspo(logp, batch):
    return objectives.make("gspo", tis_cap=5, eps_low=0.05, eps_high=0.05)(logp, batch)


def weighs_by_entropy(logp, batch):
    return -jnp.sum(jax.lax.stop_gradient(batch.entropy) * logp) / 100


@pytest.mark.parametrize(
    ("objective", "cap", "move"),
    [
        (objectives.make("ripo", tis_cap=3), 3, 0.03),  # separable, with a uniform group to skip
        (own.from_function(wraps_capped_gspo), 2, 0.03),
        (own.from_function(weighs_by_entropy), 2, 0),  # no forward pass comes first
    ],
    ids=["ripo", "a built-in inside an own", "entropies"],
)
def test_a_carried_token_has_the_gradient_of_a_fresh_one_times_its_capped_weight(old, objective, cap, move):
    (groups, ratio), model = partly_carried(old), shifted(old, move) if move else old

    def derivative(logp, batch):
        return np.minimum(ratio, cap) * jax.grad(lambda logp: objective(logp, batch)[0])(logp)

    grads, _ = with_carried(objective, model, old, groups)[1]()
    assert_same_gradient(grads, as_if_drawn_by(old, model, groups, derivative))


def test_disco_s_constraint_is_on_the_weighted_divergence_from_the_step_s_start(old):
    (groups, ratio), model = partly_carried(old), shifted(old, 0.03)
    mask = to_batch(groups, LIMIT, False).mask
    weight = np.minimum(ratio, 2) * mask
    divergence = float(np.sum(weight * (plain_scores(old, groups)[0] - plain_scores(model, groups)[0])) / mask.sum())

    def derivative(logp, batch):
        of_ranking = jax.grad(lambda logp: objectives.make("disco", beta=0)(logp, batch)[0])(logp)
        return weight * (of_ranking - 10 * (divergence - 1e-4) / mask.sum())

    grads, measures = with_carried(objectives.make("disco", beta=10), model, old, groups)[1]()
    assert divergence > 1e-2 and measures.metrics["constraint_kl"] == pytest.approx(divergence, rel=1e-4)
    assert_same_gradient(grads, as_if_drawn_by(old, model, groups, derivative))


@pytest.mark.parametrize("recompute_old", [False, True])
def test_in_bfloat16_carried_tokens_are_scored_anew_and_fresh_ones_only_if_asked(old, recompute_old):
    groups, ratio = partly_carried(old)
    batch = with_carried(objectives.make("disco"), old, old, groups, jnp.bfloat16, recompute_old)[0].batch
    drawn, fresh = to_batch(groups, LIMIT, False).old_logp, np.arange(LIMIT) >= np.array(CARRIED)[..., None]
    np.testing.assert_allclose(batch.old_logp[batch.mask], plain_scores(old, groups)[0][batch.mask], atol=0.2)
    np.testing.assert_allclose(batch.importance, np.minimum(ratio, 2), rtol=0.2)
    assert (batch.importance[fresh] == 1).all() and (batch.sampler_logp[fresh] == drawn[fresh]).all()
    assert (batch.old_logp[fresh] == drawn[fresh]).all() != recompute_old


def test_only_answers_with_a_carried_token_and_a_gradient_cost_a_forward_pass(old, monkeypatch):
    packed, pack = [], Packer.pack
    monkeypatch.setattr(Packer, "pack", lambda *args, **how: (packed.append(args[2].tolist()), pack(*args, **how))[1])
    minibatch, _ = with_carried(objectives.make("ripo"), old, old, sampled_by(old))
    assert packed == [] and minibatch.batch.importance is None
    with_carried(objectives.make("ripo"), old, old, partly_carried(old)[0])
    assert packed == [[[True, True, False, True], [False] * 4, [False] * 4, [True] * 4]]


def test_the_critic_starts_from_the_policy_and_gives_the_unsplit_gradient(old, model_dir):
    mesh, groups = tiny.mesh(1, 2, 2), sampled_by(old)
    critic = Critic(
        old.arch,
        mesh,
        Compute(),
        Packer(2, 80, 14, LIMIT, dataclasses.replace(backends.XLA, grain=80)),
        update_rules.of(config.Train()),
        0.2,
    )
    start = critic.from_policy(tiny.load(model_dir, mesh), jax.random.key(0))
    assert start.weights["gate"].addressable_shards[0].data.shape == (2, 32, 16)
    chex.assert_trees_all_equal(jax.device_get(start.stack()), jax.device_get(old.stack()))

    def plain_values(model):
        pairs = [(group.prompt, answer.tokens) for group in groups for answer in group.episodes]
        tokens, source = twins.padded(*zip(*pairs, strict=True), LIMIT)
        return twins.logits(model, tokens)[np.arange(16)[:, None], source, 0].reshape(4, 4, LIMIT)

    before, after, batch = shifted(start, 0.05), shifted(start, 0.07), to_batch(groups, LIMIT, False)
    values = np.asarray(critic.values(before, groups, batch))
    np.testing.assert_allclose(values, batch.mask * plain_values(jax.device_get(before)), atol=1e-5)
    batch = objectives.make("ppo").prepare(batch.replace(values=values))
    expected = jax.grad(lambda model: objectives.value_loss(plain_values(model), batch, 0.2))(jax.device_get(after))
    assert_same_gradient(jax.device_get(critic.gradient(after, groups, batch)[0]), expected.trained())


def test_with_every_answer_masked_the_gradient_is_zero(old):
    groups = make_groups([3] * 4, [[LIMIT] * 4] * 4, REWARDS)
    grads, metrics = accumulated(objectives.make("disco"), old, old, groups, mask_truncated=True)
    assert metrics["loss"] == 0 and not any(leaf.any() for leaf in jax.tree.leaves(grads))


SHAPES = st.lists(st.tuples(st.integers(1, 30), st.lists(st.integers(1, LIMIT), min_size=3, max_size=3)), min_size=1)
BACKENDS = st.sampled_from([backends.XLA, dataclasses.replace(backends.CUDNN, grain=32, answers_per_row=4)])


@hypothesis.given(
    shapes=SHAPES, rows=st.integers(1, 4), tokens=st.integers(1, 200), attention=BACKENDS, snug=st.booleans()
)
def test_packing_scores_each_sampled_token_once_in_its_own_context(shapes, rows, tokens, attention, snug):
    groups = make_groups(*zip(*shapes, strict=True), np.zeros((len(shapes), 3)))
    packer, wanted = (
        Packer(rows, tokens, 30, LIMIT, attention, snug),
        np.arange(3 * len(groups)).reshape(-1, 3) % 5 != 1,
    )
    seen = []
    for micro in packer.pack(groups, wanted):
        assert micro.tokens.shape in [(rows, length) for length in packer.lengths]
        assert micro.tokens.shape[1] % attention.grain == 0
        assert max(len(set(row[row >= 0] // LIMIT)) for row in micro.destination) <= (attention.answers_per_row or 999)
        for r, i in np.argwhere(micro.destination >= 0):
            q, g, t = np.unravel_index(micro.destination[r, i], (len(groups), 3, LIMIT))
            context = [j for j in range(micro.source[r, i] + 1) if micro.visible_until[r, j] > micro.source[r, i]]
            assert [*micro.tokens[r, context], micro.targets[r, i]] == [
                *groups[q].prompt,
                *groups[q].episodes[g].tokens[: t + 1],
            ]
            assert micro.positions[r, context].tolist() == list(range(len(context)))
            seen.append((q, g, t))
    assert sorted(seen) == [
        (q, g, t) for q, g in np.argwhere(wanted) for t in np.flatnonzero(groups[q].episodes[g].mask)
    ]


@hypothesis.settings(max_examples=300)
@hypothesis.given(shapes=SHAPES, length=st.integers(1, 200), attention=BACKENDS, snug=st.booleans())
def test_rows_are_those_of_a_plain_first_fit(shapes, length, attention, snug):
    prompts, lengths = zip(*shapes, strict=True)
    groups, answers = make_groups(prompts, lengths, np.zeros((len(shapes), 3))), list(np.ndindex(len(shapes), 3))
    rows = Packer(1, length, 30, LIMIT, attention, snug)._fill(groups, answers, length)
    assert [row.answers for row in rows] == twins.first_fit(prompts, lengths, length, attention, snug)


@pytest.mark.parametrize(("prompt", "second", "rows"), [(5, 16, 1), (5, 17, 2), (6, 16, 2)])
def test_another_group_may_fill_a_row_to_its_last_token(prompt, second, rows):
    """The first takes 10 + 34 of the 64 inputs."""
    groups = make_groups([10, prompt], [[35], [second]], np.zeros((2, 1)))
    assert len(Packer(1, 64, 30, LIMIT)._fill(groups, [(0, 0), (1, 0)], 64)) == rows


def test_a_shared_prompt_is_packed_once():
    groups = make_groups([50, 50], [[2] * 8] * 2, np.zeros((2, 8)))
    assert [micro.tokens.shape for micro in Packer(1, 512, 50, LIMIT).pack(groups, np.ones((2, 8), bool))] == [(1, 128)]


def test_snug_rows_keep_groups_whole():
    """A group is 90 + 8 × 120 tokens, which rounds up to 9 twelfths of a row."""
    groups, packer = make_groups([90] * 3, [[121] * 8] * 3, np.zeros((3, 8))), Packer(1, 1536, 90, 128, snug=True)
    assert [micro.tokens.shape for micro in packer.pack(groups, np.ones((3, 8), bool))] == [(1, 1152)] * 3


def test_one_long_answer_does_not_make_the_other_rows_long():
    groups = make_groups([10] * 16, [[100] * 7 + [810 if q == 5 else 100] for q in range(16)], np.zeros((16, 8)))
    lengths = [micro.tokens.shape[1] for micro in Packer(1, 256, 24, 1000).pack(groups, np.ones((16, 8), bool))]
    assert lengths[0] == 896 and max(lengths[1:]) == 256


def test_a_long_row_never_holds_its_logits_or_its_attention_matrix():
    arch = Architecture.from_config(tiny.CONFIG | {"vocab_size": 151_936})
    scores = Scores(*[jax.ShapeDtypeStruct((1, 1, 16_384), jnp.float32)] * 2)
    program = Passes(
        arch, tiny.mesh(), Compute(), functools.partial(read_scores, head.Distribution(151_669), Compute())
    )
    compiled = program.trace(lambda s, _: jnp.sum(s.logp + s.entropy), 16_384, scores, None).lower().compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**30  # the logits are 9.3 GiB, the attention 4 GiB a layer
