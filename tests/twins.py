"""Slow and plain versions of the fast paths: one padded row an answer, whole matrices, no cache."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import tiny


def causal_attention(q, k, v, cache, layer, window):
    distance = jnp.arange(q.shape[1])[:, None] - jnp.arange(q.shape[1])
    near = None if window is None else (distance < window.size) | ~window.applies
    return jax.nn.dot_product_attention(q, k, v, mask=near, is_causal=True), cache


def output(model, tokens, replayed):
    positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    return model(tokens, positions, causal_attention, replayed=replayed)


@jax.jit
def logits(model, tokens, replayed=None):
    return output(model, tokens, replayed).hidden @ model.head_matrix().T


@jax.jit
def routes(model, tokens, replayed=None):
    return output(model, tokens, replayed).routes


def padded(prompts, answers, width):
    """Rows of prompt and answer, and the index of the position that predicts each answer token."""
    tokens = np.zeros((len(answers), max(map(len, prompts)) + width), np.int32)
    for row, prompt, answer in zip(tokens, prompts, answers, strict=True):
        row[: len(prompt) + len(answer)] = [*prompt, *answer]
    return tokens, np.array([len(prompt) - 1 + np.arange(width) for prompt in prompts])


@functools.partial(jax.jit, static_argnames="temperature")
def scores(model, tokens, source, temperature=1.0, replayed=None):
    """Log-probs and entropies, [answers, width]."""
    rows = jnp.arange(len(tokens))[:, None]
    logp = jax.nn.log_softmax(logits(model, tokens, replayed)[rows, source, : tiny.VOCAB] / temperature)
    return jnp.take_along_axis(logp, tokens[rows, source + 1, None], -1)[..., 0], -(jnp.exp(logp) * logp).sum(-1)


def first_fit(prompts, lengths, length, attention, snug):
    """The packer's rows, as lists of (group, answer), by trying every row and counting its tokens anew."""

    def tokens(row):
        starts = {q for q, _ in row} if attention.shares_prompts else [q for q, _ in row]
        targets = sum(lengths[q][g] for q, g in row)
        return sum(prompts[q] for q in starts) + targets - len(row), targets

    rows = []
    for q in sorted(range(len(prompts)), key=lambda q: -max(lengths[q])):
        waiting, own = sorted(range(len(lengths[q])), key=lambda g: -lengths[q][g]), []
        while waiting:
            answer = q, waiting.pop(0)
            for row in own + rows:
                inputs, targets = tokens([*row, answer])
                rest = sum(lengths[q][g] - 1 for g in waiting) if snug and row not in own else 0
                if max(inputs + rest, targets) <= length and len(row) != attention.answers_per_row:
                    break
            else:
                rows.append(row := [])
            row.append(answer)
            if row not in own:
                own.append(row)
    return rows
