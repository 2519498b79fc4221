"""What surrounds JAX's ragged paged kernel. The kernel runs in no interpreter, so plain code takes its place."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
import twins
from jax.experimental.pallas.ops.tpu import ragged_paged_attention as ragged

from ripo_jax.core.errors import UserError
from ripo_jax.models import attention, backends, comparisons, kv_cache
from ripo_jax.sampler import programs
from ripo_jax.sampler.sampler import Sampler
from ripo_jax.sampler.sampling import Sampling
from ripo_jax.sampler.sizes import Sizes


def reference(q, pool, *, num_kv_pages_per_block, num_queries_per_block, **inputs):
    """JAX's own, with its checks of the inputs. It cannot be traced."""
    ragged.dynamic_validate_inputs(q, pool, num_kv_pages_per_block=num_kv_pages_per_block, **inputs)
    assert num_queries_per_block % int(inputs["cu_q_lens"][1]) == 0  # or a context would be read twice
    return ragged.ref_ragged_paged_attention(q, pool, **inputs)


def traceable(q, pool, *, kv_lens, page_indices, sm_scale, **_):
    """For rows with equally many queries."""
    by_row = q.reshape(len(kv_lens), -1, *q.shape[1:])
    context = pool[page_indices].reshape(len(kv_lens), -1, *pool.shape[2:])
    positions = kv_lens[:, None] + jnp.arange(-by_row.shape[1], 0)
    mask = jnp.arange(context.shape[1]) <= positions[:, None, :, None]
    out = jax.nn.dot_product_attention(by_row, context[:, :, ::2], context[:, :, 1::2], mask=mask, scale=sm_scale)
    return out.reshape(q.shape)


def test_prefill_a_copied_page_and_several_queries_give_what_xla_gives(monkeypatch):
    monkeypatch.setattr(ragged, "ragged_paged_attention", reference)
    tables = jnp.array([[5, 2, 0, 0], [5, 3, 0, 0]])  # of pages of 3, with the first shared

    def outputs(backend):
        rng = np.random.default_rng(0)
        cache = jax.tree.map(jnp.zeros_like, kv_cache.abstract(backend, (2, 6, 3), 2, 8, jnp.float32))
        found = []

        def attend(cache, tables, starts, counts, *chosen):
            live = np.arange(3) < np.array(counts)[:, None]
            positions = np.array(starts, np.int32)[:, None] + np.arange(3, dtype=np.int32)
            qkv = [rng.standard_normal((2, 3, heads, 8), np.float32) for heads in (4, 2, 2)]
            out, cache = attention.paged(tables, positions, live, *chosen)(*qkv, cache, 1, None)
            assert np.isfinite(out).all()
            found.append(np.asarray(out)[live])
            return cache

        cache = attend(
            cache, jnp.stack([tables[0]] * 2), [0, 3], [3, 1]
        )  # a prompt of 4 in two pieces, with no back end given
        cache, _ = programs.copy_pages(None, cache, jnp.array([[2, 3]]))
        cache = attend(cache, tables, [4, 4], [0, 2], backend)
        attend(cache, tables, [0, 5], [2, 1], backend)  # the first context is shorter than a row of queries
        return np.concatenate(found)

    np.testing.assert_allclose(outputs(backends.TPU_RAGGED), outputs(backends.XLA), atol=1e-5)


def test_the_comparison_with_plain_attention_interleaves_its_pool(monkeypatch):
    monkeypatch.setattr(ragged, "ragged_paged_attention", traceable)
    assert comparisons.paged_errors(backends.TPU_RAGGED, 4, 2, 8, (2, 65, 256), jnp.float32, queries=4)["output"] < 1e-5


@pytest.mark.parametrize("tensor", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_a_sampler_scores_as_an_uncached_pass_does_with_heads_cut_between_devices(tensor, model_dir, monkeypatch):
    monkeypatch.setattr(ragged, "ragged_paged_attention", traceable)
    mesh = tiny.mesh(1, 1, tensor)
    model = tiny.load(model_dir, mesh)
    sizes = Sizes(tensor, slots=4, pages=30, page_size=4, max_tokens=16, prefill_rows=1)
    sampler = Sampler(model.arch, mesh, jnp.float32, Sampling(tiny.VOCAB, ()), sizes, backends.TPU_RAGGED)
    prompt = [0, *range(3, 9)]
    (answers,) = sampler.generate(model, [prompt], 3, 8, jax.random.key(0))
    logp, _ = twins.scores(tiny.load(model_dir), *twins.padded([prompt] * 3, [a.tokens for a in answers], 8), 1.0)
    np.testing.assert_allclose([answer.logp for answer in answers], logp, atol=1e-4)


def test_layers_store_and_read_without_a_copy_of_the_cache(monkeypatch):
    """As the CPU's compiler lays the program out."""
    monkeypatch.setattr(ragged, "ragged_paged_attention", traceable)
    cache = kv_cache.abstract(backends.TPU_RAGGED, (3, 1000, 4), 2, 8, jnp.float32)

    def layers(cache, x, tables, positions):
        attend = attention.paged(tables, positions, positions > 0, backends.TPU_RAGGED)
        return jax.lax.fori_loop(0, 3, lambda layer, state: attend(*[state[0]] * 3, state[1], layer, None), (x, cache))

    inputs = np.zeros((2, 3, 2, 8), np.float32), np.zeros((2, 4), np.int32), np.zeros((2, 3), np.int32)
    used = jax.jit(layers, donate_argnums=0).lower(cache, *inputs).compile().memory_analysis()
    assert used.temp_size_in_bytes < 4 * cache.both.size / 30


def test_heads_that_the_kernel_cannot_tile_are_refused_with_the_fix():
    with pytest.raises(UserError, match="not 3. Set rollout.attention to auto"):
        comparisons.paged_errors(backends.TPU_RAGGED, 3, 3, 8, (1,))
