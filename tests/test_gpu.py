"""The kernels and whole runs on a real GPU: `make test-gpu`."""

import dataclasses
import json

import chex
import jax
import numpy as np
import pytest
import tiny

from ripo_jax.cluster import hardware
from ripo_jax.models import backends, comparisons
from ripo_jax.training import loop

pytestmark = pytest.mark.gpu
HEADS = [(16, 8, 128), (28, 4, 128), (9, 3, 64), (12, 1, 64)]


def require(section, backend):
    if jax.default_backend() != "gpu":
        pytest.skip("needs an NVIDIA GPU and `pytest -m gpu`")
    if backend not in (backends.XLA, *backends.kernels(section, hardware.present(jax.devices()).chip)):
        pytest.skip(f"{backend.name} does not run on this GPU")


@pytest.mark.parametrize(
    ("backend", "heads"),
    [(b, heads) for b in (backends.HOPPER_PACKED, backends.CUDNN) for heads in HEADS if heads[2] in b.head_sizes],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_training_kernels_match_plain_attention(backend, heads):
    require("train", backend)
    errors = comparisons.packed_errors(backend, *heads)
    assert all(error < comparisons.TOLERANCE for error in errors.values()), errors


@pytest.mark.parametrize("queries", [1, 4, 8])
@pytest.mark.parametrize("heads", HEADS, ids=str)
@pytest.mark.parametrize("backend", [backends.HOPPER_PAGED, backends.XLA], ids=lambda backend: backend.name)
def test_decoding_kernels_match_plain_attention(backend, heads, queries):
    require("rollout", backend)
    assert comparisons.paged_errors(backend, *heads, queries=queries)["output"] < comparisons.TOLERANCE


def test_the_training_kernel_keeps_a_window():
    require("train", backends.HOPPER_PACKED)
    backend = dataclasses.replace(backends.HOPPER_PACKED, shares_prompts=False)
    errors = comparisons.packed_errors(backend, *HEADS[0], window=comparisons.WINDOW)
    assert all(error < comparisons.TOLERANCE for error in errors.values()), errors


@pytest.fixture
def run(tmp_path):
    def train(name, *args, family="qwen3", **changes):
        model = tiny.write_model(
            tmp_path / "model", **tiny.FAMILIES[family] | {"head_dim": 128, "num_key_value_heads": 2}
        )
        config = tiny.run_config(model, tmp_path, *args, train__microbatch_tokens=128, **changes)
        return loop.train(config, tmp_path / name, devices=jax.devices()[:1])

    return train


@pytest.mark.parametrize("backend", [backends.HOPPER_PACKED, backends.CUDNN], ids=lambda backend: backend.name)
def test_a_kernel_gives_the_gradient_of_the_xla_path(backend, run, tmp_path):
    require("train", backend)
    moments = []
    for name in (backend.name, "xla"):
        (row,) = run(name, steps=1, train__minibatch_prompts=4, train__attention=name)
        assert row["logp_gap"] < 0.1
        assert json.loads((tmp_path / name / "config.json").read_text())["sizes"]["attention"]["train"] == name
        moments.append(np.concatenate([x.ravel() for x in tiny.stored(tmp_path / name, 1, "optimizer")["mu"].values()]))
    assert np.linalg.norm(moments[0] - moments[1]) < 0.05 * np.linalg.norm(moments[1])


def test_float32_is_exact(run):
    require("train", backends.XLA)
    assert run("run", steps=1, model__dtype="float32")[0]["logp_gap"] < 1e-4


@pytest.mark.parametrize(("family", "rank"), [("qwen3", 0), ("qwen3", 4), ("gemma3", 0), ("qwen3_moe", 0)])
def test_it_learns_and_resumes_exactly(family, rank, run, tmp_path):
    require("train", backends.XLA)
    changes = {"rollout__group_size": 8, "rollout__max_new_tokens": 4, "train__learning_rate": 2e-3}
    changes |= {"model__lora_rank": rank, "family": family}
    unbroken = run("unbroken", "ripo", "has_a", steps=12, **changes)
    rewards = [row["reward"] for row in unbroken]
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.3, rewards
    for steps in (3, 12):
        run("broken", "ripo", "has_a", steps=steps, **changes)
    chex.assert_trees_all_equal(*(tiny.stored(tmp_path / name, 12) for name in ("broken", "unbroken")))
