"""What the benchmark runs on, and the best speed that JAX reaches there on large float32 matrix products."""

import importlib.metadata
import json
import platform
import re
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import processes, timing


def cpu() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    return name[1] if name else platform.processor()


def describe(size: int) -> dict[str, Any]:
    packages = {package: importlib.metadata.version(package) for package in ("jax", "jaxlib")}
    x = jax.random.normal(jax.random.key(0), (size, size))
    product = jax.jit(jnp.matmul)
    seconds = timing.in_turn({"product": lambda: product(x, x).block_until_ready()}, 20)["product"]
    return {
        "platform": jax.default_backend(),
        "cpu": cpu(),
        "cores": processes.cores(),
        "versions": {"python": platform.python_version()} | packages,
        "flops": 2 * size**3 / min(seconds),
    }


if __name__ == "__main__":
    job = json.load(sys.stdin)
    processes.finish(job, describe(job["size"]))
