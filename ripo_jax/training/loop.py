"""The training loop."""

import dataclasses
import logging
import os
from collections.abc import Sequence
from typing import Any

import jax
import tqdm

from ripo_jax import hosts
from ripo_jax.config import Config
from ripo_jax.errors import Stopped, UserError
from ripo_jax.objectives.base import merged
from ripo_jax.stopping import Stop
from ripo_jax.training import launch
from ripo_jax.training.gradient import to_batch
from ripo_jax.training.stopwatch import Stopwatch

_log = logging.getLogger(__name__)


def train(
    config: Config,
    workdir: str | os.PathLike[str],
    devices: Sequence[jax.Device] | None = None,
    branch: str | None = None,
) -> list[dict[str, Any]]:
    """Trains, or goes on training, in `workdir`, and returns the metrics of every step. Every host calls it.

    `branch` is RUN:STEP, for a new run that starts from that checkpoint. On SIGTERM or Ctrl-C it saves the last
    finished step and raises `Stopped`.
    """
    with launch.opened(config, workdir, devices or jax.devices(), branch) as run:
        if (done := run.checkpoints.latest) >= config.steps:
            _log.info("%s has finished %d steps already. Raise steps to extend it.", run.folder.path, done)
        else:
            _steps(config, run)
        return run.folder.metrics()


def _steps(config: Config, run: launch.Run) -> None:
    stop = Stop()
    collector, (updater, state, progress) = run.setup.collector(run.grader, stop), run.load()
    bar = tqdm.tqdm(None, None, config.steps, initial=progress.step, unit="step", disable=not hosts.is_leader())
    with bar, stop.listening():
        for step in range(progress.step + 1, config.steps + 1):
            watch = Stopwatch()
            sampling_key, update_key = jax.random.split(jax.random.fold_in(jax.random.key(config.seed), step))
            try:
                experience = collector.collect(state.policy.model, progress.position, sampling_key, watch)
            except (UserError, Stopped):
                run.save(state, progress)  # the state is still that of the last finished step
                run.checkpoints.wait()
                raise
            progress = dataclasses.replace(progress, step=step, position=progress.position + len(experience.drawn))
            with watch("update"):  # it consumes the state, so a request to stop waits for it
                batch = to_batch(experience.groups, config.rollout.max_new_tokens, config.train.mask_truncated)
                state, progress, update_metrics = updater.update(state, progress, experience.groups, batch, update_key)

            metrics = merged({"step": step, **experience.metrics(), **watch.metrics()}, update_metrics)
            run.folder.log(metrics, experience.records(config.log.rollout_share))
            if step == config.steps or run.checkpoints.due(step):
                run.save(state, progress)
            bar.set_postfix(reward=f"{metrics['reward']:.3f}", length=f"{metrics['length_mean']:.0f}", refresh=False)
            bar.update()
        run.checkpoints.wait()
