"""Every objective raises the reward of a tiny model, through the real trainer."""

import jax
import numpy as np
import pytest
import tiny

from ripo_jax import objectives
from ripo_jax.training import loop

QUICK = ("ripo", "disco", "ppo")  # one for each way through the learner


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in objectives.NAMES]
)
def test_reward_rises(name, model_dir, tmp_path):
    changes = {"steps": 10, "rollout__group_size": 8, "rollout__max_new_tokens": 4, "train__learning_rate": 2e-3}
    config = tiny.run_config(model_dir, tmp_path, name, "has_a", train__microbatch_tokens=16, **changes)
    rewards = [row["reward"] for row in loop.train(config, tmp_path / "run", devices=jax.devices()[:1])]
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.3, rewards
