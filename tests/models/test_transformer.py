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
from tiny import FAMILIES, LLAMA3

from ripo_jax.cluster import hardware
from ripo_jax.core.errors import UserError
from ripo_jax.models import attention, head, weights
from ripo_jax.models.architecture import Architecture
from ripo_jax.models.tokenizer import Tokenizer
from ripo_jax.sampler import sizes
from ripo_jax.sampler.sampler import Sampler
from ripo_jax.sampler.sampling import Sampling
from ripo_jax.storage.hub import ModelFiles

PROMPTS = [np.random.default_rng(n).integers(24, size=n).tolist() for n in (70, 17, 1)]


@jax.jit
def our_logits(model, tokens):
    positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    hidden, *_ = model(tokens, positions, attention.packed(jnp.full(tokens.shape, tokens.shape[1])))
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
def test_logits_and_gradients_match_transformers(family, tmp_path):
    torch, _ = needs.oracle()
    folder = tiny.write_model(tmp_path, **FAMILIES[family])
    model, theirs = tiny.load(folder), load_in_transformers(folder)
    compare_logits(model, theirs, PROMPTS[0], 1e-4)

    tokens = np.array(PROMPTS[:1])
    cotangent = np.random.default_rng(0).normal(size=(1, 70, 24)).astype("f") / 70
    (theirs(torch.tensor(tokens)).logits * torch.tensor(cotangent)).sum().backward()
    # Their gradient as a model's file, so that it is read as any weights are.
    gradient = {name: w.grad.numpy() for name, w in theirs.named_parameters()}
    safetensors.numpy.save_file(gradient, folder / "model.safetensors")
    expected = tiny.load(folder).weights
    assert min(np.abs(x).max() for name, x in expected.items() if name != "k_bias") > 1e-3
    ours = jax.jit(jax.grad(lambda model: jnp.sum(our_logits(model, tokens) * cotangent)))(model)
    chex.assert_trees_all_close(ours.weights, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "family", ["llama3_new_spelling", "qwen3", "qwen2_yarn", "mistral", "smollm3", "olmo3", "gemma3", "qwen3_moe"]
)
def test_greedy_tokens_match_transformers(family, tmp_path):
    """Prompts of up to 70 tokens and answers of 24 go well past any window."""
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


def test_published_configs_give_the_parameters_windows_and_rotations_of_transformers():
    torch, transformers = needs.oracle()
    folders = sorted(file.parent for file in needs.shared("data/models").glob("*/config.json"))
    assert len(folders) >= 15
    for folder in folders:
        config = transformers.AutoConfig.from_pretrained(folder)
        with torch.device("meta"):
            theirs = transformers.AutoModelForCausalLM.from_config(config)
        rotary = type(theirs.model.rotary_emb)(config)
        # As it was published, and as transformers would save it today.
        for settings in (json.loads((folder / "config.json").read_text()), config.to_dict()):
            arch = Architecture.from_config(settings)
            assert weights.count(arch) == theirs.num_parameters(), folder.name
            for i, layer in enumerate(theirs.model.layers):
                assert (arch.window if arch.windowed[i] else None) == getattr(layer.self_attn, "sliding_window", None)
                own = "" if hasattr(rotary, "inv_freq") else f"{config.layer_types[i]}_"
                frequencies = getattr(rotary, f"{own}inv_freq").numpy() * getattr(layer.self_attn, "use_rope", 1)
                rope = arch.ropes[arch.rope_of_layer[i]]
                np.testing.assert_allclose(rope.frequencies, frequencies, rtol=1e-6)
                assert rope.gain == pytest.approx(getattr(rotary, f"{own}attention_scaling"))


@pytest.mark.parametrize(
    "more",
    [{"truncate": False}, {"mscale": 2.0, "mscale_all_dim": 0.5}, {"original_max_position_embeddings": 4}],
    ids=str,
)
def test_yarn_s_rarer_settings(more):
    _, transformers = needs.oracle()
    settings = tiny.CONFIG | {"head_dim": 64, "rope_scaling": tiny.YARN | more}
    (rope,) = Architecture.from_config(settings).ropes
    frequencies, gain = transformers.ROPE_INIT_FUNCTIONS["yarn"](transformers.AutoConfig.for_model(**settings))
    np.testing.assert_allclose(rope.frequencies, frequencies.numpy(), rtol=1e-6)
    assert rope.gain == pytest.approx(gain)


