"""Runs main.py until the sampler first hands back tokens. A dispatch draws several, so the very first is earlier."""

import json
import runpy
import sys
import time
from typing import Any
from unittest import mock

from benchmarks import processes, timing
from ripo_jax.sampler.sampler import Sampler


def main(job: dict[str, Any]) -> None:
    spans: list[timing.Span] = []
    timing.on_compiling(spans.append)
    stream = Sampler.stream

    def until_first_tokens(*args: Any, **kwargs: Any) -> None:
        ready = time.time() - job["launched"]
        next(stream(*args, **kwargs))
        seconds = time.time() - job["launched"]
        processes.finish(job, {"seconds": seconds, "seconds_setup": ready, "compiling": timing.covered(spans)})

    sys.argv = ["main.py", *job["argv"], f"--workdir={job['workdir']}"]
    with mock.patch.object(Sampler, "stream", until_first_tokens):
        runpy.run_path("main.py", run_name="__main__")


if __name__ == "__main__":
    main(json.load(sys.stdin))
