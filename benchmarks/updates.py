"""Updates on one set of sampled answers, with rewards that are set by the benchmark."""

import dataclasses
import functools
from typing import Any
from unittest import mock

import jax
import numpy as np
import optax

from benchmarks import accelerator, entry, timing
from ripo_jax import config as configs
from ripo_jax.core.episodes import Group
from ripo_jax.learner import gradient
from ripo_jax.objectives import Objective
from ripo_jax.sampler.sampling import Sampling
from ripo_jax.training.trainer import Trainer


class Updates:
    """A trainer's learner alone. Every update takes its groups as just drawn, as a step's does."""

    def __init__(self, config: configs.Config) -> None:
        self.trainer = Trainer(config, devices=jax.devices()[:1])
        self.state = self.trainer.state

    def mixed_groups(self) -> list[Group]:
        """Answers of full length to every prompt."""
        trainer = self.trainer
        rollout = trainer.config.rollout
        sampler = trainer.layout.sampler(trainer.model.mesh, Sampling(trainer.model.tokenizer.size, stop_ids=()))
        prompts = [group.prompt for group in trainer.prompts]
        model = self.state.policy.model
        ids = [prompt.tolist() for prompt in prompts]
        answers = sampler.generate(model, ids, rollout.group_size, rollout.max_new_tokens, jax.random.key(0))
        return accelerator.mixed_groups(prompts, answers)

    def update(self, groups: list[Group]) -> dict[str, Any]:
        self.state, metrics = self.trainer.learner.update(self.state, groups, jax.random.key(0), step=1)
        jax.block_until_ready(self.state)
        return metrics


def uniform(config: configs.Config, repeats: int) -> dict[str, Any]:
    learner = Updates(config)
    mixed = learner.mixed_groups()
    half = list(mixed)
    for q in range(1, len(half), 2):
        half[q] = half[q].rescored([q % 4 == 1] * config.rollout.group_size)
    checked = {}

    def warm_up() -> None:
        checked["gradient_error"] = _gradient_error(learner, half)
        learner.update(mixed)

    works = {"all mixed": lambda: learner.update(mixed), "half uniform": lambda: learner.update(half)}
    return {"times": timing.after_warm_up(warm_up, works, repeats)} | checked


def disco(config: configs.Config, repeats: int) -> dict[str, Any]:
    other = dataclasses.replace(config, objective=configs.base("disco").objective.to_dict())
    learners = {"RIPO": Updates(config), "DisCO": Updates(other)}
    groups = learners["RIPO"].mixed_groups()
    works = {name: functools.partial(learner.update, groups) for name, learner in learners.items()}
    return {"times": timing.after_warm_up(lambda: timing.in_turn(works, 1), works, repeats)}


def _gradient_error(learner: Updates, groups: list[Group]) -> float:
    """How far a new learner's gradient is from that of a twin which skips no answer, relative to its norm.

    After one update Adam's first moment is a multiple of the clipped gradient, whose norm before clipping is logged.
    """
    with mock.patch.object(gradient, "_idle", side_effect=Objective.idle) as idle:
        twin = Updates(learner.trainer.config)
        norm = twin.update(groups)["grad_norm"]
        idle.assert_called()
    own_norm = learner.update(groups)["grad_norm"]
    ours = optax.tree.get(learner.state.policy.optimizer_state, "mu")
    whole = optax.tree.get(twin.state.policy.optimizer_state, "mu")
    direction = optax.tree.norm(optax.tree.sub(ours, whole)) / optax.tree.norm(whole)
    return float(np.max([direction, abs(own_norm / norm - 1)]))


if __name__ == "__main__":
    parts = {"uniform": uniform, "disco": disco}
    entry.in_place_of_training(lambda config, job: parts[job["part"]](config, job["repeats"]))
