"""Lowers a recipe's programs for chips that are not present, and prints what they hold.

    python lowering.py DEVICES CORES RECIPE [KEY=VALUE ...]

It needs a process of its own, since JAX remembers a mesh by its devices, and here those are simulated CPUs.
"""

import json
import re
import sys

import jax
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh

from ripo_jax import config_files
from ripo_jax.cluster import hardware
from ripo_jax.cluster.sharding import MESH_AXES
from ripo_jax.planning import programs
from ripo_jax.planning.layout import Layout, architecture
from ripo_jax.storage.hub import ModelFiles

PLATFORMS = {"tpu": "tpu", "gpu": "cuda"}


def pose_as(chip, cores):
    """Code that asks the abstract mesh for its device, Pallas included, is told of this chip."""
    device = AbstractDevice(device_kind=chip.name, num_cores=cores, platform=chip.platform)
    Mesh.abstract_mesh = property(
        lambda mesh: AbstractMesh(mesh.axis_sizes, mesh.axis_names, mesh.axis_types, abstract_device=device)
    )


def lowered(function, arguments, devices):
    """The text of a function on one device of this kind, as in `v6e:2x2`. This needs no process of its own."""
    chip = hardware.named(devices).chip
    device = AbstractDevice(device_kind=chip.name, num_cores=1, platform=chip.platform)
    with jax.sharding.use_abstract_mesh(
        AbstractMesh((1, 1, 1), MESH_AXES, (AxisType.Auto,) * 3, abstract_device=device)
    ):
        traced = jax.jit(function).trace(*arguments)
        return traced.lower(lowering_platforms=(PLATFORMS[chip.platform],)).as_text()


def record_devices_seen():
    """The set to which each later question for the current mesh adds the kind of its device."""
    seen, current_mesh = set(), jax.sharding.get_abstract_mesh

    def recording():
        mesh = current_mesh()
        seen.add(mesh.abstract_device.device_kind if mesh.abstract_device else jax.default_backend())
        return mesh

    jax.sharding.get_abstract_mesh = recording
    return seen


def main(devices, cores, recipe, *keys):
    machines = hardware.named(devices)
    jax.config.update("jax_num_cpu_devices", machines.devices)
    pose_as(machines.chip, int(cores))
    seen = record_devices_seen()

    config = config_files.load(recipe, dict(key.split("=", 1) for key in keys))
    layout = Layout(config, architecture(config, ModelFiles(config.model.path).json("config.json")), machines)
    platform = PLATFORMS[machines.chip.platform]
    calls, ragged = {}, []
    for name, program in programs.trace(layout, jax.devices()).items():
        text = program.traced.lower(lowering_platforms=(platform,)).as_text()
        calls[name] = re.findall(r"custom_call @(\w+)", text)
        ragged += [name] * ("chlo.ragged_dot" in text)
    print(json.dumps({"devices_seen": sorted(seen), "custom_calls": calls, "ragged": ragged}))


if __name__ == "__main__":
    main(*sys.argv[1:])
