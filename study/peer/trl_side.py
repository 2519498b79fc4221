"""TRL's GRPOTrainer, in the peers' environment. It reads its job from standard input, and waits after each step.

A step is a generation and its updates. With `job["replay"]` it trains on those steps of ours, and samples nothing.
"""

import json
import sys
import time
from typing import Any
from unittest import mock

import datasets
import torch
import transformers
import trl

from benchmarks import turns
from benchmarks.peers import trl_setup
from study.peer.reward import ends_in


class Recorded(trl.GRPOTrainer):
    """Keeps each generation, and changes nothing."""

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        self.generation = super()._generate_and_score_completions(inputs)
        return self.generation


class Steps(transformers.TrainerCallback):
    """Gives the rewards, and hands each step over."""

    trainer: Recorded

    def __init__(self, job: dict[str, Any]) -> None:
        self._job = job
        self._done = 0
        self._updates: list[dict[str, float]] = []
        self._rewards: list[float] = []

    def replayed(self, *_: Any) -> dict[str, Any]:
        step = self._job["replay"][self._done]
        return {"prompt_ids": step["prompt_ids"], "completion_ids": step["completion_ids"], "logprobs": None}

    def reward(self, completions: list[str], completion_ids: list[list[int]], gold: list[str], **_: Any) -> list[float]:
        if "replay" in self._job:
            self._rewards = self._job["replay"][self._done]["rewards"]
        else:
            end = self.trainer.processing_class.eos_token_id
            answers = zip(completions, completion_ids, gold, strict=True)
            self._rewards = [ends_in(text, right) if ids[-1] == end else 0.0 for text, ids, right in answers]
        return self._rewards

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._start = time.perf_counter()

    def on_log(self, *_: Any, **event: Any) -> None:
        """TRL logs after each update."""
        self._updates.append(event["logs"])
        if len(self._updates) < self._job["updates"]:
            return
        seconds = time.perf_counter() - self._start
        self._done += 1
        if self._done in self._job["export_after"]:
            self.trainer.save_model(f"{self._job['exports']}/{self._done}")
        turns.hand_over(self._job, self._step() | {"seconds": seconds})
        self._updates = []
        self._start = time.perf_counter()

    def _step(self) -> turns.Step:
        generation = self.trainer.generation
        rows = zip(generation["old_per_token_logps"], generation["completion_mask"].bool(), strict=True)
        return {
            "logp": [logp[mask].tolist() for logp, mask in rows],
            "rewards": self._rewards,
            "grad_norm": [update["grad_norm"] for update in self._updates],
            "clipped": [update["clip_ratio/region_mean"] for update in self._updates],
            "versions": trl_setup.VERSIONS,
        }


def main(job: dict[str, Any]) -> None:
    torch.set_num_threads(job["threads"])
    settings = trl_setup.config(job["workdir"], logging_steps=1, **job["settings"])
    steps = Steps(job)
    problems = datasets.Dataset.from_dict({"prompt": job["prompts"], "gold": job["golds"]})
    replayed = steps.replayed if "replay" in job else None
    steps.trainer = Recorded(job["model"], steps.reward, settings, problems, callbacks=[steps], rollout_func=replayed)
    if steps.trainer.processing_class(job["prompts"])["input_ids"] != job["prompt_ids"]:
        sys.exit("TRL's prompts do not have the same tokens as ours.")
    if replayed or job.get("whole_groups"):  # TRL deals a generation's answers out to its updates at random
        mock.patch("trl.trainer.grpo_trainer.shuffle_sequence_dict", lambda generation: generation).start()
    if job.get("trains_pad"):  # transformers gives the pad token's embedding none, though it ends SmolLM2's turns
        steps.trainer.model.get_input_embeddings().padding_idx = None
    steps.trainer.train()


if __name__ == "__main__":
    main(json.load(sys.stdin))
