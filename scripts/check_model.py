"""Compares a model with transformers' on its real weights, in float32: logits, and the sampler's greedy answers.

    python scripts/check_model.py HuggingFaceTB/SmolLM3-3B

It needs `pip install -e ".[oracle]"`, and memory for one copy of the weights, since the two sides take turns.
"""

import argparse
import concurrent.futures
import dataclasses
import multiprocessing
import sys
from typing import Any, NamedTuple

import numpy as np

_QUESTIONS = ("Why is the sky blue? Answer in one sentence.", "Compute 17 + 25, and explain each step.")
_NEW_TOKENS = 24
_TOLERANCE = 1e-3


class Answer(NamedTuple):
    prompt: list[int]
    logits: np.ndarray  # after each of the prompt's tokens
    tokens: list[int]
    logp: np.ndarray


def _ours(path: str, repeats: int) -> list[Answer]:
    import jax

    from ripo_jax import config
    from ripo_jax.models import attention, head, weights
    from ripo_jax.planning import placed_model
    from ripo_jax.sampler.sampler import Sampler
    from ripo_jax.storage.hub import ModelFiles

    settings = config.Config(model=config.Model(path, dtype="float32"))
    placed = placed_model.for_sampling(settings, ModelFiles(path), jax.devices()[:1])
    model = weights.load(placed.files, placed.arch, placed.mesh)
    prompts = [placed.tokenizer.prompt([{"role": "user", "content": text * repeats}])[1] for text in _QUESTIONS]
    longest = max(map(len, prompts)) + _NEW_TOKENS
    sizes = placed.sampler(settings.rollout, config.Eval(), len(prompts), longest).sizes
    sizes = dataclasses.replace(sizes, unrolled=False)  # or the sampler would hold a second copy of the weights
    sampler = Sampler(placed.arch, placed.mesh, placed.dtype, placed.sampling(temperature=0, top_p=1), sizes)
    groups = sampler.generate(model, prompts, 1, _NEW_TOKENS, jax.random.key(0))

    @jax.jit
    def logits(model: Any, tokens: jax.Array) -> jax.Array:
        length = len(tokens)
        attend = attention.packed(jax.numpy.full((1, length), length))
        hidden = model(tokens[None], np.arange(length)[None], attend).hidden[0]
        return head.Distribution(placed.tokenizer.size).logits(hidden, model.head_matrix())[:, : placed.tokenizer.size]

    return [
        Answer(prompt, np.asarray(logits(model, np.array(prompt))), episode.tokens.tolist(), episode.logp)
        for prompt, (episode,) in zip(prompts, groups, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hub id or a folder")
    parser.add_argument("--repeats", type=int, default=1, help="of each question in its prompt, to outgrow a window")
    given = parser.parse_args()
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        answers = process.submit(_ours, given.model, given.repeats).result()

    import torch
    import transformers

    theirs = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
    agree = True
    for answer in answers:
        length, ids = answer.logits.shape
        with torch.no_grad():
            logits = theirs(torch.tensor([answer.prompt + answer.tokens[:-1]])).logits[0, :, :ids]
        logp, best = logits[length - 1 :].log_softmax(-1).max(-1)
        gaps = [np.abs(logits[:length].numpy() - answer.logits).max(), np.abs(logp.numpy() - answer.logp).max()]
        is_same = best.tolist() == answer.tokens
        print(
            f"A prompt of {length} tokens: logits differ by {gaps[0]:.1e}. Its {len(answer.tokens)} greedy tokens "
            f"{'are the same' if is_same else 'DIFFER'}, and their log-probabilities differ by {gaps[1]:.1e}."
        )
        agree &= is_same and all(gap < _TOLERANCE for gap in gaps)
    sys.exit(0 if agree else f"They do not agree within {_TOLERANCE}.")


if __name__ == "__main__":
    main()
