"""The model and its weights, with transformers as the oracle."""

import json

import chex
import jax
import jax.numpy as jnp
import ml_dtypes
import needs
import numpy as np
import pytest
import safetensors.numpy
import tiny

from ripo_jax.cluster import hardware
from ripo_jax.core.errors import UserError
from ripo_jax.models import attention, head, weights
from ripo_jax.models.architecture import Architecture
from ripo_jax.models.tokenizer import Tokenizer
from ripo_jax.sampler import sizes
from ripo_jax.sampler.sampler import Sampler
from ripo_jax.sampler.sampling import Sampling
from ripo_jax.storage.hub import ModelFiles

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "llama3_tied": {
        "model_type": "llama",
        "rope_theta": 500.0,
        "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64},
    },
    "llama3_new_spelling": {
        "model_type": "llama",
        "tie_word_embeddings": False,
        "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64, "rope_theta": 500.0},
    },
    "llama_biased": {"model_type": "llama", "attention_bias": True, "num_key_value_heads": 4, "rms_norm_eps": 1e-3},
    "qwen2_tied": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
    "r1_qwen_untied": {"tie_word_embeddings": False, "rope_theta": 10000, "rope_scaling": None},
    "qwen3": {"model_type": "qwen3", "head_dim": 16, "num_key_value_heads": 1, "rope_theta": 1e6},
}
PROMPTS = [np.random.default_rng(n).integers(24, size=n).tolist() for n in (70, 17, 1)]


@jax.jit
def our_logits(model, tokens):
    positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    hidden, _ = model(tokens, positions, attention.packed(jnp.full(tokens.shape, tokens.shape[1])))
    return head.Distribution(model.arch.vocab).logits(hidden, model.head_matrix())


def load_in_transformers(folder):
    torch, transformers = needs.oracle()
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return theirs


def compare_logits(model, theirs, prompt, tolerance):
    torch, _ = needs.oracle()
    with torch.no_grad():
        expected = theirs(torch.tensor([prompt])).logits.numpy()
    chex.assert_trees_all_close(our_logits(model, np.array([prompt])), expected, atol=tolerance, rtol=0)


def compare_greedy_tokens(model, theirs, prompts, stop_ids):
    torch, _ = needs.oracle()
    shapes = sizes.choose(model.arch, hardware.present(jax.devices()[:1]), jnp.float32, answers=4, max_tokens=100)
    sampler = Sampler(model.arch, tiny.mesh(), jnp.float32, Sampling(model.arch.vocab, stop_ids, 0), shapes)
    for prompt, group in zip(prompts, sampler.generate(model, prompts, 2, 24, jax.random.key(0)), strict=True):
        ids = torch.tensor([prompt])
        greedy = theirs.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=24, eos_token_id=list(stop_ids)
        )
        assert [answer.tokens.tolist() for answer in group] == [greedy[0, len(prompt) :].tolist()] * 2


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers(family, tmp_path):
    folder = tiny.write_model(tmp_path, **FAMILIES[family])
    compare_logits(tiny.load(folder), load_in_transformers(folder), PROMPTS[0], 1e-4)


@pytest.mark.parametrize("family", ["llama3_new_spelling", "qwen3"])
def test_greedy_tokens_match_transformers(family, tmp_path):
    """The sampler runs the same layers. These two differ in what it adds: the cache's shape, positions and the head."""
    folder = tiny.write_model(tmp_path, **FAMILIES[family])
    compare_greedy_tokens(tiny.load(folder), load_in_transformers(folder), PROMPTS, stop_ids=(99,))


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_those_recorded_from_transformers(family, tmp_path):
    """So that the model is checked where torch is not installed. These are the logits at the last of 70 positions."""
    recorded = json.loads((needs.ROOT / "tests/data/logits.json").read_text())
    logits = our_logits(tiny.load(tiny.write_model(tmp_path, **FAMILIES[family])), np.array([recorded["tokens"]]))
    np.testing.assert_allclose(np.asarray(logits)[0, -1], recorded["logits"][family], atol=1e-4)


@pytest.mark.slow
def test_the_real_smollm_matches_transformers():
    tokenizer = Tokenizer(ModelFiles(str(needs.smollm())))
    questions = ["Why is the sky blue? Explain it to a child.", "Compute 17 + 25."]
    prompts = [tokenizer.encode_prompt(tokenizer.template.prompt([{"role": "user", "content": q}])) for q in questions]
    model = tiny.load(needs.smollm())
    theirs = load_in_transformers(needs.smollm())
    compare_logits(model, theirs, prompts[0], 1e-3)
    compare_greedy_tokens(model, theirs, prompts, tokenizer.stop_ids)


