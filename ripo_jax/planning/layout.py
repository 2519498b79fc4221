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
from ripo_jax.config import Config, Rollout
from ripo_jax.core.errors import UserError
from ripo_jax.learner import batches, update_rules
from ripo_jax.learner.critic import Critic
from ripo_jax.learner.gradient import Gradient
from ripo_jax.learner.learner import Learner
from ripo_jax.learner.optimizer import optimizer_for
from ripo_jax.learner.packing import Packer
from ripo_jax.learner.passes import Compute
from ripo_jax.learner.policy_passes import policy_passes
from ripo_jax.learner.update_rules import UpdateRule
from ripo_jax.models import backends
from ripo_jax.models.architecture import Architecture
from ripo_jax.planning.memory import Memory
from ripo_jax.sampler import sizes, speculation
from ripo_jax.sampler.sampler import Sampler
from ripo_jax.sampler.sampling import Sampling

_log = logging.getLogger(__name__)
_FILL = 0.8  # of a device's memory that an update may plan to use; the rest covers the estimate's error


def architecture(config: Config, model_config: Mapping[str, Any]) -> Architecture:
    lora = {"lora_rank": config.model.lora_rank, "lora_alpha": config.model.lora_alpha}
    return dataclasses.replace(Architecture.from_config(model_config), **lora)  # type: ignore[arg-type]


def compute_type(config: Config, chip: Chip) -> np.dtype:
    return jnp.dtype(config.model.dtype.replace("auto", "float32" if chip.platform == "cpu" else "bfloat16"))


def decoding_kernel(rollout: Rollout, chip: Chip, shape: backends.Shape) -> backends.Backend:
    """Before any is tried."""
    queries = 1 if rollout.speculate == "auto" else 1 + rollout.speculate
    return backends.choose("rollout", rollout.attention, chip, shape, queries)


def sizes_beside(
    rollout: Rollout,
    arch: Architecture,
    machines: Machines,
    dtype: DTypeLike,
    resident: float,
    answers: int,
    max_tokens: int,
) -> sizes.Sizes:
    """A sampler's sizes outside training's own rollout, for so many answers of up to `max_tokens` with their prompt."""
    return sizes.choose(
        arch,
        machines,
        dtype,
        answers=answers,
        max_tokens=max_tokens,
        resident=resident,
        slots=rollout.slots,
        tensor=rollout.tensor,
        cache_tokens=rollout.cache_tokens and max(rollout.cache_tokens, max_tokens),
    )


