"""Makes `countdown_model`: a tokenizer, and a small transformer that has briefly imitated random play."""

import io
import json
import random
import signal
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy
import sentencepiece
import tqdm

from ripo_jax.models import weights
from ripo_jax.models.architecture import Architecture
from ripo_jax.models.transformer import Transformer, Weights
from ripo_jax.tasks import countdown

_SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4}
_SHAPE |= {"num_key_value_heads": 2, "max_position_embeddings": 64, "rope_theta": 100}
_PROMPT_TOKENS = 9  # BOS, five numbers, the arrow, the target and the colon
_PER_LENGTH = 8  # answers of each number of steps in a batch
_RATE = 6e-3


def make(folder: Path, steps: int = 6000) -> None:
    """Trains the model, and writes it to `folder` in Hugging Face format."""
    rng = random.Random(0)
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line for length in countdown.LEVELS for line in _lines(rng, length, 5000)),
        model_writer=proto,
        model_type="word",
        vocab_size=128,
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    tokenizer = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
    settings = {"model_type": "llama", "vocab_size": tokenizer.vocab_size(), "eos_token_id": tokenizer.eos_id()}
    arch = Architecture.from_config(settings | _SHAPE)
    trained = jax.device_get(_train(arch, tokenizer, rng, steps))
    tensors = {
        source: trained[name][layer] if weight.stacked else trained[name]
        for name, weight in weights.table(arch).items()
        for layer, source in enumerate(weight.sources)
    }
    (folder / "model.safetensors").write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))
    (folder / "config.json").write_text(json.dumps(settings | _SHAPE))
    (folder / "tokenizer.model").write_bytes(proto.getvalue())
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }} :")


def _lines(rng: random.Random, length: int, count: int) -> list[str]:
    return [" : ".join(countdown.demonstration(rng, length)) for _ in range(count)]


def _train(arch: Architecture, tokenizer: Any, rng: random.Random, steps: int) -> Weights:
    schedule = optax.warmup_cosine_decay_schedule(0, _RATE, steps // 60, steps, _RATE / 10)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule, b2=0.98, weight_decay=0.05))

    @jax.jit
    def step(now: Weights, state: Any, batch: list[jax.Array]) -> tuple[Any, Any]:
        updates, state = optimizer.update(jax.grad(_loss)(now, arch, batch), state, now)
        return optax.apply_updates(now, updates), state

    now = _initial(arch)
    state = optimizer.init(now)
    for _ in tqdm.trange(steps, desc="Making countdown_model, once", unit="step", mininterval=1):
        texts = (_lines(rng, length, _PER_LENGTH) for length in countdown.LEVELS)
        batch = [np.array([tokenizer.encode(text, add_bos=True, add_eos=True) for text in own]) for own in texts]
        now, state = step(now, state, batch)
    return now


def _initial(arch: Architecture) -> Weights:
    rng = np.random.default_rng(0)

    def draw(name: str, shape: tuple[int, ...]) -> np.ndarray:
        scale = 1 if name == "embedding" else 0.5 * shape[-1] ** -0.5
        return np.ones(shape) if "norm" in name else rng.normal(0, scale, shape)

    return {name: draw(name, weight.shape).astype(np.float32) for name, weight in weights.table(arch).items()}


def _loss(now: Weights, arch: Architecture, batch: list[jax.Array]) -> jax.Array:
    """The mean cross-entropy of the answers' tokens. Each array of the batch has rows of one length."""
    model = Transformer(
        arch, {name: list(now[name]) if w.stacked else now[name] for name, w in weights.table(arch).items()}
    )
    losses = []
    for tokens in batch:
        hidden = model(tokens[:, :-1], jnp.arange(tokens.shape[1] - 1)[None], _causal).hidden
        logits = hidden[:, _PROMPT_TOKENS - 1 :] @ model.head_matrix().T
        losses.append(optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, _PROMPT_TOKENS:]).ravel())
    return jnp.concatenate(losses).mean()


def _causal(q: jax.Array, k: jax.Array, v: jax.Array, cache: None, *_: Any) -> tuple[jax.Array, None]:
    return jax.nn.dot_product_attention(q, k, v, is_causal=True), cache


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the parent reports Ctrl-C
    make(Path(sys.argv[1]), *map(int, sys.argv[2:]))
