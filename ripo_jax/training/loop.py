"""The training loop."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tqdm

from ripo_jax.config import Config
from ripo_jax.models import weights
from ripo_jax.tasks.grading import Grader, Reward
from ripo_jax.training.checkpoints import Checkpoints, Progress
from ripo_jax.training.experience import Collector
from ripo_jax.training.optimizer import abstract_state
from ripo_jax.training.run_folder import RunFolder
from ripo_jax.training.setup import Setup
from ripo_jax.training.stopwatch import Stopwatch

_log = logging.getLogger(__name__)


def train(config: Config, workdir: str | Path, devices: Sequence[jax.Device] | None = None) -> list[dict[str, Any]]:
    """Trains, or goes on training, in `workdir`. Returns the metrics of every step."""
    folder, task = RunFolder(workdir, config), config.task
    with Grader(Reward(task.reward, task.require_think, task.timeout_s, task.memory_gb), task.workers) as grader:
        setup = Setup(config, devices or jax.devices(), folder.record.get("model_revision"))
        grader.wait_until_ready()
        with folder, Checkpoints(folder.path / "checkpoints", config.checkpoint) as checkpoints:
            progress = checkpoints.progress()
            if progress.step >= config.steps:
                _log.info("%s has finished %d steps already. Raise steps to extend it.", folder.path, progress.step)
                return folder.metrics()
            folder.begin(
                progress.step,
                model_revision=setup.files.revision,
                data_fingerprint=setup.prompts.fingerprint(),
                data=setup.prompts.counts,
                sizes={"sampler": dataclasses.asdict(setup.sizes), "row_lengths": setup.packer.lengths},
            )
            _log.info("%s in %s.", f"Resuming after step {progress.step}" if progress.step else "Starting", folder.path)
            _run(setup, grader, folder, checkpoints, progress)
    return folder.metrics()


def _run(setup: Setup, grader: Grader, folder: RunFolder, checkpoints: Checkpoints, progress: Progress) -> None:
    config = setup.config
    collector, updater = Collector(config, setup.tokenizer, setup.sampler(), grader), setup.updater()
    if progress.step:
        state = checkpoints.restore(progress.step, abstract_state(setup.arch, setup.mesh))
    else:
        state = updater.optimizer.init(weights.load(setup.files, setup.arch, setup.mesh))

    with tqdm.tqdm(total=config.steps, initial=progress.step, unit="step", dynamic_ncols=True) as bar:
        for step in range(progress.step + 1, config.steps + 1):
            watch = Stopwatch()
            prompts = setup.prompts.take(progress.position, config.rollout.prompts)
            progress = dataclasses.replace(progress, step=step, position=progress.position + len(prompts))
            key = jax.random.fold_in(jax.random.key(config.seed), step)
            experience = collector.collect(state.model, prompts, key, watch)
            setup.objective.check_rewards(np.stack([group.rewards for group in experience.groups]))
            with watch("update"):
                state, progress, update_metrics = updater.update(state, experience.groups, progress)

            metrics = {"step": step, **experience.metrics(), **watch.metrics(), **update_metrics}
            folder.log(metrics, experience.records(config.log.rollout_share))
            if step == config.steps or checkpoints.due(step):
                checkpoints.save(state, progress)
            bar.set_postfix(reward=f"{metrics['reward']:.3f}", length=f"{metrics['length_mean']:.0f}", refresh=False)
            bar.update()
