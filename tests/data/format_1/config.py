from ripo_jax.config import base


def get_config(objective="ripo"):
    config = base(objective)
    config.steps = 2
    config.model.path = "model"
    config.task.train = config.task.eval = "problems.jsonl"
    config.task.reward = "reward.py:signed"
    config.task.require_finished = True
    config.task.workers = 1
    config.rollout.prompts = config.rollout.group_size = config.eval.samples = 4
    config.rollout.max_prompt_tokens = 20
    config.rollout.max_new_tokens = 12
    config.rollout.slots = 8
    config.train.minibatch_prompts = 2
    config.train.microbatch_tokens = 32
    config.train.learning_rate = 1e-3
    config.log.report = False
    return config