def published_configs(supported):
    configs = {file.parent: json.loads(file.read_text()) for file in needs.shared("data/models").glob("*/config.json")}
    families = ("llama", "qwen2", "qwen3")
    return {folder: own for folder, own in sorted(configs.items()) if (own["model_type"] in families) == supported}


def test_published_configs_of_other_families_are_refused_by_name():
    configs = published_configs(supported=False)
    assert configs
    for config in configs.values():
        with pytest.raises(UserError, match=f"model_type is '{config['model_type']}'"):
            Architecture.from_config(config)


def test_published_configs_give_the_parameters_and_frequencies_of_transformers():
    torch, transformers = needs.oracle()
    configs = published_configs(supported=True)
    assert len(configs) >= 10
    for folder, config in configs.items():
        arch = Architecture.from_config(config)
        with torch.device("meta"):
            theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
        assert weights.count(arch) == theirs.num_parameters(), folder.name
        rotary = type(theirs.model.rotary_emb)(theirs.config)
        np.testing.assert_allclose(arch.rope_frequencies(), rotary.inv_freq.numpy(), rtol=1e-6)


def test_sharded_bfloat16_files_load_into_float32_shards(tmp_path):
    tiny.write_model(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    tensors = {name: x.astype(ml_dtypes.bfloat16) for name, x in tiny.random_tensors(tiny.CONFIG).items()}
    where = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for file in set(where.values()):
        safetensors.numpy.save_file({name: x for name, x in tensors.items() if where[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))

    loaded = tiny.load(tmp_path, tiny.mesh(fsdp=2, tensor=2)).weights
    chex.assert_type(list(loaded.values()), jnp.float32)
    assert "head" not in loaded
    assert loaded["gate"].addressable_shards[0].data.shape == (2, 32, 16)
    np.testing.assert_array_equal(loaded["gate"][1], tensors["model.layers.1.mlp.gate_proj.weight"].astype("f"))
    np.testing.assert_array_equal(loaded["embedding"], tensors["model.embed_tokens.weight"].astype("f"))


def test_heads_that_the_mesh_does_not_divide_are_replicated(model_dir):
    loaded = tiny.load(model_dir, tiny.mesh(tensor=4)).weights
    assert [loaded[name].addressable_shards[0].data.shape for name in "qk"] == [(2, 8, 32), (2, 16, 32)]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("model.layers.1.mlp.up_proj.weight", None, "layers.1.mlp.up_proj.weight is missing"),
        ("model.layers.2.mlp.up_proj.weight", np.zeros(1, "f"), "layers.2.mlp.up_proj.weight is unexpected"),
        ("lm_head.weight", np.zeros((24, 32), "f"), "lm_head.weight is unexpected"),
        ("model.norm.weight", np.zeros(31, "f"), r"model.norm.weight has shape \(31,\), not \(32,\)"),
        ("model.norm.weight", np.zeros(32, np.int8), "model.norm.weight is quantised"),
    ],
)
def test_a_wrong_tensor_is_named(name, value, message, tmp_path):
    tensors = tiny.random_tensors(tiny.CONFIG) | {name: value}
    path = tiny.write_model(tmp_path) / "model.safetensors"
    safetensors.numpy.save_file({key: x for key, x in tensors.items() if x is not None}, path)
    with pytest.raises(UserError, match=message):
        tiny.load(tmp_path)


def test_a_tied_head_may_be_stored_twice(tmp_path):
    tensors = tiny.random_tensors(tiny.CONFIG)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    safetensors.numpy.save_file(tensors, tiny.write_model(tmp_path) / "model.safetensors")
    assert "head" not in tiny.load(tmp_path).weights


def test_a_cut_off_download_is_named(tmp_path):
    path = tiny.write_model(tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match="model.safetensors is damaged"):
        tiny.load(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "yarn"),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1}}, "dynamic"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": LLAMA3}, "original_max_position_embeddings"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "gpt2"}, "gpt2"),
    ],
)
def test_an_unsupported_setting_is_named(change, message):
    with pytest.raises(UserError, match=message):
        Architecture.from_config(tiny.CONFIG | change)
