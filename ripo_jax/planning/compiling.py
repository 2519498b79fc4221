"""Compiles a run's programs for a TPU slice that is not present, and reads the compiler's memory figures."""

import importlib.util
import logging
import os
import re
import tempfile
from typing import Any

import jax
from jax.experimental import topologies

from ripo_jax.cluster import hardware
from ripo_jax.core.errors import UserError
from ripo_jax.planning import programs
from ripo_jax.planning.layout import Layout

_log = logging.getLogger(__name__)
_GATHERED = re.compile(r"= \(?((?:\w+\[[\d,]*\]\S* ?)+)\)? all-gather(?:-start)?\(")
# libtpu would otherwise ask the cloud's metadata server what machine this is.
_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


def figures(layout: Layout, topology: str) -> dict[str, Any]:
    """For each program, its temporaries and the peak on a device with all that exists beside it, in bytes.

    `gathers` has the shapes that its all-gathers produce.
    """
    traced = programs.trace(layout, _devices(layout, topology))
    return {name: _compile(name, program) for name, program in traced.items()}


def _compile(name: str, program: programs.Program) -> dict[str, Any]:
    _log.info("Compiling: %s.", name)
    try:
        compiled = program.traced.lower().compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return {"error": str(error).partition("\n")[0][:300]}
    # Not `temp_size_in_bytes`, which on a TPU counts the gaps between buffers twice. The peak leaves them out.
    used: Any = compiled.memory_analysis()
    temporaries = used.peak_memory_in_bytes - used.argument_size_in_bytes
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(_GATHERED.findall(compiled.as_text() or "")))
    gathers = [[int(n) for n in shape.split(",")] for shape in sorted(set(shapes))]
    return {"temporaries": temporaries, "peak": program.beside + used.peak_memory_in_bytes, "gathers": gathers}


def _devices(layout: Layout, topology: str) -> list[jax.Device]:
    if layout.machines.chip.platform != "tpu":
        raise UserError(f"--topology compiles for TPUs only. For an estimate, use --devices={topology}.")
    if not importlib.util.find_spec("libtpu"):
        raise UserError(f'--topology needs libtpu: pip install ".[tpu]". For an estimate, use --devices={topology}.')
    for key, value in (_OFFLINE | {"TPU_LOG_DIR": tempfile.gettempdir() + "/tpu_logs"}).items():
        os.environ.setdefault(key, value)
    slices, one = hardware.split_slices(topology)
    options: dict[str, Any] = {"num_slices": slices} if slices > 1 else {}
    # A v4 chip has two cores, which the cloud presents as one device. The compiler does so only when asked.
    if one.startswith("v4:"):
        options["chip_config_name"] = "megacore"
    try:
        return topologies.get_topology_desc(one, "tpu", **options).devices
    except jax.errors.JaxRuntimeError as error:
        raise UserError(f"libtpu does not know the slice {topology}: {str(error).splitlines()[0][:200]}") from error
