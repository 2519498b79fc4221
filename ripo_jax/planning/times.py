"""Lower bounds on the time of a step and of a whole run, at the vendor's peak speeds.

They count arithmetic and reads of memory. They leave out padding, communication, grading, compiling and saving.
"""

import contextlib
import math
from typing import Any, NamedTuple

import numpy as np

from ripo_jax.config import Config
from ripo_jax.core.errors import UserError
from ripo_jax.core.source_names import HOLDOUT
from ripo_jax.models import costs
from ripo_jax.planning.layout import Layout, sizes_beside
from ripo_jax.sampler.sizes import Sizes
from ripo_jax.sampler.speculation import Acceptance, PassTime
from ripo_jax.tasks import mixture, sources
from ripo_jax.tasks import prompts as prompt_sources
from ripo_jax.tasks.catalogue import KNOWN


class MeanPass(NamedTuple):
    """A replica's passes in one rollout, and what the mean one is like."""

    number: float
    rows: float
    context: float  # cached tokens that it reads
    proposals: int
    tokens_per_pass: float  # for each answer


def step(layout: Layout, prompts: np.ndarray, answers: np.ndarray) -> dict[str, float] | None:
    """Each phase's seconds, with every group mixed. None for a chip whose speeds are unknown."""
    if not (layout.machines.chip.flops and layout.machines.chip.bandwidth):
        return None
    objective = layout.objective
    gradient = 2 if layout.arch.lora_rank else 3
    passes = gradient * (1 + objective.needs_critic) + layout.recompute_old + objective.needs_reference
    rollout = {} if layout.config.is_supervised else {"rollout": _sampling(layout, layout.sizes, prompts, answers)}
    return rollout | {"update": passes * _forward(layout, prompts, answers)}


def run(layout: Layout, step_seconds: float, prompt: int, median: int) -> dict[str, Any]:
    """From the first step to the last. Evaluation's prompts and answers are taken to be as long as training's."""
    config = layout.config
    every = config.eval.every
    sizes = [_problems(config, name) for name in config.task.train_sources] if config.epochs else [None]
    steps = config.steps
    if config.epochs and None not in sizes:
        steps = mixture.steps_for(config.epochs, sum(filter(None, sizes)), config.rollout.prompts)
    counts = {name: _problems(config, name) for name in config.eval_sources} if every else {}
    problems = sum(filter(None, counts.values()))
    evaluations = len(range(0, steps, every)) + 1 if counts else 0  # the last step has one too
    hours = {
        "training": steps * step_seconds / 3600,
        "evaluation": evaluations * _evaluation(layout, problems, prompt, median) / 3600 if problems else 0.0,
    }
    return {
        "steps": steps,
        "uncounted_epochs": bool(config.epochs) and None in sizes,
        "evaluations": evaluations,
        "eval_problems": problems,
        "uncounted_sources": [name for name, count in counts.items() if count is None],
        "least_hours": hours,
        "least_chip_hours": sum(hours.values()) * layout.machines.chips,
    }


def _problems(config: Config, name: str) -> int | None:
    """A source's size, if it can be had without a download."""
    own = config.of_source(name)
    if name.startswith(HOLDOUT):
        return own.task.holdout
    held = own.task.holdout if name in config.task.train_sources else 0
    path = config.path_of(name)
    known = KNOWN.get(path)
    if known and known.repo:
        return known.rows and known.rows - held
    if ":" not in path:  # not hf:, tfds:, gym: or gs://
        with contextlib.suppress(UserError):  # the file may be only on the machines that are planned for
            return len(sources.load(path, prompt_sources.row_format(own.task)).problems) - held
    return None


def _evaluation(layout: Layout, problems: int, prompt: int, median: int) -> float:
    config = layout.config
    limit = config.eval.max_new_tokens or config.rollout.max_new_tokens
    count = problems * config.eval.samples
    sizes = sizes_beside(
        config.rollout, layout.arch, layout.machines, layout.dtype, layout.resident, count, prompt + limit
    )
    answers = costs.long_tailed((problems, config.eval.samples), median, limit)
    return _sampling(layout, sizes, np.full(problems, prompt), answers)


def _forward(layout: Layout, prompts: np.ndarray, answers: np.ndarray) -> float:
    machines = layout.machines
    assert machines.chip.flops
    return costs.forward_flops(layout.arch, prompts, answers) / (machines.devices * machines.chip.flops)


def _sampling(layout: Layout, sizes: Sizes, prompts: np.ndarray, answers: np.ndarray) -> float:
    """Prefill, and then passes that all have the mean batch. Uneven ones would take longer."""
    passes = mean_pass(layout, sizes, prompts, answers)
    time = PassTime.of(layout.arch, layout.machines.chip, layout.dtype, sizes.tensor, sizes.spread)
    prefill = _forward(layout, prompts, np.ones((len(prompts), 1)))
    return prefill + passes.number * time.seconds(passes.rows, passes.context, passes.proposals)


def mean_pass(layout: Layout, sizes: Sizes, prompts: np.ndarray, answers: np.ndarray) -> MeanPass:
    """The fewest passes that the longest answer, the slots and the cache allow, if proposals are right as usual."""
    replicas = layout.machines.devices // sizes.tensor
    tokens = answers.sum() / replicas
    cached = costs.cached_tokens_read(prompts, answers) / replicas
    steps = float(max(answers.max(), tokens / sizes.slots, cached / (sizes.pages * sizes.page_size)))
    proposals = layout.most_speculation(sizes).proposals(math.ceil(tokens / steps), cached / steps, Acceptance())
    gain = Acceptance().tokens_per_pass(proposals)
    return MeanPass(steps / gain, float(tokens / steps), cached / steps, proposals, gain)
