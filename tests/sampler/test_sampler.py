import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats
import tiny
import twins

from ripo_jax.cluster.hardware import Chip, Machines
from ripo_jax.sampler import inputs
from ripo_jax.sampler.ending import Ending
from ripo_jax.sampler.sampler import Sampler
from ripo_jax.sampler.sampling import Sampling
from ripo_jax.sampler.scheduler import fewest_pages
from ripo_jax.sampler.sizes import Sizes, choose
from ripo_jax.sampler.speculation import PLAIN, Speculation

SAMPLING = Sampling(tiny.VOCAB, (tiny.EOS, tiny.END))
SIZES = Sizes(tensor=1, slots=20, pages=400, page_size=4, max_tokens=70, prefill_rows=4, passes=5)
# Of one token, of whole pages and of partial ones; the third has the stop id inside it.
PROMPTS = [[0], [0, 3, 4, 5, 6], [0, 7, tiny.EOS, 8, 9, 10, 11], [0, *range(3, 19), *range(3, 16)], [0, 3, 4, 5]]
LIMIT = 40
# With 20 slots the batch shrinks through three sizes. With 8 or fewer there is one program to compile.


@functools.cache
def sampler(arch, sampling=SAMPLING, mesh=(), dtype=jnp.float32, speculation=PLAIN, **changes):
    sizes = dataclasses.replace(SIZES, **changes)
    return Sampler(arch, tiny.mesh(*mesh), dtype, sampling, sizes, speculation=speculation, keeps_routes=True)


def generate(model, seed=0, **settings):
    groups = sampler(model.arch, **settings).generate(model, PROMPTS, 4, LIMIT, jax.random.key(seed))
    return [answer for group in groups for answer in group]


def assert_scored_as_by_the_twin(model, answers, temperature=1.0, tolerance=1e-4):
    rows = twins.padded([prompt for prompt in PROMPTS for _ in range(4)], [a.tokens for a in answers], LIMIT)
    for answer, logp, entropy in zip(answers, *map(np.asarray, twins.scores(model, *rows, temperature)), strict=True):
        np.testing.assert_allclose(answer.logp, logp[: len(answer.tokens)], atol=tolerance)
        np.testing.assert_allclose(answer.entropy, entropy[: len(answer.tokens)], atol=tolerance)


def tokens(answers):
    return [answer.tokens.tolist() for answer in answers]


@pytest.fixture(scope="module")
def model(model_dir):
    return tiny.load(model_dir)


@pytest.mark.parametrize("change", [{}, {"temperature": 0.6}, {"temperature": 1.3}, {"top_p": 0.7, "top_k": 6}])
def test_log_probs_are_those_of_an_uncached_pass(model, change):
    sampling = dataclasses.replace(SAMPLING, **change)
    assert_scored_as_by_the_twin(model, generate(model, sampling=sampling, slots=8), sampling.temperature)


def test_bfloat16_is_close(model):
    assert_scored_as_by_the_twin(model, generate(model, dtype=jnp.bfloat16, slots=8), tolerance=0.1)


def test_any_stop_id_ends_an_answer_and_spare_ids_are_never_drawn(model):
    answers = [answer for seed in range(5) for answer in generate(model, seed)]
    assert {int(a.tokens[-1]) for a in answers if a.finished} == {tiny.EOS, tiny.END}
    assert {len(a.tokens) for a in answers if not a.finished} == {LIMIT}
    assert not any({tiny.EOS, tiny.END} & set(a.tokens[:-1].tolist()) for a in answers)
    assert {token for answer in tokens(answers) for token in answer} == set(range(tiny.VOCAB))


@pytest.mark.parametrize(
    "change",
    [
        {"slots": 3, "passes": 1},
        {"page_size": 16, "passes": 64, "slots": 8},
        {"mesh": (1, 2, 2), "slots": 3},
        {"mesh": (1, 2, 2), "slots": 6, "tensor": 2, "unrolled": True},
        {"mesh": (1, 4, 1), "tensor": 4, "slots": 8},  # more devices than key/value heads
    ],
    ids=str,
)
def test_answers_are_the_same_on_any_schedule_and_mesh(model, model_dir, change):
    answers = generate(tiny.load(model_dir, tiny.mesh(*change.get("mesh", ()))), **change)
    assert tokens(answers) == tokens(generate(model))
    assert_scored_as_by_the_twin(model, answers)


def test_a_cache_with_room_for_one_full_answer_gives_the_same_answers(model):
    pages = fewest_pages(SIZES.max_tokens, SIZES.page_size)
    answers = generate(model, pages=pages)
    assert sampler(model.arch, pages=pages).counts["pauses"] > 0
    assert tokens(answers) == tokens(generate(model))
    assert_scored_as_by_the_twin(model, answers)


def test_a_group_shares_its_prompt_and_prompts_share_their_first_pages(model):
    """The second and the fourth begin with the same page."""
    generate(model)
    assert sampler(model.arch).counts["prefill_tokens"] == sum(len(prompt) - 1 for prompt in PROMPTS) - SIZES.page_size


class Changeable(Speculation):
    """Another number of proposals for each dispatch."""

    def proposals(self, rows, context, acceptance):
        return self.options[context % len(self.options)]


