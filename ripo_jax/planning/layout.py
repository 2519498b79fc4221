"""How a run is laid out on its machines: type, kernels and sizes. It needs the model's config, and no device."""

import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from ripo_jax import objectives
from ripo_jax.cluster import sharding
from ripo_jax.cluster.hardware import GIB, Chip, Machines
from ripo_jax.config import Config
from ripo_jax.core.episodes import Answer, Group
from ripo_jax.core.errors import UserError
from ripo_jax.learner.critic import Critic
from ripo_jax.learner.gradient import Gradient, to_batch
from ripo_jax.learner.layerwise import Layerwise
from ripo_jax.learner.optimizer import Optimizer
from ripo_jax.learner.packing import Packer
from ripo_jax.learner.passes import Compute, Passes, read_scores
from ripo_jax.learner.update import Updater
from ripo_jax.models import backends
from ripo_jax.models.architecture import Architecture
from ripo_jax.planning.memory import Memory
from ripo_jax.sampler import sizes
from ripo_jax.sampler.sampler import Sampler
from ripo_jax.sampler.sampling import Sampling

_log = logging.getLogger(__name__)
_FILL = 0.8  # of a device's memory that an update may plan to use; the rest covers the estimate's error


def architecture(config: Config, model_config: Mapping[str, Any]) -> Architecture:
    lora = {"lora_rank": config.model.lora_rank, "lora_alpha": config.model.lora_alpha}
    return dataclasses.replace(Architecture.from_config(model_config), **lora)  # type: ignore[arg-type]


def compute_type(config: Config, chip: Chip) -> np.dtype:
    return jnp.dtype(config.model.dtype.replace("auto", "float32" if chip.platform == "cpu" else "bfloat16"))


def evaluation_sizes(
    config: Config,
    arch: Architecture,
    machines: Machines,
    dtype: DTypeLike,
    resident: float,
    problems: int,
    max_tokens: int,
) -> sizes.Sizes:
    """For evaluating so many problems, each of up to `max_tokens` with its answer."""
    cached = config.rollout.cache_tokens
    return sizes.choose(
        arch,
        machines,
        dtype,
        answers=config.eval.samples * max(problems, 1),
        max_tokens=max_tokens,
        resident=resident,
        slots=config.rollout.slots,
        tensor=config.rollout.tensor,
        cache_tokens=cached and max(cached, max_tokens),
    )


