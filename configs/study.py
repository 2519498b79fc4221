"""A small transformer, made on first use, learns to reach a target from five numbers, in about a minute on a CPU.

docs/study.md says how it was chosen. The results in study/results.jsonl hold for these values only.
"""

import ml_collections

from ripo_jax.config import base


def get_config(objective: str = "ripo") -> ml_collections.ConfigDict:
    config = base(objective)
    config.steps = 20
    config.model.path = "countdown_model"
    config.task.train = "countdown"
    config.task.eval = "countdown_test_1,countdown_test_2,countdown_test_3,countdown_test_4"  # by level
    config.task.reward = "countdown"
    config.task.require_finished = True
    config.task.workers = 1
    config.rollout.prompts = 192
    config.rollout.max_prompt_tokens = 9
    config.rollout.max_new_tokens = 30  # four steps take 24, where DAPO's length penalty begins
    config.rollout.slots = 256
    config.train.minibatch_prompts = 8  # 24 updates a step, in which GRPO's clip holds about 1% of the tokens
    config.train.learning_rate = 3e-4
    config.train.critic_learning_rate = 1e-3
    config.eval.every = 5
    config.eval.samples = 4
    config.checkpoint.every = 0
    config.checkpoint.keep = 1
    return config
