"""How many tokens `auto` proposes."""

import dataclasses

import numpy as np
import pytest
import tiny

from benchmarks.accelerator import QWEN3_1_7B
from ripo_jax.cluster import hardware
from ripo_jax.models import backends
from ripo_jax.models.architecture import Architecture
from ripo_jax.sampler import speculation
from ripo_jax.sampler.sizes import Sizes
from ripo_jax.sampler.speculation import Acceptance, PassTime

ARCH = Architecture.from_config(QWEN3_1_7B)
SIZES = Sizes(tensor=1, slots=256, pages=4000, page_size=64, max_tokens=16_384, prefill_rows=32)
H100 = hardware.named("h100:1").chip
CPU = hardware.Chip("cpu", "cpu")


def chosen(wanted="auto", chip=H100, dtype="bfloat16", attention=backends.XLA, arch=ARCH):
    return speculation.choose(wanted, arch, chip, dtype, SIZES, attention)


def test_each_part_of_a_pass_waits_for_memory_or_for_arithmetic():
    time = PassTime(weights=100, products=10, cache=4, attention=1, draw=0.5)
    assert time.seconds(rows=2, context=50, proposals=0) == 100 + 50 * 4 + 2 * 0.5
    assert time.seconds(rows=2, context=50, proposals=7) == 16 * 10 + 50 * 8 + 16 * 0.5


def test_a_pass_reads_the_experts_that_its_tokens_visit_and_only_a_window_of_the_cache():
    time = PassTime(100, 0, 4, 0, 0, experts=800, unvisited=0.5, windowed=0.75, window=10)
    assert time.seconds(rows=2, context=60, proposals=0) == 100 + 800 * 3 / 4 + 4 * (0.25 * 60 + 0.75 * 2 * 10)
    assert time.seconds(rows=2, context=12, proposals=1) == 100 + 800 * 15 / 16 + 4 * 12


@pytest.mark.parametrize(
    ("chip", "dtype", "rows", "context", "proposes"),
    [
        (H100, "bfloat16", 256, 4096, True),  # the cache is the limit
        (H100, "bfloat16", 8, 32, True),  # the weights are
        (H100, "bfloat16", 256, 32, False),
        (CPU, "float32", 2, 200, True),
        (CPU, "float32", 8, 200, False),
    ],
)
def test_it_proposes_only_where_memory_is_the_limit(chip, dtype, rows, context, proposes):
    assert bool(chosen(chip=chip, dtype=dtype).proposals(rows, rows * context, Acceptance())) == proposes


def test_it_follows_the_counts_and_later_tries_again():
    acceptance = Acceptance()

    def after(dispatches, kept, proposals):
        for _ in range(dispatches):
            acceptance.count(np.full((16, 64), kept), proposals)
        return chosen().proposals(64, 64 * 4096, acceptance)

    assert after(20, kept=8, proposals=7) == 7
    assert acceptance.tokens_per_pass(7) == pytest.approx(8, abs=0.1)
    assert after(200, kept=1, proposals=3) == 0
    assert after(200, kept=1, proposals=0) > 0


def test_a_number_is_obeyed_and_auto_keeps_to_what_one_read_serves():
    assert chosen(5).proposals(256, 256, Acceptance()) == 5
    assert chosen(attention=backends.TPU_PAGED).options == (0,)
    assert chosen(attention=dataclasses.replace(backends.HOPPER_PAGED, query_rows=8)).options == (0, 3)
    assert chosen(chip=CPU, arch=Architecture.from_config(tiny.CONFIG)).options == (0,)


def test_the_logits_of_a_pass_take_at_most_a_32nd_of_the_memory():
    small = chosen(chip=dataclasses.replace(H100, memory=32 * 4 * ARCH.vocab * 600))
    assert small.widest(SIZES) in [(128, 3), (64, 7)]
    assert small.proposals(256, 256 * 16_000, Acceptance()) == 0
