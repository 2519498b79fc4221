"""Starts either trainer on the quickstart, with TRL's settings derived from our config."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks import processes
from ripo_jax import Trainer, config_files
from ripo_jax.config import Config

Settings = Mapping[str, Any]


def ours(settings: Settings, exports: Path, export_after: Sequence[int], **more: Any) -> processes.Steps:
    """`settings` change the quickstart. The model after step N of `export_after` goes to `exports/N`."""
    job = {"settings": {**settings, "eval.every": 0}, "exports": str(exports), "export_after": export_after}
    return processes.steps([sys.executable, "-m", "study.peer.our_side"], job | more)


def trl(settings: Settings, loss: Settings, exports: Path, export_after: Sequence[int], **more: Any) -> processes.Steps:
    """The same, where `loss` has the keys of TRL's config that stand for our objective."""
    config = config_files.load("quickstart", {**settings, "eval.every": 0})
    with Trainer(config) as trainer:  # it loads no weights
        problems = list(trainer.prompts)
    job = {
        "model": config.model.path,
        "settings": _translated(config) | dict(loss),
        "updates": config.rollout.prompts // config.train.minibatch_prompts,
        "prompts": [group.prompt_text for group in problems],  # as text, to which TRL adds no template
        "prompt_ids": [group.prompt.tolist() for group in problems],
        "golds": [str(group.problem.answer) for group in problems],
        "threads": processes.cores(),
        "exports": str(exports),
        "export_after": export_after,
    }
    return processes.steps([str(processes.peer_python()), "-m", "study.peer.trl_side"], job | more)


def _translated(config: Config) -> dict[str, Any]:
    rollout, train = config.rollout, config.train
    return {
        "seed": config.seed,
        "num_generations": rollout.group_size,
        "generation_batch_size": rollout.prompts * rollout.group_size,
        "per_device_train_batch_size": train.minibatch_prompts * rollout.group_size,
        "max_completion_length": rollout.max_new_tokens,
        "temperature": rollout.temperature,
        "learning_rate": train.learning_rate,
        "weight_decay": train.weight_decay,
        "max_grad_norm": train.grad_clip,
    }
