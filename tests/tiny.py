"""A tiny random model with a character vocabulary, and a run on it."""

import json

import jax
import numpy as np
import orbax.checkpoint as ocp
import safetensors.numpy
import tokenizers

from ripo_jax import config
from ripo_jax.cluster import sharding
from ripo_jax.models import weights
from ripo_jax.models.architecture import Architecture
from ripo_jax.storage.hub import ModelFiles

TOKENS = ["<s>", "</s>", "<end>", *"0123456789+= ab\n", "ab"]
BOS, EOS, END = 0, 1, 2
VOCAB = len(TOKENS)
CONFIG = {
    "model_type": "qwen2",
    "vocab_size": 24,  # four spare rows
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
    "eos_token_id": EOS,
}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 512}
MIXTURE = {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 12}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {  # as changes to `CONFIG`. Each window is far shorter than the tests' sequences.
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
    "qwen2_yarn": {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}},
    "qwen3_windowed": {
        "model_type": "qwen3",
        "head_dim": 8,
        "use_sliding_window": True,
        "sliding_window": 9,
        "max_window_layers": 1,
        "rope_scaling": {"rope_type": "linear", "factor": 3.0},
    },
    "mistral": {"model_type": "mistral", "sliding_window": 7, "tie_word_embeddings": False},
    "mistral_whole": {"model_type": "mistral", "sliding_window": None, "head_dim": 16},
    "smollm3": {"model_type": "smollm3", "no_rope_layer_interval": 2, "pad_token_id": None},
    "olmo3": {
        "model_type": "olmo3",
        "sliding_window": 6,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_scaling": YARN | {"attention_factor": 1.3, "beta_fast": 8, "beta_slow": 2},
        "tie_word_embeddings": False,
        "pad_token_id": None,
    },
    "gemma3": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 3,
        "head_dim": 16,
        "query_pre_attn_scalar": 24,
        "num_key_value_heads": 1,
        "sliding_window": 6,
        "sliding_window_pattern": 2,
        "rope_theta": 5000.0,
        "rope_local_base_freq": 100.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "pad_token_id": None,
    },
    "qwen3_moe": MIXTURE | {"norm_topk_prob": True, "tie_word_embeddings": False},
    "qwen3_moe_unnormalised": MIXTURE,
}
NEWER = ("gemma3", "mistral", "smollm3", "olmo3", "qwen3_moe")  # one of each family with windows, experts or no RoPE
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}{{ '=' if add_generation_prompt }}"
REWARDS = """
def has_a(response, problem):
    return "a" in response[:4]

def parity(response, problem):
    return len(response) % 2

def length(response, problem):
    return len(response)

def signed(response, problem):
    return {0: -1, 1: 1, 2: 1}[len(response) % 4]

def always(response, problem):
    return 1

def never(response, problem):
    return 0

def broken(response, problem):
    return 1 / 0
"""


def random_tensors(settings, seed=0):
    rng = np.random.default_rng(seed)
    tensors = {}
    arch = Architecture.from_config(settings)
    for name, weight in weights.table(arch).items():
        for source in weight.sources:
            noise = rng.normal(size=weight.shape[weight.stacked :]).astype(np.float32)
            tensors[source] = (not arch.family.norms_add_one) + 0.1 * noise if "norm" in name else 0.15 * noise
    return tensors


def write_model(folder, **changes):
    folder.mkdir(exist_ok=True)
    settings = CONFIG | changes
    (folder / "config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, END]}))
    safetensors.numpy.save_file(random_tensors(settings), folder / "model.safetensors")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(TOKENS)}, [("a", "b")]))
    tokenizer.add_special_tokens(TOKENS[:3])
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(special))
    return folder


def with_vision_tower(text_model):
    """transformers' Gemma 3 as a part of one that also sees images."""
    import transformers

    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    settings = transformers.Gemma3Config(
        text_config=text_model.config, vision_config=vision | {"image_size": 8, "patch_size": 4}, mm_tokens_per_image=4
    )
    whole = transformers.Gemma3ForConditionalGeneration(settings).eval()
    whole.model.language_model.load_state_dict(text_model.model.state_dict())
    return whole


def stored(workdir, step, item="weights"):
    """An item of a checkpoint, read by orbax alone."""
    path = workdir / "checkpoints" / str(step) / item
    with ocp.PyTreeCheckpointer() as reader:
        shapes = reader.metadata(path).item_metadata.tree
        return reader.restore(path, restore_args=jax.tree.map(lambda _: ocp.RestoreArgs(np.ndarray), shapes))


def rows(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def rollouts(workdir, step):
    return rows(workdir / "rollouts" / f"{step}.jsonl")


def timeless(metrics):
    return [{key: value for key, value in row.items() if not key.startswith("seconds")} for row in metrics]


def mesh(data=1, fsdp=1, tensor=1):
    return sharding.make_mesh(jax.devices()[: data * fsdp * tensor], data, fsdp, tensor)


def load(folder, on=None, dtype=np.float32):
    files = ModelFiles(str(folder))
    return weights.load(files, Architecture.from_config(files.json("config.json")), on or mesh(), dtype)


def run_config(model_dir, folder, objective="ripo", reward="parity", **changes):
    """A checked config for a few quick steps. In `changes`, a double underscore stands for the dot."""
    problems = [{"prompt": f"{7**i % 1000}+{i}" * (1 + i % 3), "answer": "0"} for i in range(10)]
    (folder / "problems.jsonl").write_text("".join(json.dumps(row) + "\n" for row in problems))
    (folder / "rewards.py").write_text(REWARDS)
    values = config.base(objective)
    values.update_from_flattened_dict(
        {
            "steps": 2,
            "model.path": str(model_dir),
            "task.train": str(folder / "problems.jsonl"),
            "task.reward": f"{folder / 'rewards.py'}:{reward}",
            "task.workers": 1,
            "rollout.prompts": 4,
            "rollout.group_size": 4,
            "rollout.max_prompt_tokens": 20,
            "rollout.max_new_tokens": 12,
            "rollout.slots": 8,
            "train.minibatch_prompts": 2,
            "train.microbatch_tokens": 32,
            "train.learning_rate": 1e-3,
            "log.rollout_share": 1.0,
            "log.report": False,
        }
    )
    values = values.to_dict()
    for key, value in changes.items():
        section, _, field = key.rpartition("__")
        (values[section] if section else values)[field] = value
    return config.check(values)