class Layout:
    """The mesh's shape, the compute type, the kernels, and the sizes of the sampler and of the update's rows."""

    def __init__(
        self,
        config: Config,
        arch: Architecture,
        machines: Machines,
        objective: objectives.Objective | None = None,
        kernels: Mapping[backends.Section, backends.Backend] | None = None,
        rule: UpdateRule | None = None,
    ) -> None:
        """`objective`, `kernels` and the optimizer's `rule` are by default those that the config names."""
        self.config = config
        self.arch = arch
        self.machines = machines
        rollout = config.rollout
        chip = machines.chip
        self.shape = sharding.mesh_shape(
            machines.devices, config.mesh.data, config.mesh.fsdp, config.mesh.tensor, arch.embed, machines.slices
        )
        self.dtype = compute_type(config, chip)
        self.objective = objective or objectives.make(**config.objective)
        may_differ = self.dtype != jnp.float32 or bool(self.objective.tis_cap)
        wanted = may_differ if config.train.recompute_old == "auto" else config.train.recompute_old
        self.recompute_old = wanted and not config.is_supervised
        self._check_sizes()
        self.rule = rule or update_rules.of(config.train)
        has_critic = self.objective.needs_critic
        self.rule.check([arch, dataclasses.replace(arch, critic=True)] if has_critic else [arch])

        mesh = sharding.abstract_mesh(self.shape)
        self.memory = Memory(arch, mesh, self.dtype, has_critic, self.objective.needs_reference, self.rule)
        self.resident = sum(self.memory.resident().values())
        longest = rollout.max_prompt_tokens + rollout.max_new_tokens
        self.attention_shape = backends.Shape.of(arch.within(longest), self.dtype)
        self.kernels: dict[backends.Section, backends.Backend] = {
            "train": backends.choose("train", config.train.attention, chip, self.attention_shape),
            "rollout": decoding_kernel(rollout, chip, self.attention_shape),
            **(kernels or {}),
        }
        self.decoding = self.kernels["rollout"]
        self.sizes = sizes.choose(
            arch,
            machines,
            self.dtype,
            answers=(rollout.prompts + rollout.spare_prompts) * rollout.group_size,
            max_tokens=longest,
            resident=self.resident,
            slots=rollout.slots,
            tensor=rollout.tensor,
            cache_tokens=rollout.cache_tokens,
        )
        self.speculation = speculation.choose(rollout.speculate, arch, chip, self.dtype, self.sizes, self.decoding)
        self._decoding_is_open = rollout.attention == "auto" and "rollout" not in (kernels or {})
        self.compute, self.packer = self._update_sizes()

    @property
    def fallbacks(self) -> list[str]:
        """A sentence for each use of attention in which `auto` finds that no kernel of the chip serves the model."""
        open_sections = [section for section in self.kernels if getattr(self.config, section).attention == "auto"]
        used = [section for section in open_sections if section == "train" or self.samples]
        return list(
            filter(None, (backends.fallback(section, self.machines.chip, self.attention_shape) for section in used))
        )

    def most_speculation(self, sizes: sizes.Sizes) -> speculation.Speculation:
        """For estimates: a run that has yet to try its kernels may get one that takes more queries."""
        candidates = backends.candidates(self.decoding) if self._decoding_is_open else [self.decoding]
        widest = max(candidates, key=lambda backend: backend.query_rows)
        wanted = self.config.rollout.speculate
        return speculation.choose(wanted, self.arch, self.machines.chip, self.dtype, sizes, widest)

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
        """How rows go through the policy, or through the critic, and how they are packed."""
        train = self.config.train
        rollout = self.config.rollout
        chip = self.machines.chip
        attention = self.kernels["train"]
        compute, usual_tokens = self._on_accelerator(attention) if chip.memory else self._on_cpu(attention, critic)
        compute = dataclasses.replace(compute, drops_window=self.attention_shape.window != self.arch.window)
        packer = Packer(
            rows=self.shape[0] * self.shape[1],
            row_tokens=train.microbatch_tokens or usual_tokens,
            max_prompt_tokens=rollout.max_prompt_tokens,
            max_new_tokens=rollout.max_new_tokens,
            attention=attention,
            snug=compute.layerwise,
        )
        return self._with_remat(compute, packer.lengths), packer

    def _on_cpu(self, attention: backends.Backend, critic: bool) -> tuple[Compute, int]:
        """With the usual length of a row."""
        if sizes.takes_cpu_paths(self.arch, self.machines) and self.dtype == jnp.float32 and not critic:
            return Compute(self.dtype, attention, short_remat="light", short_tokens=2048, layerwise=True), 1536
        return Compute(self.dtype, attention), 512

    def _on_accelerator(self, attention: backends.Backend) -> tuple[Compute, int]:
        """With the usual length of a row: the longest that fits, if possible without full recomputation."""
        remat = self.config.train.remat
        compute = Compute(
            self.dtype,
            attention,
            short_remat="light" if remat == "auto" else remat,
            short_tokens=self.arch.max_positions * 16,  # all rows, until `_with_remat` knows their lengths
            head_tokens=2048 if (self.machines.chip.memory or 0) > 40 * GIB else 512,
        )
        # Where a row's cost grows with its length squared, short answers are better off in short rows.
        # But a mixture gathers all its experts for every row, and computes with few of them.
        options = [2048, 4096, 8192, 16384] if attention.suits_long_rows or self.arch.experts else [2048, 4096]
        recomputing = dataclasses.replace(compute, short_remat="full")
        return compute, max(self._fitting(compute, options) or self._fitting(recomputing, options) or [1024])

    def _with_remat(self, compute: Compute, lengths: Sequence[int]) -> Compute:
        """Settles up to which of these row lengths the backward pass recomputes less than everything."""
        remat = self.config.train.remat
        if remat != "auto":
            return dataclasses.replace(compute, short_remat=remat, short_tokens=lengths[-1])
        if self.machines.chip.memory:
            return dataclasses.replace(compute, short_tokens=max(self._fitting(compute, lengths), default=0))
        return compute

    def _fitting(self, compute: Compute, lengths: Sequence[int]) -> list[int]:
        room = _FILL * (self.machines.chip.memory or 0)
        return [length for length in lengths if self._update_bytes(compute, length) <= room]

    def _update_bytes(self, compute: Compute, length: int) -> int:
        return self.resident + sum(self.memory.update(compute, length).values())

    def spare_bytes(self, length: int) -> float:
        """What an update with rows of this length leaves of the memory that it may plan to use."""
        return _FILL * (self.machines.chip.memory or 0) - self._update_bytes(self.compute, length)

    @property
    def fullest_row(self) -> int:
        """The row length that takes the most memory."""
        return max(self.packer.lengths, key=functools.partial(self._update_bytes, self.compute))

    @property
    def samples(self) -> bool:
        """Whether the run draws any answers. A supervised one does only to evaluate."""
        config = self.config
        return not config.is_supervised or bool(config.eval.every and config.eval_sources)

    @property
    def checkpoint_bytes(self) -> int:
        whole = dataclasses.replace(self.memory, mesh=sharding.abstract_mesh((1, 1, 1)))
        resident = whole.resident()
        return whole.trained_bytes() + resident["optimizer"] + resident.get("critic", 0)

    def rollout_memory(self) -> dict[str, int]:
        """What sampling adds to a device's bytes."""
        return self.memory.rollout(self.sizes, self.most_speculation(self.sizes)) if self.samples else {}

    def peaks(self) -> dict[str, int]:
        """Estimated bytes on a device, in each phase of a step."""
        rollout = self.resident + sum(self.rollout_memory().values())
        return {"rollout": rollout, "update": self._update_bytes(self.compute, self.fullest_row)}

    def check_memory(self) -> None:
        """Refuses what cannot fit, and warns of what probably will not."""
        if not (memory := self.machines.chip.memory):
            return
        if (least := self.resident + self.memory.update(self.compute, 1)["gradient"]) > memory:
            raise UserError(
                f"Weights, the optimizer's state and a gradient need {least / GIB:.3g} GiB on each device, which has "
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
        return Sampler(
            self.arch, mesh, self.dtype, sampling, self.sizes, self.decoding, self.speculation, keeps_routes=True
        )

    def learner(self, mesh: Mesh, sampling: Sampling) -> Learner:
        if self.config.is_supervised:
            sampling = dataclasses.replace(sampling, temperature=1.0)
        passes = policy_passes(self.arch, mesh, self.compute, sampling.distribution)
        gradient = Gradient(self.objective, passes, self.packer)
        optimizer = optimizer_for(self.arch, mesh, self.rule)
        critic = None
        if self.objective.needs_critic:
            compute, packer = self._update_sizes(critic=True)
            critic = Critic(self.arch, mesh, compute, packer, self.rule, self.config.objective["value_clip"])
        return Learner(self.config, gradient, optimizer, critic, self.recompute_old)

    def blank_minibatch(self, problems: int) -> objectives.Batch:
        """One with the shapes and fields that the objective will get, for a training set of this size."""
        rollout = self.config.rollout
        objective = self.objective
        groups = [batches.placeholder(1, [1] * rollout.group_size)] * self.config.train.minibatch_prompts
        batch = batches.to_batch(groups, rollout.max_new_tokens, False, carrying=rollout.spare_prompts > 0)
        return batch.replace(
            ref_logp=batch.old_logp if objective.needs_reference else None,
            values=batch.old_logp if objective.needs_critic else None,
            key=jax.random.key(0),
            state=objective.initial_state(problems),
        )
