"""RIPO's search experiment: Qwen3-8B-Base under Search-R1's protocol. Set search.url or search.corpus.

The paper names the model and the data. All else is unconfirmed: limits are Search-R1's, the rest is the maths recipe.
"""

import ml_collections

from ripo_jax.config_files import recipe


def get_config(objective: str = "ripo") -> ml_collections.ConfigDict:
    config = recipe("ripo_qwen", objective)
    config.model.path = "Qwen/Qwen3-8B-Base"
    config.task.train = "nq_hotpotqa"
    config.task.eval = "triviaqa,popqa,hotpotqa,2wikimultihopqa"
    config.task.reward = "search"
    config.task.workers = 2
    config.tool.name = "search"
    config.tool.max_calls = 4
    config.tool.turn_tokens = 500
    config.tool.reply_tokens = 500
    config.rollout.max_prompt_tokens = 512  # the instruction and a question take about 200
    config.rollout.max_new_tokens = 3584  # so that the context stays at 4,096
    if config.objective.get("overlong_factor"):
        config.objective.max_len = 2500  # the penalty counts only the model's own tokens, in five turns at most
    config.eval.every = 100  # the four sets hold 45,561 questions
    config.eval.samples = 1
    config.eval.temperature = 0.0
    return config
