"""The sizes and prompts of the CPU benchmark, and the command line that gives them to the trainer."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ripo_jax.models import costs
from ripo_jax.models.architecture import Architecture
from ripo_jax.models.tokenizer import Tokenizer
from ripo_jax.storage.hub import ModelFiles
from ripo_jax.tasks import sources


class Shape(NamedTuple):
    prompts: int
    group_size: int
    new_tokens: int

    def __str__(self) -> str:
        return f"{self.prompts} prompts × {self.group_size} answers of up to {self.new_tokens} tokens"


@dataclasses.dataclass(frozen=True)
class Sizes:
    long: Shape = Shape(4, 8, 128)
    short: Shape = Shape(8, 8, 16)
    ragged: Shape = Shape(256, 1, 512)
    ragged_median: int = 48
    ragged_slots: int = 32
    scaling: Shape = Shape(8, 8, 100)
    thin_width: int = 128
    matrix: int = 2048  # the side of the product that measures the machine
    memory_steps: int = 40


TOY = Sizes(Shape(4, 8, 8), Shape(4, 4, 4), Shape(12, 1, 16), 4, 4, Shape(2, 4, 4), 16, 128, 8)


def first_questions(source: str, count: int) -> list[str]:
    """Without the instruction that a known source appends."""
    problems = sources.load(source).problems[:count]
    return [problem.prompt.removesuffix(sources.BOX_INSTRUCTION).rstrip() for problem in problems]


def additions(count: int) -> list[str]:
    problems = sources.load("arithmetic").problems
    return [problems[i].prompt for i in np.random.default_rng(0).permutation(len(problems))[:count]]


class Workload:
    """A model, and the questions that every step asks of it."""

    def __init__(self, model: str, shape: Shape, questions: Sequence[str], system_prompt: str = "default") -> None:
        self.model = model
        self.shape = shape
        self.questions = questions
        self._system_prompt = system_prompt
        files = ModelFiles(model)
        self.arch = Architecture.from_config(files.json("config.json", required=True))
        tokenizer = Tokenizer(files)
        texts = [tokenizer.template.prompt([{"role": "user", "content": text}], system_prompt) for text in questions]
        self.prompts = [tokenizer.encode_prompt(text) for text in texts]

    def argv(self, folder: Path, objective: str, settings: dict[str, object]) -> list[str]:
        """For one update a step, unless `settings` differ. It writes the problems, whose answers are their numbers."""
        file = folder / "problems.jsonl"
        rows = ({"prompt": question, "answer": i} for i, question in enumerate(self.questions))
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        own = {
            "model.path": self.model,
            "task.train": file,
            "task.system_prompt": self._system_prompt,
            "rollout.prompts": self.shape.prompts,
            "rollout.group_size": self.shape.group_size,
            "rollout.max_prompt_tokens": max(map(len, self.prompts)),
            "rollout.max_new_tokens": self.shape.new_tokens,
            "train.minibatch_prompts": self.shape.prompts,
        }
        return [f"--config=benchmarks/recipe.py:{objective}", *flags(own | settings)]

    def forward_flops(self, numbers: Sequence[int], lengths: Sequence[Sequence[int]], chosen: object = True) -> float:
        """For answers of lengths [Q, G] to the prompts of these numbers, or only for the groups that are chosen [Q]."""
        prompts = np.array([len(self.prompts[int(number)]) for number in numbers])
        keep = np.full(len(prompts), chosen)
        return costs.forward_flops(self.arch, prompts[keep], np.array(lengths)[keep])


def flags(settings: dict[str, object]) -> list[str]:
    return [f"--config.{key}={value}" for key, value in settings.items()]
