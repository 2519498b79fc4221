"""Each family through the real trainer, and into transformers."""

import json

import jax
import needs
import numpy as np
import pytest
import tiny
from test_export import assert_transformers_gives_the_trained_logits

from ripo_jax.training import checkpoints, export, loop

ONE = jax.devices()[:1]
QUICK = {"rollout__group_size": 8, "rollout__max_new_tokens": 4, "train__microbatch_tokens": 32}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def config_of(family, folder, *args, **changes):
    return tiny.run_config(tiny.write_model(folder / "model", **tiny.FAMILIES[family]), folder, *args, **changes)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_moe", slow("mistral"), slow("smollm3"), slow("olmo3")])
def test_it_learns_and_transformers_reads_the_export(family, tmp_path):
    config = config_of(family, tmp_path, "ripo", "has_a", steps=10, train__learning_rate=2e-3, **QUICK)
    rows = loop.train(config, tmp_path / "run", devices=ONE)
    rewards = [row["reward"] for row in rows]
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.3, rewards
    assert max(row["logp_gap"] for row in rows) < 1e-4
    assert ("routing_gap" in rows[0]) == ("expert_load" in rows[0]) == (family == "qwen3_moe")
    assert rows[0].get("routing_gap", 0) == 0  # it is null if nothing was replayed
    export.export(tmp_path / "run", tmp_path / "out")
    assert_transformers_gives_the_trained_logits(config, tmp_path / "run", tmp_path / "out", 1e-4)


@pytest.mark.parametrize("family", [slow("gemma3"), slow("olmo3"), slow("qwen3_moe")])
def test_lora_muon_and_the_critic_on_four_devices(family, tmp_path):
    changes = {"model__lora_rank": 4, "train__optimizer": "muon", "mesh__tensor": 2, "train__learning_rate": 5e-3}
    config = config_of(family, tmp_path, "ppo", **changes, **QUICK)
    rows = loop.train(config, tmp_path / "run")
    assert all(row["logp_gap"] < 1e-4 and row["critic_grad_norm"] > 0 for row in rows)
    export.export(tmp_path / "run", tmp_path / "out")
    assert_transformers_gives_the_trained_logits(config, tmp_path / "run", tmp_path / "out", 1e-4, jax.devices())


@pytest.mark.slow
def test_a_vision_checkpoint_trains_and_its_language_model_is_exported(tmp_path):
    _, transformers = needs.oracle()
    config = config_of("gemma3", tmp_path, model__lora_rank=2, train__learning_rate=5e-3, **QUICK)
    tiny.with_vision_tower(transformers.AutoModelForCausalLM.from_pretrained(config.model.path)).save_pretrained(
        config.model.path
    )
    loop.train(config, tmp_path / "run", devices=ONE)
    export.export(tmp_path / "run", tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["architectures"] == ["Gemma3ForCausalLM"]
    assert_transformers_gives_the_trained_logits(config, tmp_path / "run", tmp_path / "out", 1e-4)


@pytest.mark.slow
def test_a_mixture_in_bfloat16_with_carried_groups_logs_its_routing_and_resumes_exactly(tmp_path, monkeypatch):
    def run(name, steps):
        changes = {"model__dtype": "bfloat16", "rollout__spare_prompts": 2, "mesh__tensor": 2, "log__report": True}
        return loop.train(config_of("qwen3_moe", tmp_path, "disco", steps=steps, **changes), tmp_path / name)

    whole = run("whole", 3)
    assert 0 <= whole[0]["routing_gap"] < 0.2
    for row in whole:
        load = np.array(row["expert_load"])
        assert load.shape == (2, 8) and np.allclose(load.mean(axis=1), 1, atol=0.01)
        assert row["expert_load_max"] == pytest.approx(load.max(), abs=0.01)
    run("broken", 2)
    monkeypatch.setattr(checkpoints, "_READING_GB", 1e-6)  # less than the experts' matrices, as with a real mixture
    assert tiny.timeless(run("broken", 3)) == tiny.timeless(whole)
