"""Builds the parts of a run from its config. All that can be wrong shows here, before any weight is loaded."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from etils import epath

from ripo_jax.cluster import hardware
from ripo_jax.config import Config
from ripo_jax.core.errors import UserError, blamed_on
from ripo_jax.core.stopping import Stop
from ripo_jax.environments.environment import Environment
from ripo_jax.evaluation import evaluator
from ripo_jax.evaluation.benchmarks import Benchmarks
from ripo_jax.evaluation.evaluator import Evaluator
from ripo_jax.learner.optimizer import State
from ripo_jax.learner.update import Updater
from ripo_jax.models import identity, weights
from ripo_jax.models.tokenizer import Tokenizer
from ripo_jax.models.transformer import Transformer
from ripo_jax.objectives import own
from ripo_jax.objectives.disco import Constraint, Disco
from ripo_jax.planning.layout import Layout, architecture
from ripo_jax.reporting import trackers
from ripo_jax.rollout.attempts import Attempter
from ripo_jax.rollout.experience import Collector
from ripo_jax.sampler.sampling import Sampling
from ripo_jax.storage import changes
from ripo_jax.storage.hub import DataSets, ModelFiles
from ripo_jax.tasks.prompts import Prompts
from ripo_jax.training import first_reading
from ripo_jax.training.checkpoints import Checkpoint
from ripo_jax.training.state import RunState

_log = logging.getLogger(__name__)


class Setup:
    """Creating one involves no other host."""

    def __init__(
        self,
        config: Config,
        devices: Sequence[jax.Device],
        record: Mapping[str, Any] | None = None,
        judged_by: Mapping[str, Any] | None = None,
    ) -> None:
        """`record` is that of the run to go on from, and `judged_by` is `Environment.settings`."""
        self.config = config
        task = config.task
        rollout = config.rollout
        self.files = identity.of_run(record, config.model.path) if record else ModelFiles(config.model.path)
        self._data_sets = DataSets(record.get("data_revisions") if record else None)
        self.arch = arch = architecture(config, self.files.json("config.json", required=True))
        self.tokenizer = tokenizer = Tokenizer(self.files)
        if tokenizer.size > arch.vocab:
            raise UserError(f"The tokenizer has {tokenizer.size} ids, but the model's vocab_size is {arch.vocab}.")
        self.sampling = Sampling(tokenizer.size, tokenizer.stop_ids, rollout.temperature, rollout.top_p, rollout.top_k)

        self.layout = layout = Layout(config, arch, hardware.present(devices))
        layout.check_memory()
        self.mesh = layout.mesh(devices)
        if rollout.group_size == 1 and not layout.objective.needs_critic:
            _log.warning("rollout.group_size is 1: an objective that compares a prompt's answers will learn nothing.")
        constrained = isinstance(layout.objective, Disco) and isinstance(layout.objective.penalty, Constraint)
        if rollout.spare_prompts and constrained:
            _log.warning(
                "With rollout.spare_prompts, DisCO's constraint holds the policy to the older ones that drew the "
                "carried tokens, which can slow learning a lot. Watch hinge_active, and consider a higher "
                "objective.delta."
            )

        self._record = record = record or {}
        trusted = changes.began_under_first_rules(record)
        self.prompts = Prompts(task.train, tokenizer, config, rollout.max_prompt_tokens, None, self._data_sets, trusted)
        evaluated = (
            config if config.eval.every else dataclasses.replace(config, task=dataclasses.replace(task, eval=""))
        )
        self.benchmarks = Benchmarks(
            evaluated, tokenizer, arch.max_positions, self.files.stamp(), judged_by or {}, self._data_sets, trusted
        )
        self._overlap = self.benchmarks.report_overlap(self.prompts)
        self._try_objective()
        trackers.check(config.log.wandb_project)
        _log.info(
            "%s: %.4gM parameters in %s, on %d × %s. Attention: %s for training, %s for decoding.",
            *(config.model.path, weights.count(arch) / 1e6, layout.dtype, len(devices), devices[0].device_kind),
            *(layout.compute.attention.name, layout.decoding.name),
        )

    def _try_objective(self) -> None:
        """Traces the objective on a mini-batch's shapes, which shows a fault in a user's own or in its parameters."""
        batch = self.layout.blank_minibatch(len(self.prompts))
        with blamed_on(Path(self.config.objective["name"].rsplit(":", 1)[0]).expanduser()):
            jax.eval_shape(jax.grad(self.layout.objective, has_aux=True), batch.old_logp, batch)

    def is_reread(self) -> bool:
        """Whether the run's source and model are unchanged, but now give other problems or another end of an answer."""
        if "began_under_rules" in self._record or not (recorded := self._record.get("data_fingerprint")):
            return False
        if recorded == self.prompts.fingerprint():
            return self.tokenizer.undeclared_stop is not None
        return recorded == first_reading.fingerprint(self.config, self.tokenizer, self._data_sets)

    def facts(self) -> dict[str, Any]:
        """What the config led to, for the run's record."""
        layout = self.layout
        return {
            "model_revision": self.files.revision or self._record.get("model_revision"),
            "model_location": self.files.location,
            "data_fingerprint": self.prompts.fingerprint(),
            "data_revisions": self._data_sets.revisions,
            "began_under_rules": 1 if changes.began_under_first_rules(self._record) else changes.READING_RULES,
            "data": self.prompts.counts,
            "eval_settings": self.benchmarks.settings,
            "eval_fingerprints": self.benchmarks.fingerprints,
            "shared_with_training": self._overlap,
            "sizes": {
                "mesh": layout.shape,
                "sampler": dataclasses.asdict(layout.sizes),
                "row_lengths": layout.packer.lengths,
                "remat": [layout.compute.remat(length) for length in layout.packer.lengths],
                "attention": {"train": layout.compute.attention.name, "rollout": layout.decoding.name},
            },
            **changes.facts("objective", own.version_of(layout.objective)),
        }

    def collector(self, environment: Environment, stop: Stop) -> Collector:
        sampler = self.layout.sampler(self.mesh, self.sampling)
        attempt = Attempter(sampler, self.tokenizer, environment, stop, self.config.rollout.max_new_tokens)
        return Collector(self.config, self.layout.objective, self.prompts, attempt)

    def evaluator(self, environment: Environment, stop: Stop, run: epath.Path) -> Evaluator:
        config = self.config
        layout = self.layout
        benchmarks = self.benchmarks
        sampler = evaluator.sampler(
            config, benchmarks, self.tokenizer, self.arch, self.mesh, layout.dtype, layout.resident
        )
        attempt = Attempter(sampler, self.tokenizer, environment, stop, benchmarks.max_new_tokens)
        return Evaluator(config, benchmarks, attempt, run, in_training=True)

    def load(self, saved: Checkpoint | None, objective_state: bool = True) -> tuple[Updater, RunState]:
        """The state from a checkpoint; without one, or for what it lacks, from the model's own weights.

        The reference policy is always the model of `model.path`. With LoRA it is the frozen weights themselves.
        """
        layout = self.layout
        arch = self.arch
        mesh = self.mesh
        updater = layout.updater(mesh, self.sampling)
        key = jax.random.key(self.config.seed)
        frozen = {}
        if arch.lora_rank or layout.objective.needs_reference:
            original = weights.load(self.files, arch, mesh, layout.dtype)
            frozen = original.weights if arch.lora_rank else {}
            updater = dataclasses.replace(updater, reference=original if layout.objective.needs_reference else None)

        if saved:
            trained, *moments = saved.learner("", updater.optimizer.abstract)
            policy = State(Transformer(arch, frozen | trained), *moments)
        else:
            start = frozen or weights.load(self.files, arch, mesh, jnp.float32).weights
            policy = updater.optimizer.init(Transformer(arch, start | weights.fresh(arch, mesh, key)))

        critic = None
        if updater.critic and saved and saved.has("critic_weights"):
            trained, *moments = saved.learner("critic_", updater.critic.optimizer.abstract)
            critic = State(Transformer(updater.critic.arch, frozen | trained), *moments)
        elif updater.critic:
            critic = updater.critic.optimizer.init(updater.critic.from_policy(policy.model, key))

        kept = jax.device_get(layout.objective.initial_state(len(self.prompts)))
        return updater, RunState(policy, critic, saved.objective(kept) if saved and objective_state else kept)
