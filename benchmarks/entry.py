"""Runs a measurement where the command line would start training, so that it has the same process-level settings."""

import json
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

from benchmarks import processes
from ripo_jax import cli
from ripo_jax.config import Config


def in_place_of_training(measure: Callable[[Config, dict[str, Any]], dict[str, Any]]) -> None:
    job = json.load(sys.stdin)
    with mock.patch(
        "ripo_jax.training.loop.train", lambda config, *_, **__: processes.finish(job, measure(config, job))
    ):
        cli.main(job["argv"])
