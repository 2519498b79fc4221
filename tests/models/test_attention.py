"""Each accelerator kernel against plain attention, in an interpreter."""

import functools
import re

import jax
import jax.numpy as jnp
import lowering
import numpy as np
import pytest
from jax._src.pallas.mosaic_gpu.interpret.params import force_gpu_interpret_mode  # public only from JAX 0.11
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import splash_attention

from benchmarks import splash_blocks
from ripo_jax.cluster import hardware
from ripo_jax.core.errors import UserError
from ripo_jax.models import attention, backends, comparisons, kv_cache


def assert_small(errors, tolerance=comparisons.TOLERANCE):
    assert all(error < tolerance for error in errors.values()), errors


@pytest.fixture
def hopper(monkeypatch):
    """The interpreter simulates copies, barriers and warpgroups, but takes no transposed or register operand."""

    def read(x):
        if getattr(x, "transforms", None) and hasattr(x.transforms[-1], "permutation"):
            return type(x)(x.ref, x.transforms[:-1])[...].T
        return x[...]

    def wgmma(total, a, b):
        jax.ref.swap(total, ..., jax.ref.get(total, ...) + jnp.dot(read(a), read(b), preferred_element_type="float32"))

    monkeypatch.setattr(plgpu, "wgmma", wgmma)
    with force_gpu_interpret_mode():
        yield


@pytest.mark.slow
def test_hopper_packed(hopper):
    assert_small(comparisons.packed_errors(backends.HOPPER_PACKED, 4, 2, 128, length=384))


@pytest.mark.slow
def test_hopper_packed_with_a_window(hopper):
    backend = backends.choose("train", "auto", hardware.named("h100:1").chip, backends.Shape(128, "bfloat16", 40))
    assert backend.name == "mosaic"
    assert_small(comparisons.packed_errors(backend, 1, 1, 128, length=512, window=40))


@pytest.mark.parametrize(
    ("lengths", "queries"),
    [((1, 64, 200), 8), ((1, 64, 400), 1), ((2, 65, 258), 4)],
    ids=["in one part", "in two", "with a page and a part that only the last queries see"],
)
def test_hopper_paged(lengths, queries, hopper):
    assert_small(comparisons.paged_errors(backends.HOPPER_PAGED, 6, 2, 64, lengths, queries=queries))


