"""verl's `char_count` recipe (verl 5a5fe9d): SmolLM2-135M-Instruct learns to count a letter, by `sft` and then GRPO.

Run `char_count:sft`, and then `char_count` with that run as model.path. docs/recipes.md has the published scores.
"""

from typing import Any

import ml_collections

from ripo_jax.config import base

OBJECTIVES: dict[str, dict[str, Any]] = {"grpo": {"dual_clip": 3.0, "agg": "token_mean"}}  # verl's GRPO


def get_config(objective: str = "grpo") -> ml_collections.ConfigDict:
    config = base(objective, **OBJECTIVES.get(objective, {}))
    config.model.path = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.task.train = "char_count"
    config.task.eval = "char_count_test"
    config.rollout.max_prompt_tokens = 128
    config.rollout.max_new_tokens = 128
    config.eval.every = 10
    config.eval.samples = 1
    config.eval.temperature = 0.0  # verl's default
    if objective == "sft":
        config.epochs = 3
        config.rollout.prompts = 256
        config.train.minibatch_prompts = 256
        # The defaults of verl's SFT trainer. Unconfirmed: that they were the same at that commit.
        config.train.learning_rate = 1e-5
        config.train.adam_beta2 = 0.95
        config.train.warmup_steps = 10
        config.train.schedule = "cosine"
    else:
        config.epochs = 2
        config.rollout.prompts = 128
        config.rollout.group_size = 8
        config.train.minibatch_prompts = 16
        config.train.learning_rate = 1e-6
    return config
