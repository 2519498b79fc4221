"""Model folders that hold a PEFT adapter."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
import tiny

from ripo_jax import cli
from ripo_jax.core.errors import UserError
from ripo_jax.models.tokenizer import Tokenizer
from ripo_jax.storage.hub import ModelFiles
from ripo_jax.training import loop

Q = "model.layers.0.self_attn.q_proj"
DOWN = "model.layers.1.mlp.down_proj"


def factors(module, outputs, inputs, rank=2, names=("lora_A.weight", "lora_B.weight")):
    rng = np.random.default_rng(len(module))
    shapes = {names[0]: (rank, inputs), names[1]: (outputs, rank)}
    return {f"{module}.{name}": rng.normal(size=shape).astype("f") / 10 for name, shape in shapes.items()}


def product(tensors, module):
    a, b = (tensor for name, tensor in tensors.items() if name.startswith(f"{module}.lora"))
    return b @ a


TENSORS = factors(Q, 32, 32) | factors(DOWN, 32, 64, rank=4)


def write_adapter(folder, base, tensors=TENSORS, **settings):
    folder.mkdir(exist_ok=True)
    usual = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "rank_pattern": {"down_proj": 4}, "use_dora": False}
    (folder / "adapter_config.json").write_text(json.dumps(usual | {"base_model_name_or_path": str(base)} | settings))
    named = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    safetensors.numpy.save_file(named, folder / "adapter_model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("beside", "settings", "scales"),
    [
        (False, {}, (6 / 2, 6 / 4)),
        (True, {"use_rslora": True}, (6 / 2**0.5, 6 / 2)),
        (False, {"alpha_pattern": {"mlp.down_proj": 20, "proj": 1}}, (6 / 2, 20 / 4)),
    ],
)
def test_it_is_merged_into_each_shard(beside, settings, scales, model_dir, tmp_path):
    folder = shutil.copytree(model_dir, tmp_path / "tuned") if beside else tmp_path / "tuned"
    write_adapter(folder, "not/there" if beside else model_dir, **settings)
    expected = {name: np.array(weight) for name, weight in tiny.load(model_dir).weights.items()}
    expected["q"][0] += scales[0] * product(TENSORS, Q)
    expected["down"][1] += scales[1] * product(TENSORS, DOWN)
    for name, weight in tiny.load(folder, tiny.mesh(1, 2, 2)).weights.items():
        np.testing.assert_allclose(weight, expected[name], atol=1e-6)


def test_an_adapted_embedding_and_a_saved_head(tmp_path):
    base = tiny.write_model(tmp_path / "base", tie_word_embeddings=False)
    tensors = factors("model.embed_tokens", 32, 24, names=("lora_embedding_A", "lora_embedding_B"))
    whole = {"lm_head.weight": np.ones((24, 32), "f"), "model.embed_tokens.base_layer.weight": np.ones((24, 32), "f")}
    found = tiny.load(write_adapter(tmp_path / "tuned", base, tensors | whole)).weights
    np.testing.assert_allclose(found["embedding"], 1 + 3 * product(tensors, "model.embed_tokens").T, atol=1e-6)
    assert (found["head"] == 1).all()


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        (TENSORS, {"use_dora": True}, "use_dora=True"),
        (TENSORS, {"peft_type": "IA3"}, "peft_type=IA3"),
        (TENSORS, {"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        (TENSORS, {"a_later_variant": {"on": 1}}, "a_later_variant"),
        (TENSORS, {"base_model_name_or_path": None}, "base_model_name_or_path .* is empty"),
        ({}, {}, "holds no tensors"),
        (factors(Q, 32, 48), {}, "do not fit this model's shape"),
        (factors(Q.replace("0", "7"), 32, 32), {}, "has no model.layers.7"),
        (factors("lm_head", 24, 32), {}, "embedding and head are one matrix"),
        ({"lm_head.weight": np.ones((24, 32), "f")}, {}, "different weights"),
        (TENSORS | {"score.weight": np.ones((1, 32), "f")}, {}, "no place for its .*score.weight"),
    ],
)
def test_one_that_cannot_be_applied_is_refused(tensors, settings, message, model_dir, tmp_path):
    with pytest.raises(UserError, match=message):
        tiny.load(write_adapter(tmp_path / "tuned", model_dir, tensors, **settings))


def test_its_weights_are_not_passed_over_for_want_of_settings(tmp_path):
    (write_adapter(tiny.write_model(tmp_path), "") / "adapter_config.json").unlink()
    with pytest.raises(UserError, match="no settings for them"):
        tiny.load(tmp_path)


def test_its_own_template_comes_before_the_base_s(tmp_path):
    (tiny.write_model(tmp_path / "base") / "chat_template.jinja").write_text("base")
    folder = write_adapter(tmp_path / "tuned", tmp_path / "base")
    assert Tokenizer(ModelFiles(str(folder))).template.source == "base"
    (folder / "tokenizer_config.json").write_text('{"chat_template": "tuned"}')
    assert Tokenizer(ModelFiles(str(folder))).template.source == "tuned"


@pytest.mark.slow
def test_a_run_exports_it_merged_and_notices_another(model_dir, tmp_path):
    folder = write_adapter(tmp_path / "tuned", model_dir)
    run = tmp_path / "run"
    config = tiny.run_config(folder, tmp_path, steps=1, model__lora_rank=2, train__learning_rate=1e-9)
    loop.train(config, run, devices=jax.devices()[:1])
    cli.main(["export", f"--workdir={run}", f"--out={tmp_path / 'out'}"])
    expected = tiny.load(model_dir).weights["q"][0] + 3 * product(TENSORS, Q)
    np.testing.assert_allclose(tiny.load(tmp_path / "out").weights["q"][0], expected, atol=1e-5)
    write_adapter(folder, model_dir, lora_alpha=7)
    with pytest.raises(UserError, match="it differs in adapter"):
        loop.train(config, run, devices=jax.devices()[:1])


def test_one_for_a_model_with_a_vision_tower_is_merged_into_the_language_model(model_dir, tmp_path):
    tensors = factors(Q.replace("model.", "model.language_model."), 32, 32)
    folder = write_adapter(
        tmp_path,
        model_dir,
        tensors | factors("model.vision_tower.encoder.q_proj", 8, 8),
        alpha_pattern={"language_model.layers.0.self_attn.q_proj": 10},
    )
    a, b = tensors.values()
    np.testing.assert_allclose(
        tiny.load(folder).weights["q"][0], tiny.load(model_dir).weights["q"][0] + 10 / 2 * b @ a, atol=1e-6
    )
