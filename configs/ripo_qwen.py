"""RIPO's maths recipe (arXiv 2607.10169) on Qwen3-1.7B-Base. For 4B or 8B, set model.path."""

from typing import Any

import ml_collections

from ripo_jax.config import base

# The paper's baselines have no KL term, and otherwise their own defaults. Unconfirmed: whether its DAPO had dynamic
# sampling, its overlong buffer (here a fifth of the limit), whether its DCPO smoothed advantages, and Clip-Cov's eps.
OBJECTIVES: dict[str, dict[str, Any]] = {
    "grpo": {"dual_clip": 3.0, "agg": "token_mean"},  # the released script's dual clip; the paper's may be 10
    "dapo": {"dual_clip": 10.0},  # unconfirmed: verl's default is 3
}


def get_config(objective: str = "ripo") -> ml_collections.ConfigDict:
    config = base(objective, **OBJECTIVES.get(objective, {}))
    config.steps = 300
    config.model.path = "Qwen/Qwen3-1.7B-Base"
    config.task.train = "dapo_math_17k"
    config.task.eval = "aime24,aime25,amc23,hmmt25,brumo25,cmimc25,smt25"
    config.task.answer_format = "answer_line"  # what DAPO's prompts ask for, when they come from a local copy
    config.task.workers = 8
    config.rollout.prompts = 128
    config.rollout.group_size = 8
    config.rollout.max_prompt_tokens = 1024
    config.rollout.max_new_tokens = 15360  # the released script's; the paper says 16,384
    config.rollout.temperature = 1.0
    config.train.minibatch_prompts = 16
    config.train.learning_rate = 1e-6
    config.eval.every = 20  # unconfirmed, and so is sampling as in training
    config.eval.samples = 8
    return config
