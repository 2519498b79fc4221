"""transformers' `generate` in batches that each run to their longest answer. It reads its job from standard input."""

import importlib.metadata
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers


def measure(job: dict[str, Any]) -> dict[str, Any]:
    torch.set_num_threads(job["threads"])
    model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype="float32", attn_implementation="sdpa")
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"], padding_side="left")

    def generate(batch: slice, length: int) -> int:
        inputs = tokenizer.pad({"input_ids": job["prompts"][batch]}, return_tensors="pt")
        sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "eos_token_id": None}
        tokens = model.generate(**inputs, **sampling, max_new_tokens=length, pad_token_id=0)  # type: ignore[misc]
        return tokens.shape[1] - inputs["input_ids"].shape[1]

    batches = [slice(first, first + job["slots"]) for first in range(0, len(job["prompts"]), job["slots"])]
    generate(batches[0], 4)
    start = time.perf_counter()
    steps = [generate(batch, max(job["lengths"][batch])) for batch in batches]
    return {
        "seconds": [time.perf_counter() - start],
        "tokens": sum(
            min(n, drawn) for batch, drawn in zip(batches, steps, strict=True) for n in job["lengths"][batch]
        ),
        "decode_steps": sum(steps),
        "versions": {name: importlib.metadata.version(name) for name in ("transformers", "torch")},
    }


if __name__ == "__main__":
    job = json.load(sys.stdin)
    Path(job["out"]).write_text(json.dumps(measure(job)))
