"""RIPO's coding experiment: Qwen3-8B-Base on Eurus-2's code problems. It needs bubblewrap; see docs/code.md.

The paper names the model and the data. All else is unconfirmed, and follows its maths recipe unless it is set here.
"""

import ml_collections

from ripo_jax.config_files import recipe


def get_config(objective: str = "ripo") -> ml_collections.ConfigDict:
    config = recipe("ripo_qwen", objective)
    config.model.path = "Qwen/Qwen3-8B-Base"
    config.task.train = "eurus2_code"
    config.task.eval = "codeforces,codecontests,taco,apps"
    config.task.reward = "code"
    config.task.workers = 16
    config.rollout.max_prompt_tokens = 2048  # a statement with its examples is longer than a maths problem
    config.rollout.max_new_tokens = 14336  # so that the context stays at 16,384
    return config