class Layout:
    def __init__(self, config: Config, arch: Architecture, machines: Machines) -> None:
        self.config = config
        self.arch = arch
        self.machines = machines
        rollout = config.rollout
        chip = machines.chip
        self.shape = sharding.mesh_shape(
            machines.devices, config.mesh.data, config.mesh.fsdp, config.mesh.tensor, arch.embed, machines.slices
        )
        self.dtype = compute_type(config, chip)
        self.objective = objectives.make(**config.objective)
        may_differ = self.dtype != jnp.float32 or bool(self.objective.tis_cap)
        self.recompute_old = may_differ if config.train.recompute_old == "auto" else config.train.recompute_old
        self._check_sizes()

        mesh = sharding.abstract_mesh(self.shape)
        self.memory = Memory(arch, mesh, self.dtype, self.objective.needs_critic, self.objective.needs_reference)
        self.resident = sum(self.memory.resident().values())
        self.decoding = backends.choose("rollout", rollout.attention, chip, arch.head_dim, self.dtype)
        self.sizes = sizes.choose(
            arch,
            machines,
            self.dtype,
            answers=(rollout.prompts + rollout.spare_prompts) * rollout.group_size,
            max_tokens=rollout.max_prompt_tokens + rollout.max_new_tokens,
            resident=self.resident,
            slots=rollout.slots,
            tensor=rollout.tensor,
            cache_tokens=rollout.cache_tokens,
        )
        self.compute, self.packer = self._update_sizes()

    def _check_sizes(self) -> None:
        rollout = self.config.rollout
        if (longest := rollout.max_prompt_tokens + rollout.max_new_tokens) > self.arch.max_positions:
            raise UserError(
                f"rollout.max_prompt_tokens + rollout.max_new_tokens is {longest}, "
                f"but the model's context is {self.arch.max_positions} tokens."
            )
        if self.arch.embed % self.shape[1]:
            raise UserError(
                f"mesh.fsdp is {self.shape[1]}, but must divide the model's hidden size, {self.arch.embed}."
            )
        answers = self.config.train.minibatch_prompts * rollout.group_size
        rows = self.shape[0] * self.shape[1]
        if answers < rows:
            raise UserError(
                f"train.minibatch_prompts × rollout.group_size is {answers} answers, too few for the {rows} devices of "
                "mesh.data × mesh.fsdp. Raise it, or give some devices to mesh.tensor."
            )

    def _update_sizes(self, critic: bool = False) -> tuple[Compute, Packer]:
        """On an accelerator: the longest rows, and then the most of them without full recomputation, that fit."""
        train = self.config.train
        rollout = self.config.rollout
        chip = self.machines.chip
        attention = backends.choose("train", train.attention, chip, self.arch.head_dim, self.dtype)
        compute = Compute(self.dtype, attention)
        tokens = train.microbatch_tokens or 512
        if sizes.takes_cpu_paths(self.arch, self.machines) and self.dtype == jnp.float32 and not critic:
            compute = Compute(self.dtype, attention, "light", 2048, layerwise=True)
            tokens = train.microbatch_tokens or 1536

        def fitting(compute: Compute, lengths: Sequence[int]) -> list[int]:
            return [n for n in lengths if self._update_bytes(compute, n) <= _FILL * (chip.memory or 0)]

        if chip.memory:
            head_tokens = 2048 if chip.memory > 40 * GIB else 512
            compute = Compute(self.dtype, attention, "light", self.arch.max_positions * 16, head_tokens)
            if train.remat != "auto":
                compute = dataclasses.replace(compute, short_remat=train.remat)
            # Where a row costs its length squared, short answers are better off in short rows.
            options = [2048, 4096, 8192, 16384] if attention.skips_blocks else [2048, 4096]
            full = dataclasses.replace(compute, short_remat="full")
            tokens = train.microbatch_tokens or max(fitting(compute, options) or fitting(full, options) or [1024])
        rows = self.shape[0] * self.shape[1]
        limits = (rollout.max_prompt_tokens, rollout.max_new_tokens)
        packer = Packer(rows, tokens, *limits, attention, snug=compute.layerwise)
        if train.remat != "auto":
            return dataclasses.replace(compute, short_remat=train.remat, short_tokens=packer.lengths[-1]), packer
        if chip.memory:
            compute = dataclasses.replace(compute, short_tokens=max(fitting(compute, packer.lengths), default=0))
        return compute, packer

    def _update_bytes(self, compute: Compute, length: int) -> int:
        return self.resident + sum(self.memory.update(compute, length).values())

    @property
    def fullest_row(self) -> int:
        """The row length that takes the most memory."""
        return max(self.packer.lengths, key=functools.partial(self._update_bytes, self.compute))

    @property
    def checkpoint_bytes(self) -> int:
        whole = dataclasses.replace(self.memory, mesh=sharding.abstract_mesh((1, 1, 1))).resident()
        return whole["optimizer"] * 3 // 2 + whole.get("critic", 0)

    def peaks(self) -> dict[str, int]:
        """Estimated bytes on a device, in each phase of a step."""
        rollout = self.resident + sum(self.memory.rollout(self.sizes).values())
        return {"rollout": rollout, "update": self._update_bytes(self.compute, self.fullest_row)}

    def check_memory(self) -> None:
        """Refuses what cannot fit, and warns of what probably will not."""
        if not (memory := self.machines.chip.memory):
            return
        if (least := self.resident + self.memory.update(self.compute, 1)["gradient"]) > memory:
            raise UserError(
                f"Weights, Adam moments and a gradient need {least / GIB:.3g} GiB on each device, which has "
                f"{memory / GIB:.3g} GiB. Use model.lora_rank, or more devices in mesh.fsdp or mesh.tensor."
            )
        for phase, peak in self.peaks().items():
            if peak > memory:
                _log.warning(
                    "The %s may need %.3g GiB of a device's %.3g. See `plan`.", phase, peak / GIB, memory / GIB
                )

    def mesh(self, devices: Sequence[jax.Device]) -> Mesh:
        return sharding.make_mesh(devices, *self.shape)

    def sampler(self, mesh: Mesh, sampling: Sampling) -> Sampler:
        return Sampler(self.arch, mesh, self.dtype, sampling, self.sizes, self.decoding)

    def updater(self, mesh: Mesh, sampling: Sampling) -> Updater:
        """It has no reference policy yet."""
        train = self.config.train
        objective = self.objective
        place = (self.arch, mesh)
        if self.compute.layerwise:
            passes: Passes = Layerwise(*place, self.compute, sampling.distribution)
        else:
            passes = Passes(*place, self.compute, functools.partial(read_scores, sampling.distribution, self.compute))
        critic = None
        if objective.needs_critic:
            compute, packer = self._update_sizes(critic=True)
            critic = Critic(*place, compute, packer, train, self.config.objective["value_clip"])
        optimizer = Optimizer(*place, train.weight_decay, train.grad_clip)
        return Updater(train, Gradient(objective, passes, self.packer), optimizer, self.recompute_old, None, critic)

    def blank_minibatch(self, problems: int) -> objectives.Batch:
        """One with the shapes and fields that the objective will get, for a training set of this size."""
        rollout = self.config.rollout
        objective = self.objective
        tokens = np.zeros(1, np.int32)
        answers = [Answer(tokens, tokens, tokens, tokens > 0, True)] * rollout.group_size
        group = Group(0, tokens, answers, np.zeros(rollout.group_size, np.float32), np.ones(rollout.group_size, int))
        batch = to_batch([group] * self.config.train.minibatch_prompts, rollout.max_new_tokens, False)
        return batch.replace(
            ref_logp=batch.old_logp if objective.needs_reference else None,
            values=batch.old_logp if objective.needs_critic else None,
            key=jax.random.key(0),
            state=objective.initial_state(problems),
        )
