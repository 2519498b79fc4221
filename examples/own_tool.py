"""Trains with a tool of your own. Run it as `python examples/own_tool.py [KEY=VALUE ...]`.

The quickstart's model is too small to take up a tool from an instruction; set model.path to a larger one.
"""

import re
import sys

import ripo_jax
from ripo_jax import config_files


def add(text: str, problem: ripo_jax.Problem) -> str:
    """The model writes <add>12 + 30</add>, and gets <result>42</result>. Its text is parsed, and never executed."""
    return str(sum(map(int, re.findall(r"\d{1,9}", text))))


settings = {
    "tool.max_calls": 1,
    "task.system_prompt": "To add numbers, write <add>1 + 2</add>. You will get <result>3</result>.",
    "rollout.max_prompt_tokens": 80,
    "rollout.max_new_tokens": 32,
    "steps": 2,
    "eval.every": 0,
}
overrides = dict(word.split("=", 1) for word in sys.argv[1:])
config = config_files.load("quickstart", settings | overrides)

with ripo_jax.Trainer(config, tool=add) as trainer:
    for row in trainer.run():
        print(f"step {row['step']}: reward {row['reward']:.3f}, {row['tool_calls']:.2f} calls an answer")
