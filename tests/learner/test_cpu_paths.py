"""A whole run on the paths that one CPU takes for a model of some size, against the plain ones."""

import jax
import pytest
import tiny

from ripo_jax.cluster import hardware
from ripo_jax.planning import layout
from ripo_jax.sampler import sizes
from ripo_jax.training import loop


@pytest.mark.parametrize(("name", "unrolled"), [("h100:1", True), ("v5e:2x2", False)])
def test_a_gpu_decodes_with_unrolled_layers(model_dir, name, unrolled):
    chosen = sizes.choose(tiny.load(model_dir).arch, hardware.named(name), "bfloat16", answers=8, max_tokens=32)
    assert chosen.unrolled == unrolled


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["ppo", "disco"])
def test_they_change_no_metric(settings, model_dir, tmp_path, monkeypatch, objective):
    config, one = settings(objective, train__microbatch_tokens=48), jax.devices()[:1]
    plain = loop.train(config, tmp_path / "plain", devices=one)
    monkeypatch.setattr(sizes, "_SMALL_MODEL", 0)
    monkeypatch.setattr(sizes, "_LONG_SEQUENCE", 0)
    chosen = layout.Layout(config, tiny.load(model_dir).arch, hardware.present(one))
    assert chosen.compute.layerwise and chosen.packer.snug and chosen.sizes.unrolled
    for fast, slow in zip(loop.train(config, tmp_path / "fast", devices=one), plain, strict=True):
        for key in ("reward", "entropy", "loss", "grad_norm", "kl"):
            assert fast[key] == pytest.approx(slow[key], rel=2e-3, abs=1e-6)
        assert fast["logp_gap"] < 1e-4
