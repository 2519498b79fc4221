"""The training loop."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import tqdm

from ripo_jax.config import Config
from ripo_jax.errors import UserError
from ripo_jax.objectives.base import merged
from ripo_jax.tasks.grading import Grader, Reward
from ripo_jax.training.checkpoints import Checkpoints
from ripo_jax.training.gradient import to_batch
from ripo_jax.training.run_folder import RunFolder
from ripo_jax.training.setup import Setup
from ripo_jax.training.state import Progress
from ripo_jax.training.stopwatch import Stopwatch

_log = logging.getLogger(__name__)


def train(config: Config, workdir: str | Path, devices: Sequence[jax.Device] | None = None) -> list[dict[str, Any]]:
    """Trains, or goes on training, in `workdir`. Returns the metrics of every step."""
    folder, task = RunFolder(workdir, config), config.task
    with Grader(Reward(task.reward, task.require_think, task.timeout_s, task.memory_gb), task.workers) as grader:
        setup = Setup(config, devices or jax.devices(), folder.record.get("model_revision"))
        grader.wait_until_ready()
        facts = setup.facts() | {"reward_source": grader.source}
        folder.check(facts)
        with folder, Checkpoints(folder.path / "checkpoints", config.checkpoint, folder.milestones) as checkpoints:
            progress = checkpoints.progress()
            if progress.step >= config.steps:
                _log.info("%s has finished %d steps already. Raise steps to extend it.", folder.path, progress.step)
                return folder.metrics()
            folder.begin(progress.step, facts)
            _log.info("%s in %s.", f"Resuming after step {progress.step}" if progress.step else "Starting", folder.path)
            _run(setup, grader, folder, checkpoints, progress)
    return folder.metrics()


def _run(setup: Setup, grader: Grader, folder: RunFolder, checkpoints: Checkpoints, progress: Progress) -> None:
    config = setup.config
    collector, updater = setup.collector(grader), setup.updater()
    state = setup.state(updater, checkpoints, progress.step)
    with tqdm.tqdm(total=config.steps, initial=progress.step, unit="step", dynamic_ncols=True) as bar:
        for step in range(progress.step + 1, config.steps + 1):
            watch = Stopwatch()
            sampling_key, update_key = jax.random.split(jax.random.fold_in(jax.random.key(config.seed), step))
            try:
                experience = collector.collect(state.policy.model, progress.position, sampling_key, watch)
            except (UserError, KeyboardInterrupt):
                checkpoints.save(state, progress)  # the state is still that of the last finished step
                raise
            progress = dataclasses.replace(progress, step=step, position=progress.position + len(experience.drawn))
            with watch("update"):
                batch = to_batch(experience.groups, config.rollout.max_new_tokens, config.train.mask_truncated)
                state, progress, update_metrics = updater.update(state, progress, experience.groups, batch, update_key)

            metrics = merged({"step": step, **experience.metrics(), **watch.metrics()}, update_metrics)
            folder.log(metrics, experience.records(config.log.rollout_share))
            if step == config.steps or checkpoints.due(step):
                checkpoints.save(state, progress)
            bar.set_postfix(reward=f"{metrics['reward']:.3f}", length=f"{metrics['length_mean']:.0f}", refresh=False)
            bar.update()
