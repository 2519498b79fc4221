"""The losses without `Trainer`. Run it as `python examples/losses_in_another_trainer.py [OBJECTIVE]`.

The policy is a table of logits, for each prompt and position. An answer is right if it repeats its prompt's number.
It has no critic, so OBJECTIVE is any name but ppo.
"""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ripo_jax import objectives

PROMPTS = 4
GROUP = 16
LENGTH = 2
VOCAB = 4
objective = objectives.make(sys.argv[1] if sys.argv[1:] else "ripo")
optimizer = optax.adam(0.03)


def log_probs(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    """[Q, G, T], for logits [Q, 1, T, V]."""
    return jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[..., None], axis=-1)[..., 0]


def loss(logits: jax.Array, tokens: jax.Array, batch: objectives.Batch) -> jax.Array:
    entropy = -jnp.sum(jax.nn.softmax(logits) * jax.nn.log_softmax(logits), axis=-1)  # for an entropy bonus
    return objective(log_probs(logits, tokens), batch.replace(entropy=jnp.broadcast_to(entropy, tokens.shape)))[0]


@jax.jit
def update(logits: jax.Array, state: Any, tokens: jax.Array, batch: objectives.Batch) -> tuple[Any, Any]:
    change, state = optimizer.update(jax.grad(loss)(logits, tokens, batch), state)
    return optax.apply_updates(logits, change), state


logits = jnp.zeros((PROMPTS, 1, LENGTH, VOCAB))
state = optimizer.init(logits)
reference = logits
kept = objective.initial_state(PROMPTS)
for step in range(41):
    tokens = jax.random.categorical(jax.random.key(step), logits, shape=(PROMPTS, GROUP, LENGTH))
    rewards = jnp.all(tokens == jnp.arange(PROMPTS)[:, None, None], axis=-1).astype(jnp.float32)
    batch = objectives.Batch(old_logp=log_probs(logits, tokens), mask=jnp.ones(tokens.shape), rewards=rewards)
    # Only some objectives need these three lines.
    batch = batch.replace(ref_logp=log_probs(reference, tokens), max_len=LENGTH, key=jax.random.key(-1 - step))
    batch = objective.prepare(batch.replace(problems=jnp.arange(PROMPTS), state=kept))
    kept = batch.state
    for _ in range(4):  # after the first, the policy has moved, and the clip or the constraint can act
        logits, state = update(logits, state, tokens, batch)
    if step % 10 == 0:
        print(f"step {step}: reward {rewards.mean():.3f}")
