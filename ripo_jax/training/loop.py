"""The training loop."""

import logging
import os
from collections.abc import Sequence
from typing import Any

import jax
import ml_collections

from ripo_jax.cluster import allocator, hosts
from ripo_jax.config import Config, check
from ripo_jax.core.stopping import Stop
from ripo_jax.core.stopwatch import Stopwatch
from ripo_jax.evaluation.evaluator import Evaluator
from ripo_jax.learner.gradient import to_batch
from ripo_jax.objectives.base import merged
from ripo_jax.reporting import stalls
from ripo_jax.training import launch
from ripo_jax.training.progress_display import ProgressDisplay

_log = logging.getLogger(__name__)


def train(
    config: Config | ml_collections.ConfigDict,
    workdir: str | os.PathLike[str],
    devices: Sequence[jax.Device] | None = None,
    branch: str | None = None,
    *,
    accept_changes: bool = False,
) -> list[dict[str, Any]]:
    """Trains, or goes on training, in `workdir`, and returns the metrics of every step. Every host calls it.

    `branch` is RUN:STEP, for a new run that starts from that checkpoint. `accept_changes` lets a run go on with an
    edited reward, tool or objective. On SIGTERM or Ctrl-C it saves the last finished step and raises `Stopped`.
    """
    config = check(config)
    with launch.opened(config, workdir, devices or jax.devices(), branch, accept_changes) as run:
        stop = Stop()
        done = run.checkpoints.latest
        evaluator = run.setup.evaluator(run.environment, stop, run.folder.path)
        caught_up = evaluator.catch_up(done)
        if done >= config.steps and not evaluator.missing(done):
            run.folder.note_evaluation(run.facts)
            _log.info("%s has finished %d steps already. Raise steps to extend it.", run.folder.path, done)
        else:
            _steps(config, run, evaluator, stop, [row for row in caught_up if row["step"] == done])
        if config.log.report:
            run.folder.write_report()
        return run.folder.metrics()


def _steps(config: Config, run: launch.Run, evaluator: Evaluator, stop: Stop, unlogged: list[dict[str, Any]]) -> None:
    collector = run.setup.collector(run.environment, stop)
    updater, state, progress = run.load()
    trimmer = allocator.Trimmer()
    history = run.folder.metrics()
    run.folder.log_evaluation(progress.step, unlogged)
    with ProgressDisplay(progress.step, config.steps) as display, stop.listening():
        while True:
            last = progress.step >= config.steps
            step = progress.step + 1
            evaluating = evaluator.is_due(progress.step, last)
            if last or evaluating or run.checkpoints.due(progress.step):
                run.checkpoints.save(state, progress)
            sampling_key, update_key = jax.random.split(jax.random.fold_in(jax.random.key(config.seed), step))
            with run.saving_if_stopped(state, progress):
                if evaluating:
                    run.folder.log_evaluation(progress.step, evaluator.evaluate(state.policy.model, progress.step))
                    evaluator.catch_up(progress.step)
                if last:
                    run.checkpoints.wait()
                    run.checkpoints.delete_old()
                    hosts.gather(stop.poll)  # or a sweep would miss it, and begin its next run
                    return
                watch = Stopwatch()
                experience = collector.collect(state.policy.model, progress, sampling_key, watch)
                with watch("saving"):  # a save reads the state while sampling goes on, and the update would consume it
                    run.checkpoints.wait()

            progress = experience.after(progress)
            with watch("update"):  # a request to stop waits for it
                batch = to_batch(experience.groups, config.rollout.max_new_tokens, config.train.mask_truncated)
                state, progress, update_metrics = updater.update(state, progress, experience.groups, batch, update_key)
                trimmer.after_step()

            metrics = merged({"step": step, **experience.metrics(config), **watch.metrics()}, update_metrics)
            run.folder.log(metrics, collector.records(experience))
            display.show(metrics)
            history.append(metrics)
            _warn_if_stalled(run, history)


def _warn_if_stalled(run: launch.Run, history: list[dict[str, Any]]) -> None:
    stalled = stalls.last_steps(history)
    if stalls.is_time_to_say(len(stalled), len(history)):
        _log.warning("%s See %s.", stalls.explained(stalled), run.folder.path / "rollouts")
