"""DisCO's recipe (arXiv 2505.12366) on DeepSeek-R1-Distill-Qwen-1.5B.

For -Qwen-7B or -Llama-8B, set model.path, steps=1000 and train.learning_rate=1e-6 (unconfirmed for 8B).
"""

from typing import Any

import ml_collections

from ripo_jax.config import base
from ripo_jax.tasks.sources import BOX_INSTRUCTION

# Unconfirmed: the learning rate of the baselines, and TRPA's parameters, which keep their own defaults.
OBJECTIVES: dict[str, dict[str, Any]] = {
    "grpo": {"kl_coef": 0.001},  # unconfirmed: the default of the authors' repository
    "grpo_er": {"kl_coef": 0.001, "entropy_coef": 0.001},  # unconfirmed, likewise
    "dapo": {"dynamic_sampling": False, "overlong_buffer": 1024},  # the buffer and the dual clip are unconfirmed
}


def get_config(objective: str = "disco") -> ml_collections.ConfigDict:
    config = base(objective, **OBJECTIVES.get(objective, {}))
    config.steps = 1400
    config.model.path = "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B"
    config.task.train = "deepscaler"
    config.task.eval = "aime24,aime25,math500,amc83,minerva,olympiad_bench"
    config.task.instruction = BOX_INSTRUCTION  # for a local copy; prompts that have it already stay as they are
    config.task.require_think = True
    config.task.workers = 8
    config.rollout.prompts = 128
    config.rollout.group_size = 8
    config.rollout.max_prompt_tokens = 1024
    config.rollout.max_new_tokens = 8192
    config.rollout.temperature = 0.6
    config.train.minibatch_prompts = 32
    config.train.learning_rate = 2e-6
    config.eval.every = 200
    config.eval.samples = 16
    config.eval.temperature = 0.6
    config.eval.top_p = 0.95
    config.checkpoint.keep_every = 200
    return config
