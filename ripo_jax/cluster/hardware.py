"""What the trainer needs to know of a device, whether it is present or only planned for."""

import dataclasses
import math
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

import jax

from ripo_jax.cluster import device_order
from ripo_jax.core.errors import UserError, unknown

GIB = 2**30
_MOST_CHIPS = 9216  # a whole TPU7x pod
GPU_MEMORY_SHARE = 0.92  # what the command line lets JAX take; the rest is for CUDA, NCCL and compiled code


@dataclasses.dataclass(frozen=True)
class Chip:
    """A kind of chip. The figures are those of one device, which on TPU7x is half of a chip."""

    name: str
    platform: str  # cpu, gpu or tpu
    memory: float | None = None  # the bytes that JAX may use; None on a CPU
    flops: float | None = None  # the vendor's peak for dense bfloat16 products
    bandwidth: float | None = None  # the vendor's peak, in bytes a second
    cuda: int = 0  # the major compute capability
    devices_per_chip: int = 1


class Machines(NamedTuple):
    """The kind of chip that a run has, and how many devices."""

    chip: Chip
    devices: int
    per_host: int
    slices: int = 1  # of TPUs, which share the devices equally

    @property
    def chips(self) -> int:
        """What a cloud bills for."""
        return math.ceil(self.devices / self.chip.devices_per_chip)


_CHIPS = {
    "v4": Chip("TPU v4", "tpu", 30.75 * GIB, 275e12, 1.23e12),
    "v5e": Chip("TPU v5 lite", "tpu", 15.75 * GIB, 197e12, 0.82e12),
    "v5p": Chip("TPU v5", "tpu", 95 * GIB, 459e12, 2.77e12),
    "v6e": Chip("TPU v6 lite", "tpu", 31.25 * GIB, 918e12, 1.64e12),
    "tpu7x": Chip("TPU7x", "tpu", 94.75 * GIB, 2307e12 / 2, 7.38e12 / 2, devices_per_chip=2),
    "a100": Chip("NVIDIA A100-SXM4-80GB", "gpu", GPU_MEMORY_SHARE * 79 * GIB, 312e12, 2.04e12, cuda=8),
    "h100": Chip("NVIDIA H100 80GB HBM3", "gpu", GPU_MEMORY_SHARE * 79 * GIB, 989e12, 3.35e12, cuda=9),
    "h200": Chip("NVIDIA H200", "gpu", GPU_MEMORY_SHARE * 139 * GIB, 989e12, 4.8e12, cuda=9),
    "b200": Chip("NVIDIA B200", "gpu", GPU_MEMORY_SHARE * 178 * GIB, 2250e12, 8e12, cuda=10),
}
_EXAMPLE_SIZES = {"v4": "2x2x4", "v5p": "2x2x4", "tpu7x": "2x2x4", "v5e": "4x4", "v6e": "4x4"}


def _chip(device: jax.Device) -> Chip:
    """A device that is present. Its speeds are known only if it is in the table above."""
    known = {chip.name: chip for chip in _CHIPS.values()}
    chip = known.get(device.device_kind, Chip(device.device_kind, device.platform))
    capability = re.fullmatch(r"(\d+)\.\d+", str(getattr(device, "compute_capability", "")))
    memory = (device.memory_stats() or {}).get("bytes_limit")
    return dataclasses.replace(chip, memory=memory, cuda=int(capability[1]) if capability else 0)


def split_slices(text: str) -> tuple[int, str]:
    """How many slices a name such as 2xv5e:4x4 stands for, and the name of one."""
    several = re.fullmatch(r"([1-9]\d{0,3})x(.*)", text.lower())
    return (int(several[1]), several[2]) if several else (1, text.lower())


def named(text: str) -> Machines:
    """A TPU slice such as v5e:4x4 or v5p:2x2x2, several as in 2xv5e:4x4, or GPUs such as h100:16, in hosts of eight."""
    slices, one = split_slices(text)
    name, _, shape = one.partition(":")
    if not shape:
        name = name.partition("-")[0]  # so that the cloud's v5e-64 is told the form
    if name not in _CHIPS:
        raise unknown("chip", name, _CHIPS)
    example = _EXAMPLE_SIZES.get(name, "8")
    sides = [r"[1-9]\d{0,2}"] * len(example.split("x"))
    if not re.fullmatch("x".join(sides), shape):
        raise UserError(f"{text!r} needs its size after the colon, as in {name}:{example}.")
    chip = _CHIPS[name]
    in_slice = math.prod(map(int, shape.split("x")))
    chips = slices * in_slice
    if slices > 1 and chip.platform != "tpu":
        raise UserError(f"Only TPUs come in slices. Give the number of GPUs, as in {name}:{chips}.")
    if chips > _MOST_CHIPS:
        raise UserError(f"{text} has {chips} chips, but a plan is for at most {_MOST_CHIPS}.")
    one_vm = name in ("v5e", "v6e") and chips == in_slice == 8
    on_host = math.gcd(in_slice, 8 if one_vm or chip.platform == "gpu" else 4)
    return Machines(chip, chips * chip.devices_per_chip, on_host * chip.devices_per_chip, slices)


def present(devices: Sequence[jax.Device]) -> Machines:
    """The hosts of these devices. Each host sees the memory of its own only, and takes the others for the same."""
    own = [device for device in devices if device.process_index == jax.process_index()]
    return Machines(_chip(own[0]), len(devices), len(own), len(device_order.slices(devices)))


def claim_gpu_memory() -> None:
    """Lets JAX take most of a GPU's memory, unless the user has chosen a share."""
    # JAX refuses to start if both the variable and its older name are set.
    if not (os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION")):
        os.environ["XLA_CLIENT_MEM_FRACTION"] = str(GPU_MEMORY_SHARE)
