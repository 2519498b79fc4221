"""Builds the parts of a run from its config. All that can be wrong shows here, before any weight is loaded."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ripo_jax import objectives, sharding
from ripo_jax.config import Config
from ripo_jax.episodes import Answer, Group
from ripo_jax.errors import UserError, blamed_on
from ripo_jax.hub import ModelFiles
from ripo_jax.models import weights
from ripo_jax.models.architecture import Architecture
from ripo_jax.objectives.clipped import Clipped
from ripo_jax.rollout import sizes
from ripo_jax.rollout.sampler import Sampler
from ripo_jax.rollout.sampling import Sampling
from ripo_jax.tasks import sources
from ripo_jax.tasks.grading import Grader
from ripo_jax.tokenizer import Tokenizer
from ripo_jax.training.checkpoints import Checkpoints
from ripo_jax.training.critic import Critic
from ripo_jax.training.experience import Collector
from ripo_jax.training.gradient import Gradient, to_batch
from ripo_jax.training.optimizer import Optimizer
from ripo_jax.training.packing import Packer
from ripo_jax.training.passes import Passes, read_scores
from ripo_jax.training.prompts import Prompts
from ripo_jax.training.state import RunState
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
        self._has_critic = isinstance(self.objective, Clipped) and self.objective.advantage == "gae"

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
            resident_bytes=self._resident_bytes,
            slots=rollout.slots,
            tensor=rollout.tensor,
            cache_tokens=rollout.cache_tokens,
        )
        row_tokens = config.train.microbatch_tokens or (512 if on_cpu else 8192)
        self.packer = Packer(
            sharding.ways(self.mesh, "rows"), row_tokens, rollout.max_prompt_tokens, rollout.max_new_tokens
        )
        _log.info("Reading %s.", task.train)
        source = sources.load(task.train, task.answer_format, task.instruction, need_answers=task.reward == "math")
        self.prompts = Prompts(source, self.tokenizer, config)
        self._try_objective()
        _log.info(
            "%s: %.4gM parameters in %s, on %d × %s.",
            *(config.model.path, weights.count(self.arch) / 1e6, self.dtype, len(devices), devices[0].device_kind),
        )

    @property
    def _resident_bytes(self) -> int:
        """For each parameter: float32 weights and two moments of each model that learns, and any reference."""
        return 12 * (1 + self._has_critic) + self.dtype.itemsize * self.objective.needs_reference

    def _check_fit(self) -> None:
        rollout, arch = self.config.rollout, self.arch
        if (longest := rollout.max_prompt_tokens + rollout.max_new_tokens) > arch.max_positions:
            raise UserError(
                f"rollout.max_prompt_tokens + rollout.max_new_tokens is {longest}, "
                f"but the model's context is {arch.max_positions} tokens."
            )
        if self.tokenizer.size > arch.vocab:
            raise UserError(f"The tokenizer has {self.tokenizer.size} ids, but the model's vocab_size is {arch.vocab}.")
        memory, shards = sharding.device_memory(self.mesh), self.mesh.size // self.config.mesh.data
        if memory and (least := weights.count(arch) * (self._resident_bytes + 4) / shards) > memory:
            raise UserError(
                f"Weights, Adam moments and a gradient need {least / 2**30:.3g} GiB on each device, which has "
                f"{memory / 2**30:.3g} GiB. Use a smaller model, or more devices in mesh.fsdp or mesh.tensor."
            )
        if rollout.group_size == 1 and not self._has_critic:
            _log.warning("rollout.group_size is 1: an objective that compares a prompt's answers will learn nothing.")
        answers, rows = self.config.train.minibatch_prompts * rollout.group_size, sharding.ways(self.mesh, "rows")
        if answers < rows:
            raise UserError(
                f"train.minibatch_prompts × rollout.group_size is {answers} answers, too few for the {rows} devices of "
                "mesh.data × mesh.fsdp. Raise it, or give some devices to mesh.tensor."
            )

    def _try_objective(self) -> None:
        """Traces the objective on a mini-batch's shapes, which shows a fault in a user's own or in its parameters."""
        rollout, objective = self.config.rollout, self.objective
        tokens = np.zeros(1, np.int32)
        answers = [Answer(tokens, tokens, tokens, tokens > 0, True)] * rollout.group_size
        group = Group(0, tokens, answers, np.zeros(rollout.group_size, np.float32), np.ones(rollout.group_size, int))
        batch = to_batch([group] * self.config.train.minibatch_prompts, rollout.max_new_tokens, False)
        batch = batch.replace(
            ref_logp=batch.old_logp if objective.needs_reference else None,
            values=batch.old_logp if self._has_critic else None,
            key=jax.random.key(0),
            state=objective.initial_state(len(self.prompts)),
        )
        with blamed_on(Path(self.config.objective["name"].rsplit(":", 1)[0])):
            jax.eval_shape(jax.grad(objective, has_aux=True), batch.old_logp, batch)

    def facts(self) -> dict[str, Any]:
        """What the config led to, for the run's record."""
        return {
            "model_revision": self.files.revision,
            "data_fingerprint": self.prompts.fingerprint(),
            "data": self.prompts.counts,
            "sizes": {"sampler": dataclasses.asdict(self.sizes), "row_lengths": self.packer.lengths},
            "objective_source": getattr(self.objective, "source", None),
        }

    def collector(self, grader: Grader) -> Collector:
        sampler = Sampler(self.arch, self.mesh, self.dtype, self.sampling, self.sizes)
        return Collector(self.config, self.objective, self.prompts, self.tokenizer, sampler, grader)

    def updater(self) -> Updater:
        """This loads the reference policy, if the objective has one. It is always the model that the run began from."""
        train, objective, place = self.config.train, self.objective, (self.arch, self.mesh)
        passes = Passes(*place, self.dtype, functools.partial(read_scores, self.sampling.distribution))
        may_differ = self.dtype != jnp.float32 or bool(objective.tis_cap)
        critic = None
        if isinstance(objective, Clipped) and self._has_critic:
            critic = Critic(*place, self.dtype, self.packer, train, objective.value_clip)
        return Updater(
            train,
            Gradient(objective, passes, self.packer),
            Optimizer(*place, train.weight_decay, train.grad_clip),
            recompute_old=may_differ if train.recompute_old == "auto" else train.recompute_old,
            reference=weights.load(self.files, *place, self.dtype) if objective.needs_reference else None,
            critic=critic,
        )

    def state(self, updater: Updater, checkpoints: Checkpoints, step: int) -> RunState:
        """The state after `step`: from its checkpoint, or at 0 from the model's own weights."""
        critic, kept = updater.critic, jax.device_get(self.objective.initial_state(len(self.prompts)))
        if step:
            like = RunState(updater.optimizer.abstract, critic.optimizer.abstract if critic else None, kept)
            return checkpoints.restore(step, like)
        model = weights.load(self.files, self.arch, self.mesh)
        return RunState(
            updater.optimizer.init(model), critic.optimizer.init(critic.from_policy(model)) if critic else None, kept
        )
