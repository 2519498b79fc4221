"""A small random model in Hugging Face format, whose words are numbers."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy
import tokenizers

from ripo_jax.models import weights
from ripo_jax.models.architecture import Architecture

_WORDS = ["?", "<end>", *map(str, range(509))]
_TEMPLATE = "{% for m in messages %}{{ m.content }} {% endfor %}{{ '=' if add_generation_prompt }}"


def write(folder: Path, width: int, ends: bool) -> str:
    """Two layers. Unless it `ends`, its stop token is one that the tokenizer lacks, and which is thus never drawn."""
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": len(_WORDS) + 1,
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": True,
        "eos_token_id": 1 if ends else len(_WORDS),
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _TEMPLATE, "pad_token": "?"}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | ({"eos_token": "<end>"} if ends else {})))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(_WORDS)}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))

    rng = np.random.default_rng(0)
    tensors = {
        source: np.asarray(rng.normal(float("norm" in name), 0.02, weight.shape[weight.stacked :]), np.float32)
        for name, weight in weights.table(Architecture.from_config(config)).items()
        for source in weight.sources
    }
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return str(folder)
