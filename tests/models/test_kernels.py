"""Blockwise attention, the chunked head and the few-rows product, against their plain forms."""

import functools
import json
import weakref

import chex
import jax
import jax.numpy as jnp
import needs
import numpy as np
import pytest

from ripo_jax.models import head, head_blocks, products
from ripo_jax.models.kernels import xla


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def with_gradient(function, inputs, cotangents):
    """The function's outputs, and the cotangents pulled back to its inputs, from one program."""

    @jax.jit
    def both(inputs, cotangents):
        outputs, pull_back = jax.vjp(function, *inputs)
        return outputs, pull_back(cotangents)

    return both(inputs, cotangents)


@pytest.mark.parametrize(("block", "wave"), [(2, 3), (5, 1), (512, 1)])
def test_packed_attention_matches_a_written_out_mask(block, wave):
    # A prompt of 3 with answers of 2 and 3, then a prompt of 2 with an answer of 2, then a token of padding.
    runs = np.array([0, 0, 0, 1, 1, 2, 2, 2, 3, 3, 4, 4, 5])
    prompt_of = np.array([0, 0, 0, 3, 3, 5])[runs]
    mask = np.tril((runs[:, None] == runs) | (prompt_of[:, None] == runs))
    until = np.array([[8, 8, 8, 5, 5, 8, 8, 8, 12, 12, 12, 12, 13]])
    inputs = (normal(0, 1, 13, 4, 8), normal(1, 1, 13, 2, 8), normal(2, 1, 13, 2, 8))
    weight = normal(3, 1, 13, 4, 8)

    fast = with_gradient(lambda *qkv: xla.packed(*qkv, jnp.asarray(until), block, wave), inputs, weight)
    slow = with_gradient(lambda *qkv: jax.nn.dot_product_attention(*qkv, mask=mask), inputs, weight)
    chex.assert_trees_all_close(fast, slow, atol=1e-5)


def test_packed_attention_never_reads_a_block_that_no_query_sees():
    """With masking alone, the first sequence's NaN would reach the second."""
    q, k, v = (normal(seed, 1, 8, 2, 4) for seed in range(3))
    v[:, :4] = np.nan
    until = np.repeat([[4, 8]], 4, axis=1)
    out = jax.jit(functools.partial(xla.packed, block=4, wave=1))(q, k, v, until)
    alone = jax.jit(functools.partial(jax.nn.dot_product_attention, is_causal=True))(q[:, 4:], k[:, 4:], v[:, 4:])
    np.testing.assert_allclose(out[:, 4:], alone, atol=1e-5)


def test_packed_attention_reads_only_the_blocks_of_a_window():
    """Two answers of 14 share a prompt of 2. A NaN in the first one's second block reaches no later block."""
    q, k, v = (normal(seed, 1, 30, 2, 4) for seed in range(3))
    v[:, 3:6] = np.nan
    until = np.repeat([[30, 16, 30]], [2, 14, 14], axis=1)
    out = jax.jit(functools.partial(xla.packed, block=3, wave=1))(q, k, v, until, window=4)
    assert np.isfinite(out).all(axis=(0, 2, 3)).tolist() == [True] * 3 + [False] * 6 + [True] * 21


@pytest.mark.parametrize("shared", [False, True])
def test_paged_attention_reads_only_the_pages_of_a_window(shared):
    q, keys, values = normal(0, 2, 1, 4, 8), normal(1, 2, 16, 2, 8), normal(2, 2, 16, 2, 8)
    tables, lengths = np.tile(np.arange(16), (2, 1)), np.array([[27], [30]])
    k, v = (np.moveaxis(x[:, tables].reshape(2, 2, 32, 8), 0, 2) for x in (keys, values))
    distance = lengths[:, None, :, None] - 1 - np.arange(32)
    plain = jax.nn.dot_product_attention(q, k, v, mask=(distance >= 0) & (distance < 5))
    values[:, :11] = np.nan
    siblings = xla.Siblings(np.array([[0, 1]]), pages=np.array([12]), place=np.arange(2)) if shared else None
    np.testing.assert_allclose(jax.jit(xla.paged)(q, keys, values, tables, lengths, siblings, 5), plain, atol=1e-5)


def test_the_head_by_blocks_of_the_vocabulary_matches_the_plain_one(monkeypatch):
    """The blocks have 7, 7 and 3 ids, and only the first one's logits are kept."""
    monkeypatch.setattr(head_blocks, "_BLOCK", 7)
    monkeypatch.setattr(head_blocks, "_KEPT_LOGITS", 20 * 7)
    hidden = normal(0, 20, 8)
    matrix = normal(1, 24, 8)
    targets = np.arange(20) % 17

    def plain(hidden, matrix):
        logp = jax.nn.log_softmax(hidden @ matrix[:17].T / 0.6)
        return logp[jnp.arange(20), targets], -(jnp.exp(logp) * logp).sum(-1)

    cotangents = (normal(2, 20), normal(3, 20))
    fast = head_blocks.Scoring(head.Distribution(17, 0.6), hidden, matrix, targets, keep=True)
    d_hidden, d_matrix = fast.gradient(*cotangents, jnp.ones_like(matrix))
    found = ((fast.logp, fast.entropy), (d_hidden, d_matrix - 1))
    chex.assert_trees_all_close(found, with_gradient(plain, (hidden, matrix), cotangents), atol=5e-5)


