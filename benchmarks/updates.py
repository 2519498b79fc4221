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
from ripo_jax.learner.gradient import to_batch
from ripo_jax.objectives import Objective
from ripo_jax.training.setup import Setup
from ripo_jax.training.state import Progress


class Learner:
    def __init__(self, config: configs.Config) -> None:
        self.setup = Setup(config, jax.devices()[:1])
        self.updater, self.state = self.setup.load(None)

    def mixed_groups(self) -> list[Group]:
        """Answers of full length to every prompt."""
        setup = self.setup
        rollout = self.setup.config.rollout
        sampler = setup.layout.sampler(setup.mesh, dataclasses.replace(setup.sampling, stop_ids=()))
        prompts = [prompt.tokens for prompt in setup.prompts]
        model = self.state.policy.model
        ids = [prompt.tolist() for prompt in prompts]
        answers = sampler.generate(model, ids, rollout.group_size, rollout.max_new_tokens, jax.random.key(0))
        return accelerator.mixed_groups(prompts, answers)

    def update(self, groups: list[Group]) -> dict[str, Any]:
        batch = to_batch(groups, self.setup.config.rollout.max_new_tokens, False)
        self.state, _, metrics = self.updater.update(self.state, Progress(1), groups, batch, jax.random.key(0))
        jax.block_until_ready(self.state)
        return metrics


def uniform(config: configs.Config, repeats: int) -> dict[str, Any]:
    learner = Learner(config)
    mixed = learner.mixed_groups()
    ones = np.ones(config.rollout.group_size, int)
    half = list(mixed)
    for q in range(1, len(half), 2):
        right = ones * (q % 4 == 1)
        half[q] = dataclasses.replace(half[q], rewards=right.astype(np.float32), levels=2 - right)
    checked = {}

    def warm_up() -> None:
        checked["gradient_error"] = _gradient_error(learner, half)
        learner.update(mixed)

    works = {"all mixed": lambda: learner.update(mixed), "half uniform": lambda: learner.update(half)}
    return {"times": timing.after_warm_up(warm_up, works, repeats)} | checked


def disco(config: configs.Config, repeats: int) -> dict[str, Any]:
    other = dataclasses.replace(config, objective=configs.base("disco").objective.to_dict())
    learners = {"RIPO": Learner(config), "DisCO": Learner(other)}
    groups = learners["RIPO"].mixed_groups()
    works = {name: functools.partial(learner.update, groups) for name, learner in learners.items()}
    return {"times": timing.after_warm_up(lambda: timing.in_turn(works, 1), works, repeats)}


def _gradient_error(learner: Learner, groups: list[Group]) -> float:
    """How far a new learner's gradient is from that of a twin which skips no answer, relative to its norm.

    After one update Adam's first moment is a multiple of the clipped gradient, whose norm before clipping is logged.
    """
    with mock.patch.object(type(learner.setup.layout.objective), "idle", autospec=True) as idle:
        idle.side_effect = Objective.idle
        twin = Learner(learner.setup.config)
        norm = twin.update(groups)["grad_norm"]
        idle.assert_called()
    own_norm = learner.update(groups)["grad_norm"]
    ours = learner.state.policy.mu
    whole = twin.state.policy.mu
    direction = optax.tree.norm(optax.tree.sub(ours, whole)) / optax.tree.norm(whole)
    return float(np.max([direction, abs(own_norm / norm - 1)]))


if __name__ == "__main__":
    parts = {"uniform": uniform, "disco": disco}
    entry.in_place_of_training(lambda config, job: parts[job["part"]](config, job["repeats"]))
