from ripo_jax.config import base


def get_config():
    config = base("ripo")
    config.steps = 1
    config.model.path = "model"
    config.task.update(train="sums.jsonl", eval="held_out.jsonl", answer_format="last_number", workers=1)
    config.rollout.update(prompts=2, spare_prompts=2, group_size=4, max_prompt_tokens=20, max_new_tokens=20, slots=8)
    config.train.update(minibatch_prompts=2, microbatch_tokens=64)
    config.eval.update(samples=4, max_new_tokens=2)
    config.log.update(report=False, rollout_share=0.0)
    return config
