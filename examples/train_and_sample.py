"""Trains, evaluates and samples from Python. Run it as `python examples/train_and_sample.py [KEY=VALUE ...]`."""

import sys
import time

import ripo_jax
from ripo_jax import config_files

settings = {"steps": 4, "eval.every": 0, "eval.samples": 1}
config = config_files.load("quickstart:disco", settings | dict(word.split("=", 1) for word in sys.argv[1:]))
workdir = time.strftime("runs/from_python-%m%d-%H%M%S")  # in a folder that holds a run, `train` resumes it
ripo_jax.train(config, workdir)

for row in ripo_jax.evaluate(config, workdir):
    print(f"step {row['step']}: {row['avg']:.1%} of {row['source']}")

policy = ripo_jax.load_policy(workdir)
(samples,) = policy.sample(["Compute 17 + 25. Reply with only the number."], 4, max_new_tokens=16)
for sample in samples:
    print(f"{sample.text!r}, with log-probability {sample.logp.sum():.2f}")
