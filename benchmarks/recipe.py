"""The config of every measurement but `launch`: the defaults in float32, and nothing besides training steps."""

from pathlib import Path

import ml_collections

from ripo_jax.config import base


def get_config(objective: str = "grpo") -> ml_collections.ConfigDict:
    config = base(objective)
    config.steps = 1_000_000  # the benchmark ends the process when it has its timings
    config.model.dtype = "float32"
    config.task.reward = f"{Path(__file__).with_name('reward.py')}:parity"
    config.eval.every = 0
    config.checkpoint.every = 0
    config.checkpoint.minutes = 0
    config.log.rollout_share = 1.0
    return config
