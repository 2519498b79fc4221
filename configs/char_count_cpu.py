"""`char_count`, cut to under an hour on 2 cores: far fewer problems, at higher learning rates."""

import ml_collections

from ripo_jax.config_files import recipe


def get_config(objective: str = "grpo") -> ml_collections.ConfigDict:
    config = recipe("char_count", objective)
    config.epochs = None
    config.task.system_prompt = ""  # the template's own would be a fifth of the tokens
    config.checkpoint.keep = 1
    if objective == "sft":
        config.steps = 60
        config.rollout.prompts = 16
        config.train.minibatch_prompts = 16
        config.train.learning_rate = 1e-4
        config.train.warmup_steps = 6
        config.eval.every = 0  # RL begins by evaluating this model
    else:
        config.steps = 40
        config.rollout.prompts = 8
        config.train.minibatch_prompts = 4
        config.train.learning_rate = 5e-6
        config.eval.every = 40
    return config