def test_the_head_by_blocks_keeps_few_of_a_long_row_s_logits(monkeypatch):
    """All of them are 9.3 GiB. Only the blocks' shapes are worked out."""
    block = head_blocks._block
    alive = weakref.WeakSet()

    class Logits:
        def __init__(self, *inputs):
            self.size = block.eval_shape(*inputs)[0].size
            alive.add(self)

    monkeypatch.setattr(head_blocks, "_block", lambda *inputs: (Logits(*inputs), jnp.zeros((3, 1))))
    inputs = jnp.zeros((16_384, 2)), jnp.zeros((151_936, 2)), jnp.zeros(16_384, int)
    scoring = head_blocks.Scoring(head.Distribution(151_669), *inputs, keep=True)
    assert 0 < 4 * sum(logits.size for logits in alive) < 2**30, scoring


@pytest.mark.parametrize(("chunk", "count"), [(4, 12), (12, 12), (4, 8)])
def test_chunked_scores_match_plain_ones(chunk, count):
    inputs = (normal(0, 2, 12, 8), normal(1, 20, 8))
    targets = np.arange(24).reshape(2, 12) % 17

    def plain(hidden, matrix):
        logp = jax.nn.log_softmax(hidden @ matrix[:17].T / 0.6)
        outputs = jnp.take_along_axis(logp, targets[..., None], -1)[..., 0], -(jnp.exp(logp) * logp).sum(-1)
        return tuple(x * (jnp.arange(12) < count) for x in outputs)

    cotangents = (normal(2, 2, 12), normal(3, 2, 12))

    def chunked(hidden, matrix):
        return head.score(head.Distribution(17, 0.6), chunk, hidden, matrix, jnp.asarray(targets), jnp.int32(count))

    fast = with_gradient(chunked, inputs, cotangents)
    chex.assert_trees_all_close(fast, with_gradient(plain, inputs, cotangents), atol=3e-5)


def test_entropy_and_its_gradient_match_the_reference():
    reference = json.loads((needs.ROOT / "tests/data/objectives.json").read_text())["entropy"]

    def entropy(logits):
        return head.score(head.Distribution(9), 3, logits[None], jnp.eye(9), jnp.zeros((1, 3), int), jnp.int32(3))[1][0]

    value, (grad,) = with_gradient(entropy, [np.array(reference["logits"], np.float32)], np.ones(3, np.float32))
    np.testing.assert_allclose(value, reference["value"], atol=1e-6)
    np.testing.assert_allclose(grad, reference["grad_of_sum"], atol=1e-6)


@pytest.mark.parametrize("rows", [1, 64, 65])
def test_linear_is_the_same_product_for_few_rows_and_many(rows):
    x = normal(0, 2, rows, 8)
    matrix = normal(1, 5, 8)
    np.testing.assert_allclose(jax.jit(products.linear)(x, matrix), x @ matrix.T, atol=1e-5)


@pytest.mark.parametrize("on_cpu", [True, False])
def test_paged_attention_matches_plain_attention_however_it_sums_blocks(monkeypatch, on_cpu):
    monkeypatch.setattr(xla, "on_cpu", lambda: on_cpu)
    q = normal(0, 3, 1, 4, 8)
    keys = normal(1, 2, 36, 2, 8)
    values = normal(2, 2, 36, 2, 8)
    tables = np.random.default_rng(0).permutation(36).reshape(3, 12)
    lengths = np.array([23, 1, 9])
    k, v = (np.moveaxis(x[:, tables].reshape(2, 3, 24, 8), 0, 2) for x in (keys, values))
    plain = jax.jit(jax.nn.dot_product_attention)(q, k, v, key_value_seq_lengths=lengths)
    paged = jax.jit(lambda *inputs: xla.paged(*inputs))  # a new function, or the other case's program would be reused
    np.testing.assert_allclose(paged(q, keys, values, tables, lengths[:, None]), plain, atol=1e-5)


def test_siblings_that_read_their_prompt_together_get_plain_attention():
    """Rows 0, 2 and 3 share five pages, and 1 and 5 one. Row 4 is in no set, and the last set is unused."""
    q = normal(0, 6, 2, 4, 8)
    keys = normal(1, 2, 72, 2, 8)
    values = normal(2, 2, 72, 2, 8)
    tables = np.random.default_rng(0).permutation(72).reshape(6, 12)
    tables[[2, 3], :5] = tables[0, :5]
    tables[5, :1] = tables[1, :1]
    lengths = np.array([[23], [3], [11], [19], [1], [14]]) + np.arange(2)
    k, v = (np.moveaxis(x[:, tables].reshape(2, 6, 24, 8), 0, 2) for x in (keys, values))
    plain = jax.jit(jax.nn.dot_product_attention)(q, k, v, mask=np.arange(24) < lengths[:, None, :, None])
    members = np.array([[0, 2, 3], [1, 5, 0], [0, 0, 0]])
    siblings = xla.Siblings(members, pages=np.array([5, 1, 0]), place=np.array([0, 3, 1, 2, 9, 4]))
    tables[[2, 3, 5], 0] = 0  # only a set's first row tells where the shared pages are
    np.testing.assert_allclose(jax.jit(xla.paged)(q, keys, values, tables, lengths, siblings), plain, atol=1e-5)
