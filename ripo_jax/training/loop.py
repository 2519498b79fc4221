"""The training loop."""

import logging
import os
from collections.abc import Sequence
from typing import Any

import jax
import ml_collections
import tqdm

from ripo_jax import allocator, hosts
from ripo_jax.config import Config, check
from ripo_jax.evaluation.evaluator import Evaluator
from ripo_jax.objectives.base import merged
from ripo_jax.stopping import Stop
from ripo_jax.stopwatch import Stopwatch
from ripo_jax.training import launch
from ripo_jax.training.gradient import to_batch

_log = logging.getLogger(__name__)
_NOTHING_TO_COMPARE = (
    "In step 1 no prompt got answers with different rewards (the mean is %.3g), so there was nothing to learn from. "
    "If that goes on, the problems are too hard or too easy, or the reward misreads the answers. See %s."
)


def train(
    config: Config | ml_collections.ConfigDict,
    workdir: str | os.PathLike[str],
    devices: Sequence[jax.Device] | None = None,
    branch: str | None = None,
) -> list[dict[str, Any]]:
    """Trains, or goes on training, in `workdir`, and returns the metrics of every step. Every host calls it.

    `branch` is RUN:STEP, for a new run that starts from that checkpoint. On SIGTERM or Ctrl-C it saves the last
    finished step and raises `Stopped`.
    """
    config = check(config)
    with launch.opened(config, workdir, devices or jax.devices(), branch) as run:
        stop, done = Stop(), run.checkpoints.latest
        evaluator = run.setup.evaluator(run.environment, stop, run.folder.path)
        if done >= config.steps and not evaluator.missing(done):
            _log.info("%s has finished %d steps already. Raise steps to extend it.", run.folder.path, done)
        else:
            _steps(config, run, evaluator, stop)
        if config.log.report:
            run.folder.write_report()
        return run.folder.metrics()


def _steps(config: Config, run: launch.Run, evaluator: Evaluator, stop: Stop) -> None:
    collector, (updater, state, progress) = run.setup.collector(run.environment, stop), run.load()
    bar = tqdm.tqdm(None, None, config.steps, initial=progress.step, unit="step", disable=not hosts.is_leader())
    trimmer = allocator.Trimmer()
    with bar, stop.listening():
        while True:
            last, step = progress.step >= config.steps, progress.step + 1
            evaluating = evaluator.is_due(progress.step, last)
            if last or evaluating or run.checkpoints.due(progress.step):
                run.checkpoints.save(state, progress)
            sampling_key, update_key = jax.random.split(jax.random.fold_in(jax.random.key(config.seed), step))
            with run.saving_if_stopped(state, progress):
                if evaluating:
                    run.folder.log_evaluation(progress.step, evaluator.evaluate(state.policy.model, progress.step))
                if last:
                    run.checkpoints.wait()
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
            bar.set_postfix(reward=f"{metrics['reward']:.3f}", length=f"{metrics['length_mean']:.0f}", refresh=False)
            bar.update()
            _warn_if_nothing_to_learn(run, metrics)


def _warn_if_nothing_to_learn(run: launch.Run, metrics: dict[str, Any]) -> None:
    if metrics["step"] == 1 and not metrics["mixed_groups"] and not run.setup.layout.objective.needs_critic:
        _log.warning(_NOTHING_TO_COMPARE, metrics["reward"], run.folder.path / "rollouts")
