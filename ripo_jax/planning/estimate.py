"""A plan's figures, by arithmetic."""

import contextlib
import dataclasses
from typing import Any

import jax
import numpy as np

from ripo_jax import config as configs
from ripo_jax.cluster import hardware
from ripo_jax.core.errors import UserError
from ripo_jax.learner import batches
from ripo_jax.models import costs, weights
from ripo_jax.models.architecture import Architecture
from ripo_jax.planning import compiling, times
from ripo_jax.planning.layout import Layout, architecture
from ripo_jax.storage.hub import ModelFiles

USABLE = 0.92  # of a device's memory, since neither the estimate nor the compiler's peak counts fragmentation


def plan(config: configs.Config, devices: str | None, median: int | None, compile_too: bool) -> dict[str, Any]:
    """Bytes are per device. Times and padding are for long-tailed answers around `median` tokens."""
    rollout = config.rollout
    median = max(rollout.max_new_tokens // 4, 1) if median is None else median
    if not 1 <= median <= rollout.max_new_tokens:
        raise UserError(f"--median-tokens must be from 1 to rollout.max_new_tokens, which is {rollout.max_new_tokens}.")
    machines = hardware.named(devices) if devices else hardware.present(jax.devices())
    arch = architecture(config, ModelFiles(config.model.path).json("config.json", required=True))
    prompts = np.full(rollout.prompts, max(rollout.max_prompt_tokens // 4, 1))
    answers = costs.long_tailed((rollout.prompts, rollout.group_size), median, rollout.max_new_tokens)

    suggested = _suggestion(config, arch, machines, prompts, answers)
    try:
        layout = Layout(config, arch, machines)
    except UserError as error:
        if not suggested or config.mesh != configs.Mesh():
            raise
        raise UserError(f"{error}\nSuggested: --config.mesh.tensor={suggested['tensor']}") from error
    sizes = layout.sizes
    replicas = machines.devices // layout.sizes.tensor
    tokens = (sizes.pages - 1) * sizes.page_size
    seconds = times.step(layout, prompts, answers)
    passes = times.mean_pass(layout, sizes, prompts, answers)
    counts = {name: getattr(machines, name) for name in ("devices", "per_host", "chips", "slices")}
    return {
        "model": {
            "path": config.model.path,
            "parameters": weights.count(arch),
            "active_parameters": costs.active_parameters(arch),
            "dtype": layout.dtype.name,
        },
        "machines": dataclasses.asdict(machines.chip) | counts,
        "mesh": dict(zip(("data", "fsdp", "tensor"), layout.shape, strict=True)),
        "suggested_mesh": suggested,
        "attention": {"train": layout.compute.attention.name, "rollout": layout.decoding.name},
        "fallbacks": layout.fallbacks,
        "memory": {
            "resident": layout.memory.resident(),
            "rollout": layout.rollout_memory(),
            "update": layout.memory.update(layout.compute, layout.fullest_row),
        },
        "peaks": layout.peaks(),
        "compiled": compiling.figures(layout, devices) if devices and compile_too else None,
        "supervised": config.is_supervised,
        "sampler": {
            "replicas": replicas,
            "tensor": sizes.tensor,
            "replicas_sharing_experts": sizes.spread,
            "slots": replicas * sizes.slots,
            "typical_answers": replicas * min(int(tokens // _mean_context(prompts, answers)), sizes.slots),
            "full_length_answers": replicas * min(tokens // sizes.max_tokens, sizes.slots),
            "proposals": passes.proposals,
            "tokens_per_pass": passes.tokens_per_pass,
        },
        "row_lengths": {length: layout.compute.remat(length) for length in layout.packer.lengths},
        "checkpoint_bytes": layout.checkpoint_bytes,
        "assumed_tokens": {"prompt": int(prompts[0]), "median": median, "mean": float(answers.mean())},
        "padding_share": _padding(layout, prompts, answers),
        "least_seconds": seconds,
        "run": times.run(layout, sum(seconds.values()), int(prompts[0]), median) if seconds else None,
    }


def _suggestion(
    config: configs.Config, arch: Architecture, machines: hardware.Machines, prompts: np.ndarray, answers: np.ndarray
) -> dict[str, int] | None:
    """Of the meshes that fit, the one that wastes least: on padding, and a tenth for each doubling of `tensor`."""
    memory = machines.chip.memory
    options = []
    for tensor in (n for n in range(1, 17) if machines.devices % n == arch.heads % n == 0):
        with contextlib.suppress(UserError):
            layout = Layout(dataclasses.replace(config, mesh=configs.Mesh(tensor=tensor)), arch, machines)
            if not memory or max(layout.peaks().values()) <= USABLE * memory:
                options.append(((1 - _padding(layout, prompts, answers)) * 0.9 ** np.log2(tensor), layout.shape))
    return dict(zip(("data", "fsdp", "tensor"), max(options)[1], strict=True)) if options else None


def _padding(layout: Layout, prompts: np.ndarray, answers: np.ndarray) -> float:
    """The share of all rows' tokens that the packer leaves empty, over a step's mini-batches."""
    size = layout.config.train.minibatch_prompts
    used = 0
    total = 0
    for first in range(0, len(prompts), size):
        groups = [batches.placeholder(prompts[q], answers[q]) for q in range(first, first + size)]
        for micro in layout.packer.pack(groups, np.ones((size, answers.shape[1]), bool)):
            used = used + int(micro.tokens.sum())
            total = total + micro.tokens.size
    return 1 - used / total


def _mean_context(prompts: np.ndarray, answers: np.ndarray) -> float:
    """The cache that an answer takes, over all decode steps."""
    return costs.cached_tokens_read(prompts, answers) / answers.sum()
