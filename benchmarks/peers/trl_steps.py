"""Whole steps of TRL's GRPOTrainer, in the peers' environment. It reads its job from standard input."""

import importlib.metadata
import json
import sys
import time
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl


class Recorder(transformers.TrainerCallback):
    def __init__(self, group_size: int) -> None:
        self.steps: list[dict[str, Any]] = []
        self._group_size = group_size

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._start = time.perf_counter()

    def parity(self, completions: list[Any], completion_ids: list[Any], number: list[int], **_: Any) -> list[float]:
        """The reward, which TRL asks for as soon as it has generated."""
        generated = time.perf_counter() - self._start
        rewards = [float(len(completion[0]["content"]) % 2) for completion in completions]
        groups = [slice(i, i + self._group_size) for i in range(0, len(rewards), self._group_size)]
        self.steps.append(
            {
                "seconds_rollout": generated,
                "prompts": number[:: self._group_size],
                "lengths": [list(map(len, completion_ids[group])) for group in groups],
                "mixed": [len(set(rewards[group])) > 1 for group in groups],
            }
        )
        return rewards

    def on_step_end(self, *_: Any, **__: Any) -> None:
        seconds = time.perf_counter() - self._start
        step = self.steps[-1]
        step.update(seconds=seconds, seconds_update=seconds - step["seconds_rollout"])


def measure(job: dict[str, Any]) -> dict[str, Any]:
    torch.set_num_threads(job["threads"])
    chats = [[{"role": "user", "content": question}] for question in job["questions"]]
    settings = trl.GRPOConfig(
        job["workdir"],
        model_init_kwargs={"dtype": "float32", "attn_implementation": "sdpa"},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        pad_to_multiple_of=None,  # the default pads every row to 128 tokens, also on a CPU
        per_device_train_batch_size=job["rows"],
        gradient_accumulation_steps=len(chats) * job["group_size"] // job["rows"],
        num_generations=job["group_size"],
        max_completion_length=job["new_tokens"],
        temperature=1.0,
        beta=0.0,
        loss_type="grpo",
        learning_rate=1e-6,
        lr_scheduler_type="constant",
        weight_decay=0.01,
        max_steps=1 + job["repeats"],
        save_strategy="no",
        report_to="none",
    )
    recorder = Recorder(job["group_size"])
    problems = datasets.Dataset.from_dict({"prompt": chats, "number": list(range(len(chats)))})
    trainer = trl.GRPOTrainer(job["model"], recorder.parity, settings, problems, callbacks=[recorder])
    if trainer.processing_class.apply_chat_template(chats, add_generation_prompt=True)["input_ids"] != job["prompts"]:
        sys.exit("TRL's prompts do not have the same tokens as ours.")
    trainer.train()
    versions = {name: importlib.metadata.version(name) for name in ("trl", "transformers", "torch")}
    return {"steps": recorder.steps[1:], "versions": versions}


if __name__ == "__main__":
    job = json.load(sys.stdin)
    Path(job["out"]).write_text(json.dumps(measure(job)))