def test_yarn_s_original_context_may_stand_outside_its_settings():
    outside = {"rope_scaling": {"rope_type": "yarn", "factor": 8.0}, "original_max_position_embeddings": 512}
    assert Architecture.from_config(tiny.CONFIG | outside) == Architecture.from_config(
        tiny.CONFIG | {"rope_scaling": tiny.YARN}
    )


def test_yarn_lengthens_the_context_as_qwen_s_instructions_expect():
    """They add `rope_scaling`, and leave `max_position_embeddings` as it is."""
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
    assert Architecture.from_config(tiny.CONFIG | {"rope_scaling": scaling}).max_positions == 16_384


@pytest.mark.parametrize("as_published", [True, False])
@pytest.mark.parametrize("family", ["gemma3", "qwen3_moe"])
def test_what_transformers_saves_loads_in_either_of_its_formats(family, as_published, tmp_path):
    """Gemma has a vision tower here. In one format a layer's experts are joined into two tensors."""
    theirs = load_in_transformers(tiny.write_model(tmp_path / "first", **FAMILIES[family]))
    theirs = tiny.with_vision_tower(theirs) if family == "gemma3" else theirs
    theirs.save_pretrained(tmp_path / "saved", save_original_format=as_published)
    loaded = tiny.load(tmp_path / "saved", tiny.mesh(fsdp=2, tensor=2))
    compare_logits(jax.device_get(loaded), theirs, PROMPTS[0], 1e-4)


def test_a_vision_checkpoint_s_config_leaves_most_keys_to_their_defaults():
    _, transformers = needs.oracle()
    text = {"hidden_size": 2560, "num_hidden_layers": 34, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    short = {"model_type": "gemma3", "text_config": text | {"model_type": "gemma3_text"}}
    assert Architecture.from_config(short) == Architecture.from_config(
        transformers.AutoConfig.for_model(**short).to_dict()
    )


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
        ({"rope_scaling": {"type": "longrope", "factor": 4}}, "longrope"),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1}}, "dynamic"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": LLAMA3}, "original_max_position_embeddings"),
        ({"layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
        ({"layer_types": ["full_attention"]}, "has 2 layers, but its layer_types lists 1"),
        ({"model_type": "qwen3_5_moe"}, "'qwen3_5_moe', a hybrid with layers of linear attention"),
        ({"model_type": "new", "layer_types": ["linear_attention"]}, "'new', a hybrid"),
        (FAMILIES["gemma3"] | {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        (FAMILIES["gemma3"] | {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        (FAMILIES["gemma3"] | {"hidden_activation": "gelu"}, "hidden_activation"),
        ({"model_type": "gemma3", "quantization_config": {"bits": 4}}, "quantization_config"),
        (tiny.MIXTURE | {"mlp_only_layers": [0]}, "mlp_only_layers"),
        (tiny.MIXTURE | {"num_experts_per_tok": 9}, "num_experts_per_tok=9, but it has 8"),
        ({"rope_scaling": {"factor": 4}}, "rope_type=None"),
        ({"rope_scaling": "yarn"}, "rope_scaling in the model's config must be a mapping"),
        ({"rope_scaling": tiny.YARN | {"factor": 0}}, "factor in the model's config must be a number above 0"),
        ({"rope_scaling": tiny.YARN, "rope_parameters": {"rope_theta": 1e6}}, "rope_theta would be lost"),
        ({"layer_types": 3}, "layer_types in the model's config must be a list"),
        ({"layer_types": ["sliding_attention"] * 2}, "use_sliding_window is off"),
        ({"model_type": "gemma3", "text_config": [1]}, "text_config"),
        (FAMILIES["mistral"] | {"sliding_window": 0}, "sliding_window in the model's config must be a whole number"),
        (FAMILIES["gemma3"] | {"sliding_window": None}, "sliding_window is null"),
        (FAMILIES["gemma3"] | {"sliding_window_pattern": 0}, "sliding_window_pattern"),
        (FAMILIES["olmo3"] | {"rope_parameters": tiny.YARN}, "under full_attention and sliding_attention"),
        (tiny.MIXTURE | {"use_sliding_window": True, "layer_types": ["full_attention"] * 2}, "mixes windowed"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "gpt2"}, "gpt2"),
    ],
)
def test_an_unsupported_setting_is_named(change, message):
    with pytest.raises(UserError, match=message):
        Architecture.from_config(tiny.CONFIG | change)