@pytest.mark.parametrize(
    ("how", "speculation", "change"),
    [
        ({}, Speculation((3,)), {"siblings": 2, "page_size": 1, "pages": fewest_pages(SIZES.max_tokens, 1) + 20}),
        ({"temperature": 0.6}, Changeable((0, 7)), {}),
        ({"top_p": 0.7, "top_k": 6}, Speculation((1,)), {"mesh": (1, 2, 2), "tensor": 2, "unrolled": True}),
    ],
    ids=["with pauses and shared reads", "now and then", "on a mesh"],
)
def test_speculation_changes_no_answer(model, model_dir, how, speculation, change, monkeypatch):
    sets, find_sets = [], inputs.sibling_sets
    monkeypatch.setattr(inputs, "sibling_sets", lambda *args: sets.append(find_sets(*args)) or sets[-1])
    sampling = dataclasses.replace(SAMPLING, **how)
    settings = {"sampling": sampling, "speculation": speculation, "slots": 8, **change}
    answers = generate(tiny.load(model_dir, tiny.mesh(*change.get("mesh", ()))), **settings)
    counts = sampler(model.arch, **settings).counts
    assert counts["answer_passes"] < counts["drawn_tokens"] == sum(map(len, tokens(answers)))
    assert (counts["pauses"] > 0) == any(sets) == ("pages" in change)
    assert tokens(answers) == tokens(generate(model, sampling=sampling, slots=8))
    assert {answer.finished for answer in answers} == {True, False}
    assert_scored_as_by_the_twin(model, answers, sampling.temperature)


def test_right_proposals_end_at_a_stop_and_at_the_limit(model):
    """Every answer has the same text, and one slot takes them in turn. So all but the first find it in the table."""
    text = [*range(3, 12), tiny.END, 12, 13]

    class Scripted(Sampling):
        def draw_at(self, logits, key, sample, position):
            return jnp.array(text)[position], *super().draw_at(logits, key, sample, position)[1:]

    scripted = sampler(model.arch, Scripted(tiny.VOCAB, (tiny.END,)), speculation=Speculation((3,)), slots=1)
    (answers,) = scripted.generate(model, [[14]], 3, np.array([[LIMIT, LIMIT, 7]]), jax.random.key(0))
    assert tokens(answers) == [text[:10], text[:10], text[:7]]
    assert scripted.counts["answer_passes"] == 10 + 3 + 2


def test_a_stream_that_is_never_read_counts_no_work(model):
    generate(model)
    sampler(model.arch).stream(model, [], jax.random.key(0), Ending(()))
    assert not sampler(model.arch).counts


def test_new_weights_leave_nothing_of_the_old(model):
    generate(model)
    changed = jax.tree.map(lambda w: 1.3 * w, model)
    assert_scored_as_by_the_twin(changed, generate(changed))


def test_each_draw_has_its_own_key(model_dir):
    mesh = (1, 2, 1)
    uniform = jax.tree.map(jnp.zeros_like, tiny.load(model_dir, tiny.mesh(*mesh)))
    endless = sampler(uniform.arch, Sampling(tiny.VOCAB, ()), mesh, slots=4)
    steps = [endless.generate(uniform, [[0]] * 3, 4, LIMIT, jax.random.key(step)) for step in range(2)]
    drawn = np.array([answer.tokens for groups in steps for group in groups for answer in group])
    stretches = np.lib.stride_tricks.sliding_window_view(drawn, 8, axis=1).reshape(-1, 8)
    assert len(np.unique(stretches, axis=0)) == len(stretches)


def test_on_an_accelerator_the_cache_takes_what_the_weights_leave(model):
    parameters, page_bytes = sum(w.size for w in jax.tree.leaves(model)), 2 * 2 * 64 * 16 * 2
    machines = Machines(Chip("small", "tpu", 10**6), devices=8, per_host=4)
    chosen = choose(model.arch, machines, jnp.bfloat16, answers=800, max_tokens=1000, resident=5000)
    assert (chosen.tensor, chosen.slots) == (1, 100)
    assert 0 <= 0.85e6 - 5000 - parameters * 2 - chosen.pages * page_bytes < page_bytes


def test_an_overlong_prompt_is_refused(model):
    with pytest.raises(ValueError, match="31 tokens"):
        sampler(model.arch).generate(model, [[3] * 31], 1, LIMIT, jax.random.key(0))


def test_every_token_is_drawn_as_often_as_its_probability_says():
    logits = np.random.default_rng(0).normal(size=600).astype(np.float32)
    draw = jax.jit(jax.vmap(Sampling(600, ()).draw, (None, 0)))
    drawn = draw(logits, jax.random.split(jax.random.key(0), 60_000))[0]
    expected = 60_000 * scipy.special.softmax(logits.astype(float))
    assert scipy.stats.chisquare(np.bincount(drawn, minlength=600), expected).pvalue > 0.001


@pytest.mark.parametrize(
    ("top_p", "top_k", "kept"), [(1.0, 0, 5), (1.0, 2, 2), (0.75, 0, 3), (0.75, 3, 2), (0.01, 0, 1), (1.0, 9999, 5)]
)
def test_draws_follow_the_truncated_distribution(top_p, top_k, kept):
    ids, p = np.array([700, 3, 255, 256, 4]), np.array([0.4, 0.3, 0.15, 0.1, 0.05])
    logits = jnp.full(701, -1e30).at[ids].set(np.log(p) + 1.5)  # some positive, some negative
    draw = jax.jit(jax.vmap(Sampling(701, (), 1.0, top_p, top_k).draw, (None, 0)))
    drawn, logp, _ = map(np.asarray, draw(logits, jax.random.split(jax.random.key(0), 5000)))
    counts = (drawn[:, None] == ids[:kept]).sum(0)
    assert counts.sum() == 5000
    assert kept == 1 or scipy.stats.chisquare(counts, 5000 * p[:kept] / p[:kept].sum()).pvalue > 0.001
    np.testing.assert_allclose(logp[drawn == 700], np.log(0.4), atol=1e-6)
