"""Builds the parts of a run from its config. All that can be wrong shows here, before any weight is loaded."""

import logging
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from ripo_jax import objectives, sharding
from ripo_jax.config import Config
from ripo_jax.errors import UserError
from ripo_jax.hub import ModelFiles
from ripo_jax.models import weights
from ripo_jax.models.architecture import Architecture
from ripo_jax.rollout import sizes
from ripo_jax.rollout.sampler import Sampler
from ripo_jax.rollout.sampling import Sampling
from ripo_jax.tasks import sources
from ripo_jax.tokenizer import Tokenizer
from ripo_jax.training.gradient import Gradient
from ripo_jax.training.optimizer import Optimizer
from ripo_jax.training.packing import Packer
from ripo_jax.training.passes import Passes
from ripo_jax.training.prompts import Prompts
from ripo_jax.training.update import Updater

_log = logging.getLogger(__name__)


class Setup:
    def __init__(self, config: Config, devices: Sequence[jax.Device], revision: str | None = None) -> None:
        self.config = config
        task, rollout = config.task, config.rollout
        on_cpu = devices[0].platform == "cpu"
        self.mesh = sharding.make_mesh(devices, config.mesh.data, config.mesh.fsdp, config.mesh.tensor)
        self.dtype = jnp.dtype(config.model.dtype.replace("auto", "float32" if on_cpu else "bfloat16"))
        self.objective = objectives.make(**config.objective)

        self.files = ModelFiles(config.model.path, revision)
        self.arch = Architecture.from_config(self.files.json("config.json", required=True))
        self.tokenizer = Tokenizer(self.files)
        self._check_fit()

        self.sampling = Sampling(
            self.tokenizer.size, self.tokenizer.stop_ids, rollout.temperature, rollout.top_p, rollout.top_k
        )
        self.sizes = sizes.choose(
            self.arch,
            self.mesh,
            self.dtype,
            answers=rollout.prompts * rollout.group_size,
            max_tokens=rollout.max_prompt_tokens + rollout.max_new_tokens,
            slots=rollout.slots,
            tensor=rollout.tensor,
            cache_tokens=rollout.cache_tokens,
        )
        row_tokens = config.train.microbatch_tokens or (512 if on_cpu else 8192)
        self.packer = Packer(
            sharding.ways(self.mesh, "rows"), row_tokens, rollout.max_prompt_tokens, rollout.max_new_tokens
        )
        source = sources.load(task.train, task.answer_format, task.instruction, need_answers=task.reward == "math")
        self.prompts = Prompts(source, self.tokenizer, config)
        _log.info(
            "%s: %.0fM parameters in %s, on %d × %s.",
            *(config.model.path, weights.count(self.arch) / 1e6, self.dtype, len(devices), devices[0].device_kind),
        )

    def _check_fit(self) -> None:
        rollout, arch = self.config.rollout, self.arch
        if (longest := rollout.max_prompt_tokens + rollout.max_new_tokens) > arch.max_positions:
            raise UserError(
                f"rollout.max_prompt_tokens + rollout.max_new_tokens is {longest}, "
                f"but the model's context is {arch.max_positions} tokens."
            )
        if self.tokenizer.size > arch.vocab:
            raise UserError(f"The tokenizer has {self.tokenizer.size} ids, but the model's vocab_size is {arch.vocab}.")
        answers, rows = self.config.train.minibatch_prompts * rollout.group_size, sharding.ways(self.mesh, "rows")
        if answers < rows:
            raise UserError(
                f"train.minibatch_prompts × rollout.group_size is {answers} answers, too few for the {rows} devices of "
                "mesh.data × mesh.fsdp. Raise it, or give some devices to mesh.tensor."
            )

    def sampler(self) -> Sampler:
        return Sampler(self.arch, self.mesh, self.dtype, self.sampling, self.sizes)

    def updater(self) -> Updater:
        """This loads the reference policy, if the objective has one."""
        train = self.config.train
        passes = Passes(self.arch, self.mesh, self.dtype, self.sampling.distribution)
        return Updater(
            train,
            Gradient(self.objective, passes, self.packer, train.mask_truncated),
            Optimizer(self.arch, self.mesh, train.weight_decay, train.grad_clip),
            recompute_old=self.dtype != jnp.float32 if train.recompute_old == "auto" else train.recompute_old,
            reference=weights.load(self.files, self.arch, self.mesh, self.dtype)
            if self.objective.needs_reference
            else None,
        )
