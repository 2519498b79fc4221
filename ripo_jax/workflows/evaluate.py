"""Evaluates a run's checkpoint, or a model that has no run, apart from training."""

import contextlib
import dataclasses
import json
import logging
import os
from collections.abc import Sequence
from typing import Any

import jax
import ml_collections
from etils import epath

from ripo_jax import config as configs
from ripo_jax import environment, hosts, records, storage
from ripo_jax.errors import UserError
from ripo_jax.evaluation import evaluator
from ripo_jax.evaluation.benchmarks import Benchmarks
from ripo_jax.hub import ModelFiles
from ripo_jax.rollout.attempts import Attempter
from ripo_jax.stopping import Stop
from ripo_jax.training import checkpoints
from ripo_jax.workflows.saved import SavedModel

_log = logging.getLogger(__name__)


def evaluate(
    config: configs.Config | ml_collections.ConfigDict,
    workdir: str | os.PathLike[str],
    *,
    step: int | None = None,
    devices: Sequence[jax.Device] | None = None,
) -> list[dict[str, Any]]:
    """The lines of `eval.jsonl` for `task.eval` at a step, by default the newest checkpoint. Every host calls it.

    Step 0 is the model of `model.path`, and a `workdir` that holds no run gets that, with a warning.
    """
    config = configs.check(config)
    if not config.task.eval_sources:
        raise UserError("task.eval is not set. Name what to evaluate on, as in --config.task.eval=aime24,my.jsonl.")
    hosts.agree(config.flat() | {"--step": step})
    run, devices, stop = storage.path(workdir), devices or jax.devices(), Stop()
    record, step = _locate(config, run, step)
    with contextlib.ExitStack() as stack:
        with hosts.together():
            outside = stack.enter_context(environment.opened(config))
            pinned = record if "data_fingerprint" in record else {}  # a training run's model, wherever we now stand
            saved = SavedModel(config, pinned, devices)
            files, arch, tokenizer = saved.files, saved.arch, saved.tokenizer
            benchmarks = Benchmarks(config, tokenizer, arch.max_positions, files.stamp(), outside.settings)
            sampler = evaluator.sampler(config, benchmarks, tokenizer, arch, saved.mesh, saved.dtype, saved.resident)
            outside.grader.wait_until_ready()
        hosts.agree(benchmarks.fingerprints | outside.settings)
        attempt = Attempter(sampler, tokenizer, outside, stop, benchmarks.max_new_tokens)
        measure = evaluator.Evaluator(config, benchmarks, attempt, run)
        if measure.missing(step):
            model = saved.load(run, step)
            if not record:
                _write_record(config, run, files)
            with stop.listening():
                measure.evaluate(model, step)
                hosts.gather(stop.poll)
        else:
            _log.info("Step %d has been evaluated in this way already.", step)
        return sorted(measure.results(step), key=lambda row: config.task.eval_sources.index(row["source"]))


@hosts.on_leader
def _locate(config: configs.Config, run: epath.Path, step: int | None) -> tuple[dict[str, Any], int]:
    with storage.explained(run):
        exists = bool(set(storage.names(run)) - {"xla"})  # a refused command may have left compiled programs
        trained = (run / "metrics.jsonl").exists()
    record = records.read_record(run) if exists or step else {}
    changes = configs.differences(configs.stored(record["config"]), config) if record else {}
    if other := [changes[key] for key in configs.MODEL_KEYS if key in changes]:
        raise UserError(f"{run} is of another model: {'; '.join(other)}. Leave out --config to use the run's own.")
    if step is None and not trained:
        _log.warning("%s holds no training run, so this evaluates %s as it is.", run, config.model.path)
    return record, checkpoints.find(run).step if step is None and trained else step or 0


@hosts.on_leader
def _write_record(config: configs.Config, run: epath.Path, files: ModelFiles) -> None:
    record = {"format_version": records.FORMAT_VERSION, "config": dataclasses.asdict(config)}
    record |= {"model_revision": files.revision, "model_location": files.location}
    with storage.explained(run):
        run.mkdir(parents=True, exist_ok=True)
        storage.replace(run / "config.json", json.dumps(record, indent=2) + "\n")
