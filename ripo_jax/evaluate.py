"""Evaluates a run's checkpoint, or a model that has no run, apart from training."""

import contextlib
import dataclasses
import json
import logging
import os
from collections.abc import Sequence
from typing import Any

import jax
from etils import epath

from ripo_jax import config as configs
from ripo_jax import environment, hardware, hosts, records, sharding, storage
from ripo_jax.errors import UserError
from ripo_jax.evaluation import evaluator
from ripo_jax.evaluation.benchmarks import Benchmarks
from ripo_jax.hub import ModelFiles
from ripo_jax.models import weights
from ripo_jax.models.transformer import Transformer
from ripo_jax.rollout.attempts import Attempter
from ripo_jax.stopping import Stop
from ripo_jax.tokenizer import Tokenizer
from ripo_jax.training import checkpoints
from ripo_jax.training.layout import architecture, compute_type

_log = logging.getLogger(__name__)


def evaluate(
    config: configs.Config,
    workdir: str | os.PathLike[str],
    step: int | None = None,
    devices: Sequence[jax.Device] | None = None,
) -> list[dict[str, Any]]:
    """The lines of `eval.jsonl` for `task.eval` at a step, by default the newest checkpoint. Every host calls it.

    Step 0 is the model of `model.path`, and a `workdir` that holds no run gets that.
    """
    if not config.task.eval_sources:
        raise UserError("task.eval is not set. Name what to evaluate on, as in --config.task.eval=aime24,my.jsonl.")
    hosts.agree(config.flat() | {"--step": step})
    run, devices, stop = storage.path(workdir), devices or jax.devices(), Stop()
    record, step = _locate(config, run, step)
    dtype = compute_type(config, hardware.present(devices).chip)
    with contextlib.ExitStack() as stack:
        with hosts.together():
            outside = stack.enter_context(environment.opened(config))
            pinned = record if "data_fingerprint" in record else {}  # a training run's model, wherever we now stand
            files = ModelFiles(pinned.get("model_location", config.model.path), pinned.get("model_revision"))
            arch, tokenizer = architecture(config, files.json("config.json", required=True)), Tokenizer(files)
            benchmarks = Benchmarks(config, tokenizer, arch.max_positions, files.stamp(), outside.settings)
            mesh = sharding.make_mesh(devices, *sharding.mesh_shape(len(devices), width=arch.embed))
            resident = weights.per_device(arch, mesh) * dtype.itemsize
            sampler = evaluator.sampler(config, benchmarks, tokenizer, arch, mesh, dtype, resident)
            outside.grader.wait_until_ready()
        hosts.agree(benchmarks.fingerprints | outside.settings)
        attempt = Attempter(sampler, tokenizer, outside, stop, benchmarks.max_new_tokens)
        measure = evaluator.Evaluator(config, benchmarks, attempt, run)
        if measure.missing(step):
            original = not step or arch.lora_rank
            with hosts.together():
                saved = checkpoints.find(run, step) if step else None
                if original:
                    weights.verify(files, arch)
            named = weights.load(files, arch, mesh, dtype).named_weights() if original else {}
            named |= saved.weights(_cast(weights.abstract(arch, mesh).trained(), dtype)) if saved else {}
            named = weights.fresh(arch, mesh, jax.random.key(config.seed)) | named
            if not record:
                _write_record(config, run, files)
            with stop.listening():
                measure.evaluate(Transformer(arch, named), step)
        else:
            _log.info("Step %d has been evaluated in this way already.", step)
        return sorted(measure.results(step), key=lambda row: config.task.eval_sources.index(row["source"]))


def _cast(shapes: dict[str, Any], dtype: Any) -> dict[str, Any]:
    return {name: jax.ShapeDtypeStruct(x.shape, dtype, sharding=x.sharding) for name, x in shapes.items()}


@hosts.on_leader
def _locate(config: configs.Config, run: epath.Path, step: int | None) -> tuple[dict[str, Any], int]:
    with storage.explained(run):
        exists, trained = bool(storage.names(run)), (run / "metrics.jsonl").exists()
    record = records.read_record(run) if exists or step else {}
    changes = configs.differences(configs.check(record["config"]), config) if record else {}
    if other := [changes[key] for key in configs.MODEL_KEYS if key in changes]:
        raise UserError(f"{run} is of another model: {'; '.join(other)}. Leave out --config to use the run's own.")
    return record, checkpoints.find(run).step if step is None and trained else step or 0


@hosts.on_leader
def _write_record(config: configs.Config, run: epath.Path, files: ModelFiles) -> None:
    record = {"format_version": records.FORMAT_VERSION, "config": dataclasses.asdict(config)}
    record |= {"model_revision": files.revision, "model_location": files.location}
    with storage.explained(run):
        run.mkdir(parents=True, exist_ok=True)
        storage.replace(run / "config.json", json.dumps(record, indent=2) + "\n")
