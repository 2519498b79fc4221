"""A whole run in one call. The loop itself is `Trainer.run`."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import ml_collections

from ripo_jax.config import Config
from ripo_jax.training.trainer import Trainer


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
    with Trainer(config, workdir=workdir, branch=branch, accept_changes=accept_changes, devices=devices) as trainer:
        return trainer.run()
