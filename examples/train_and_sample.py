"""Trains on rows in memory, evaluates and samples. Run it as `python examples/train_and_sample.py [KEY=VALUE ...]`."""

import random
import sys

import ripo_jax
from ripo_jax import config_files

rows = [
    {"prompt": f"Compute {a} + {b}. Reply with only the number.", "answer": a + b}
    for a in range(10, 30)
    for b in range(30, 50)
]
random.Random(0).shuffle(rows)
held_out = rows[:16]

settings = {"steps": 4, "task.answer_format": "last_number", "eval.every": 0, "eval.samples": 1}
overrides = dict(word.split("=", 1) for word in sys.argv[1:])
config = config_files.load("quickstart:disco", settings | overrides)

# With workdir="runs/sums" it would also keep checkpoints and a report, and a second launch would resume.
with ripo_jax.Trainer(config, train=rows[16:], eval=held_out) as trainer:
    trainer.run()
    (result,) = trainer.evaluate()
    print(f"step {result['step']}: {result['avg']:.1%} of {result['problems']} held-out sums")
    print(trainer.generate(["Compute 17 + 25. Reply with only the number."], temperature=0))
