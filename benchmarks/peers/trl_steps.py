"""Whole steps of TRL's GRPOTrainer, in the peers' environment. It reads its job from standard input."""

import json
import sys
import time
from typing import Any

import datasets
import torch
import transformers
import trl

from benchmarks import turns
from benchmarks.peers import trl_setup


class Recorder(transformers.TrainerCallback):
    """Times each step, and waits between them."""

    def __init__(self, job: dict[str, Any]) -> None:
        self._job = job
        self._group_size = job["group_size"]

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._start = time.perf_counter()

    def parity(self, completions: list[Any], completion_ids: list[Any], number: list[int], **_: Any) -> list[float]:
        """The reward, which TRL asks for as soon as it has generated."""
        generated = time.perf_counter() - self._start
        rewards = [float(len(completion[0]["content"]) % 2) for completion in completions]
        groups = [slice(i, i + self._group_size) for i in range(0, len(rewards), self._group_size)]
        self._step: turns.Step = {
            "seconds_rollout": generated,
            "prompts": number[:: self._group_size],
            "lengths": [list(map(len, completion_ids[group])) for group in groups],
            "mixed": [len(set(rewards[group])) > 1 for group in groups],
        }
        return rewards

    def on_step_end(self, *_: Any, **__: Any) -> None:
        seconds = time.perf_counter() - self._start
        self._step.update(seconds=seconds, seconds_update=seconds - self._step["seconds_rollout"])
        turns.hand_over(self._job, self._step | {"versions": trl_setup.VERSIONS})


def main(job: dict[str, Any]) -> None:
    torch.set_num_threads(job["threads"])
    chats = [[{"role": "user", "content": question}] for question in job["questions"]]
    settings = trl_setup.config(
        job["workdir"],
        per_device_train_batch_size=job["rows"],
        gradient_accumulation_steps=len(chats) * job["group_size"] // job["rows"],
        num_generations=job["group_size"],
        max_completion_length=job["new_tokens"],
        temperature=1.0,
        beta=0.0,
        loss_type="grpo",
        learning_rate=1e-6,
        weight_decay=0.01,
    )
    recorder = Recorder(job)
    problems = datasets.Dataset.from_dict({"prompt": chats, "number": list(range(len(chats)))})
    trainer = trl.GRPOTrainer(job["model"], recorder.parity, settings, problems, callbacks=[recorder])
    if trainer.processing_class.apply_chat_template(chats, add_generation_prompt=True)["input_ids"] != job["prompts"]:
        sys.exit("TRL's prompts do not have the same tokens as ours.")
    trainer.train()


if __name__ == "__main__":
    main(json.load(sys.stdin))