@pytest.mark.parametrize(
    ("length", "settings"),
    [
        (512, {"block": 128}),
        (512, {"block": 128, "fused": True}),
        pytest.param(4096, {"block": 1024, "fused": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_splash(length, settings, interpreted_splash):
    assert_small(comparisons.packed_errors(backends.SPLASH.using(**settings), 2, 1, 64, length, jnp.float32), 1e-5)


@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_splash_with_a_window_and_heads_of_256(fused, interpreted_splash):
    backend = backends.SPLASH.using(block=128, fused=fused)
    assert_small(comparisons.packed_errors(backend, 2, 1, 256, 512, jnp.float32, window=70), 1e-5)


@pytest.fixture
def interpreted_splash(monkeypatch):
    interpreted = functools.partial(splash_attention.make_splash_mha_single_device, interpret=True)
    monkeypatch.setattr(splash_attention, "make_splash_mha_single_device", interpreted)


@pytest.mark.parametrize("skip", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_splash_computes_no_block_between_two_answers(skip, interpreted_splash):
    """With masking alone, the NaNs of the middle answer reach the others' values and gradients."""
    until = np.repeat([128, 256, 384], 128)[None]
    x = np.where(until[..., None, None] == 256, np.nan, np.ones((1, 384, 1, 64), np.float32))
    kernel = backends.SPLASH.using(block=128, skip=skip).kernel("packed")

    @jax.jit
    def with_gradients(x, until):
        out, pull_back = jax.vjp(lambda *qkv: kernel(*qkv, until), x, x, x)
        return out, *pull_back(x)

    assert [np.isfinite(np.asarray(y)[until != 256]).all() for y in with_gradients(x, until)] == [skip] * 4


def test_splash_computes_just_the_blocks_of_the_packer_s_rows_that_hold_a_visible_pair():
    rows = [until for until in splash_blocks.packed_rows(median=1024) if len(until) == 16_384][:3]
    needed = [splash_blocks.needed(until, 512) for until in rows]
    assert [splash_blocks.computed(until, 512) for until in rows] == needed
    assert splash_blocks.computed(rows[0], 512, skip=False) == 32 * 33 // 2 > 2 * np.mean(needed)


def test_tpu_paged():
    with pltpu.force_tpu_interpret_mode():
        assert_small(comparisons.paged_errors(backends.TPU_PAGED, 6, 2, 128, lengths=(1, 64, 400)))


def test_the_unpacking_for_cudnn(monkeypatch):
    """With XLA's attention in the place of cuDNN's, which needs a GPU."""
    plain = jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *x, implementation=None, **how: plain(*x, **how))
    assert_small(comparisons.packed_errors(backends.CUDNN, 4, 2, 8, length=512, dtype=jnp.float32), 1e-5)


def test_xla():
    """The row is two waves of blocks and some padding. The long contexts each take two rounds of the softmax."""
    assert_small(comparisons.packed_errors(backends.XLA, 4, 2, 8, length=430, dtype=jnp.float32), 1e-5)
    assert_small(comparisons.paged_errors(backends.XLA, 4, 2, 8, (1, 64, 65, 1536, 900), dtype=jnp.float32), 1e-5)
    assert_small(comparisons.paged_errors(backends.XLA, 4, 2, 8, (2, 65, 258), jnp.float32, queries=4), 1e-5)


@pytest.mark.parametrize("window", [1, 33, 100])
def test_xla_with_a_window(window):
    """Some answers see a part of the prompt that they share."""
    assert_small(comparisons.packed_errors(backends.XLA, 4, 2, 8, 430, jnp.float32, window + 1), 1e-5)
    assert_small(comparisons.paged_errors(backends.XLA, 4, 2, 8, (2, 65, 258, 900), jnp.float32, 4, window), 1e-5)


@pytest.mark.parametrize(
    ("backend", "devices", "queries", "calls"),
    [
        (backends.HOPPER_PAGED, "h100:1", 9, 1),
        (backends.HOPPER_PAGED, "h100:1", 10, 0),
        (backends.TPU_PAGED, "v5e:2x2", 1, 1),
        (backends.TPU_PAGED, "v5e:2x2", 2, 0),
        (backends.TPU_RAGGED, "v5e:2x2", 5, 1),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_several_queries_lower_to_one_call_of_a_kernel_or_else_to_xla(backend, devices, queries, calls):
    """With 7 query heads to a key/value head, 9 queries fit the Hopper kernel's 64 rows."""

    def attend(q, k, cache, tables, positions):
        return attention.paged(tables, positions, positions > 0, backend)(q, k, k, cache, jnp.int32(1), None)

    q, k = (jax.ShapeDtypeStruct((8, queries, heads, 128), jnp.bfloat16) for heads in (28, 4))
    cache = kv_cache.abstract(backend, (2, 100, 64), 4, 128, jnp.bfloat16)
    text = lowering.lowered(
        attend, (q, k, cache, np.zeros((8, 16), np.int32), np.zeros((8, queries), np.int32)), devices
    )
    assert len(re.findall("custom_call @(mosaic_gpu|tpu_custom_call)", text)) == calls


def test_the_comparisons_notice_a_wrong_mask():
    class Unmasked(backends.Backend):
        def kernel(self, name):
            right = backends.XLA.kernel(name)
            return lambda *x: right(*x[:-1], x[-1] + 1)

    assert min(comparisons.packed_errors(Unmasked("", ""), 2, 1, 8, length=128).values()) > comparisons.TOLERANCE
    assert comparisons.paged_errors(Unmasked("", ""), 2, 1, 8, lengths=(5, 70))["output"] > comparisons.TOLERANCE


@pytest.mark.parametrize(
    ("devices", "size", "dtype", "expected"),
    [
        ("h100:1", 128, "bfloat16", ["mosaic", "mosaic"]),
        ("h100:1", 64, "bfloat16", ["cudnn", "mosaic"]),
        ("h100:1", 96, "bfloat16", ["xla", "xla"]),
        ("h100:1", 128, "float32", ["xla", "xla"]),
        ("a100:1", 128, "bfloat16", ["cudnn", "xla"]),
        ("b200:1", 128, "bfloat16", ["cudnn", "xla"]),
        ("tpu7x:2x2x1", 128, "bfloat16", ["splash", "paged"]),
        ("v6e:2x2", 128, "bfloat16", ["splash", "paged"]),
        ("v4:2x2x1", 64, "bfloat16", ["splash", "xla"]),
    ],
)
def test_the_choice_of_kernels(devices, size, dtype, expected):
    chip, shape = hardware.named(devices).chip, backends.Shape(size, dtype)
    assert [backends.choose(section, "auto", chip, shape).name for section in ("train", "rollout")] == expected
    assert backends.choose("train", "xla", chip, shape) == backends.XLA
    with pytest.raises(UserError, match="train.attention is"):
        backends.choose("train", "mosaic" if chip.platform == "tpu" else "splash", chip, shape)


@pytest.mark.parametrize(
    ("chip", "expected"),
    [
        (hardware.Chip("a later GPU", "gpu", cuda=13), ["cudnn", "xla"]),
        (hardware.Chip("a later TPU", "tpu"), ["splash", "paged"]),
        (hardware.Chip("TPU v3", "tpu"), ["xla", "xla"]),
    ],
)
def test_the_choice_of_kernels_for_a_chip_that_plan_does_not_know(chip, expected):
    assert [
        backends.choose(part, "auto", chip, backends.Shape(128, "bfloat16")).name for part in ("train", "rollout")
    ] == expected


@pytest.mark.parametrize(
    ("devices", "size", "expected"),
    [
        ("h100:1", 128, [None, "mosaic takes no sliding window"]),
        ("h100:1", 256, ["mosaic takes no heads of size 256, and cudnn", "mosaic takes no heads of size 256"]),
        ("a100:1", 128, ["cudnn takes no sliding window", None]),  # it has no kernel for decoding anyway
        ("v6e:2x2", 256, [None, "paged takes no heads of size 256"]),
    ],
)
def test_a_kernel_that_cannot_serve_a_windowed_model_gives_way_with_a_reason(devices, size, expected):
    chip, shape = hardware.named(devices).chip, backends.Shape(size, "bfloat16", window=512)
    for section, reason in zip(("train", "rollout"), expected, strict=True):
        said = backends.fallback(section, chip, shape)
        assert said is None if reason is None else reason in said
        if reason:
            assert backends.choose(section, "auto", chip, shape) == backends.XLA
            with pytest.raises(UserError, match=reason.partition(",")[0].partition(" ")[2]):
                backends.choose(section, reason.split()[0], chip, shape)
