"""A few minutes' test of new machines, before a run of days depends on them."""

import dataclasses
import json
import uuid
from collections.abc import Iterator
from typing import Any

import jax
from etils import epath

from ripo_jax import storage
from ripo_jax.cluster import hardware, hosts
from ripo_jax.config import Config, Log
from ripo_jax.models import backends, comparisons
from ripo_jax.planning import tuning
from ripo_jax.planning.layout import Layout, architecture
from ripo_jax.storage import locks
from ripo_jax.storage.hub import ModelFiles
from ripo_jax.training import loop

Finding = tuple[str, bool]  # a line to print, and whether all is well

_NEW_TOKENS = 256
_LARGEST_GAP = {"float32": 2e-3, "bfloat16": 1.0}  # a wrong kernel or mask gives several nats


def run(config: Config, workdir: str) -> Iterator[Finding]:
    """Every host runs it. It leaves nothing in `workdir`."""
    folder = storage.path(workdir) / hosts.gather(lambda: f"check-{uuid.uuid4().hex[:8]}")[0]
    (settings, *_) = hosts.gather(lambda: ModelFiles(config.model.path).json("config.json", required=True))
    layout = Layout(config, architecture(config, settings), hardware.present(jax.devices()))
    yield f"{jax.device_count()} × {layout.machines.chip.name} on {jax.process_count()} host(s)", True
    hosts.on_leader(lambda: locks.acquire(folder).release())()
    try:
        yield f"{workdir} can be written and read", True
        tuned = tuning.tuned(layout, jax.devices(), {})
        for section, usual in layout.kernels.items():
            if tuned.kernels[section] == backends.XLA != usual:
                yield f"no kernel for {section}.attention passed its trial, so the slow xla stands in", False
        yield from _kernels(tuned)
        yield from _one_step(layout, folder)
    finally:
        if hosts.is_leader():
            storage.remove(folder)


def _kernels(layout: Layout) -> Iterator[Finding]:
    shape = (layout.arch.heads, layout.arch.kv_heads, layout.arch.head_dim)
    training = layout.compute.attention
    decoding = layout.decoding
    queries = [1 + proposals for proposals in layout.speculation.options]
    length = 1024 if training == backends.XLA else 2048

    windows = [None, comparisons.WINDOW] if layout.attention_shape.window else [None]

    def training_errors() -> list[dict[str, float]]:
        return [comparisons.packed_errors(training, *shape, length, window=w) for w in windows]

    def decoding_errors() -> list[dict[str, float]]:
        return [comparisons.paged_errors(decoding, *shape, queries=n, window=w) for n in queries for w in windows]

    for label, compare in (
        (f"training attention ({training.label})", training_errors),
        (f"decoding attention ({decoding.label})", decoding_errors),
    ):
        errors = [error for host in hosts.gather(compare) for case in host for error in case.values()]
        good = all(error < comparisons.TOLERANCE for error in errors)
        yield f"{label} differs from plain attention by {max(errors):.1e}, of {comparisons.TOLERANCE} allowed", good


def _one_step(layout: Layout, folder: epath.Path) -> Iterator[Finding]:
    """One mini-batch of short answers. An entropy bonus has them all scored, though none may be right."""
    config = layout.config
    tokens = config.rollout.max_new_tokens if config.is_supervised else min(config.rollout.max_new_tokens, _NEW_TOKENS)
    changes = {"dynamic_sampling": False, "entropy_coef": 1e-3, "overlong_buffer": None}
    sizes: dict[str, Any] = {"prompts": config.train.minibatch_prompts, "spare_prompts": 0, "max_new_tokens": tokens}
    short = dataclasses.replace(
        config,
        steps=1,
        epochs=None,
        eval=dataclasses.replace(config.eval, every=0),
        log=Log(report=False),
        objective=config.objective | {key: value for key, value in changes.items() if key in config.objective},
        rollout=dataclasses.replace(config.rollout, **sizes),
        train=dataclasses.replace(config.train, mask_truncated=False),
    )
    (row,) = loop.train(short, folder)
    gap = row["logp_gap"]
    limit = _LARGEST_GAP[layout.dtype.name]
    line = f"sampler and trainer differ by at most {gap} in a {layout.dtype} log-probability, of {limit} allowed"
    if config.is_supervised:
        yield f"an update on demonstrations has a loss of {row['loss']}", not row["skipped_updates"]
    else:
        yield line, gap is not None and gap < limit and not row["skipped_updates"]

    times = json.loads(hosts.on_leader((folder / "checkpoints" / "1" / "_CHECKPOINT_METADATA").read_bytes)())
    seconds = (times["commit_timestamp_nsecs"] - times["init_timestamp_nsecs"]) / 1e9
    advice = "; if preemption gives less notice than that, rely on checkpoint.minutes"
    yield f"a checkpoint of {layout.checkpoint_bytes / hardware.GIB:.3g} GiB took {seconds:.1f} s{advice}", True
