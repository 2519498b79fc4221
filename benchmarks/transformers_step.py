"""The accelerator benchmark's whole step, in transformers and torch. It reads its job from standard input.

As in `accelerator.step`: bfloat16 compute on float32 weights, old log-probs from the trainer, two AdamW updates, and
no rematerialisation. Sampling is one batch of `generate` on a bfloat16 copy; training rows are sorted by length, so
there is next to no padding.
"""

import copy
import json
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
import transformers

_MICROBATCH_TOKENS = 6144


class Step:
    def __init__(self, job: dict[str, Any]) -> None:
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        with self.device:
            self.model = transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.for_model(**job["model"])
            )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-6, fused=True)
        self.lengths = torch.tensor(job["lengths"]).flatten()
        self.prompts = torch.tensor(job["prompts"], device=self.device).repeat_interleave(len(job["lengths"][0]), 0)

    def __call__(self, lengths: torch.Tensor) -> dict[str, float]:
        start = time.perf_counter()
        tokens = (
            copy.deepcopy(self.model)
            .bfloat16()
            .eval()
            .generate(
                self.prompts,
                attention_mask=torch.ones_like(self.prompts),
                max_new_tokens=int(lengths.max()),
                do_sample=True,
                top_k=0,
                eos_token_id=None,
                pad_token_id=0,
            )
        )
        sampled = time.perf_counter()
        halves = [list(self._micro_batches(half, lengths)) for half in torch.arange(len(lengths)).chunk(2)]
        with torch.no_grad():
            old = [[self._logp(tokens, rows, lengths) for rows in half] for half in halves]
        for half, olds in zip(halves, old, strict=True):
            for rows, old_logp in zip(half, olds, strict=True):
                ratio = (self._logp(tokens, rows, lengths) - old_logp).exp()
                advantage = (2.0 * (rows % 2) - 1).to(self.device)[:, None]
                sizes = lengths[rows, None].to(self.device)
                mask = torch.arange(ratio.shape[1], device=self.device) < sizes
                gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
                (-(gain * mask / sizes).sum() / (len(lengths) / 2)).backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
        next(self.model.parameters()).flatten()[0].item()  # waits for the device
        return {"seconds": time.perf_counter() - start, "seconds_rollout": sampled - start}

    def _micro_batches(self, rows: torch.Tensor, lengths: torch.Tensor) -> Iterator[torch.Tensor]:
        rows = rows[lengths[rows].argsort(descending=True)]
        while len(rows):
            count = max(_MICROBATCH_TOKENS // (self.prompts.shape[1] + int(lengths[rows[0]])), 1)
            yield rows[:count]
            rows = rows[count:]

    def _logp(self, tokens: torch.Tensor, rows: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        longest = int(lengths[rows].max())
        chosen = tokens[rows, : self.prompts.shape[1] + longest]
        with torch.autocast(self.device.type, torch.bfloat16):
            logits = self.model(chosen[:, :-1], logits_to_keep=longest, use_cache=False).logits
        return logits.float().log_softmax(-1).gather(-1, chosen[:, -longest:, None])[..., 0]


if __name__ == "__main__":
    # cuDNN would plan its attention anew for every length of the cache.
    torch.backends.cuda.enable_cudnn_sdp(False)
    job = json.load(sys.stdin)
    if not (job["toy"] or torch.cuda.is_available()):
        print(json.dumps({"skipped": "torch has no GPU here"}))
        sys.exit()
    step = Step(job)
    step(step.lengths.clamp(max=8))  # loads the kernels and creates the optimizer's state
    print(json.dumps(step(step.lengths)))
