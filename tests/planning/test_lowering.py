"""The real programs, at a recipe's full size, lower for each kind of chip.

That checks tracing, sharding annotations and Pallas's rules for blocks. Nothing is partitioned, compiled or run.
"""

import json
import os
import subprocess
import sys

import needs
import pytest

CUT = ["mesh.tensor=2", "rollout.tensor=4"]
RAGGED = "rollout.attention=ragged"
CHIPS = {  # the kind of device, its cores, and the name of a call to a kernel
    "v5e": ("TPU v5 lite", 1, "tpu_custom_call"),
    "v6e": ("TPU v6 lite", 1, "tpu_custom_call"),
    "v5p": ("TPU v5", 2, "tpu_custom_call"),
    "tpu7x": ("TPU7x", 1, "tpu_custom_call"),
    "h100": ("NVIDIA H100 80GB HBM3", 132, "mosaic_gpu_v2"),
}


def lowered(devices, recipe, model, keys):
    """For each program its calls of an attention kernel, and the programs that have a `ragged_dot`."""
    kind, cores, kernel = CHIPS[devices.partition(":")[0]]
    folder = needs.shared("data/models") / model
    arguments = [devices, str(cores), recipe, f"model.path={folder}", *keys]
    command = [sys.executable, needs.ROOT / "tests/lowering.py", *arguments]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(needs.ROOT)}, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()[-3000:]
    found = json.loads(result.stdout)
    assert found["devices_seen"] == [kind]
    return {name: calls.count(kernel) for name, calls in found["custom_calls"].items()}, found["ragged"]


@pytest.mark.parametrize(
    ("devices", "recipe", "model", "keys", "longest"),
    [
        ("v5e:2x2", "ripo_qwen", "Qwen3-1.7B", ["train.remat=full"], 16_384),
        ("v6e:4x4", "ripo_qwen", "Qwen3-8B", ["train.remat=light", RAGGED, *CUT], 16_384),
        ("v5p:2x2x1", "ripo_qwen", "Qwen3-1.7B", ["train.remat=light"], 16_384),
        pytest.param("tpu7x:2x2x1", "ripo_qwen", "Qwen3-1.7B", ["train.remat=light"], 16_384, marks=pytest.mark.slow),
        ("h100:8", "ripo_qwen", "Qwen3-1.7B", ["train.remat=light"], 16_384),
        ("h100:8", "disco_r1", "DeepSeek-R1-Distill-Qwen-1.5B", ["train.remat=full", *CUT], 9216),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_recipe_lowers_with_the_chip_s_kernels(devices, recipe, model, keys, longest):
    kernels, _ = lowered(devices, recipe, model, keys)
    updates = {name: kernels.pop(name) for name in list(kernels) if name.startswith("update")}
    speculating = {"speculate": 1, "remember": 0} if RAGGED in keys or devices.startswith("h100") else {}
    assert kernels == {"weight copy": 0, "prefill": int(RAGGED in keys), "decode": 1, "optimizer": 0} | speculating
    # One forwards, one for the queries' gradient, and one for the keys' and values'. Recomputing repeats the first.
    assert set(updates.values()) == {4 if "train.remat=full" in keys else 3}
    assert max(int(name.split()[1]) for name in updates) >= longest


@pytest.mark.parametrize(
    ("devices", "model", "in_decode", "in_update"),
    [
        ("v6e:2x2", "gemma-3-1b-it", 0, 6),  # one Splash for full layers, and one for windowed ones
        ("h100:8", "gemma-3-1b-it", 0, 0),
        ("v6e:8x8", "Qwen3-30B-A3B", 1, 3),  # its sampler spreads the experts over two hosts
        ("h100:16", "Qwen3-30B-A3B", 1, 3),
        pytest.param("h100:16", "Olmo-3.1-32B-Instruct", 0, 3, marks=pytest.mark.slow),
    ],
)
def test_windows_and_experts_lower_with_the_kernels_that_serve_them(devices, model, in_decode, in_update):
    kernels, ragged = lowered(devices, "ripo_qwen", model, ["train.remat=light", "mesh.tensor=2"])
    assert (kernels["decode"], kernels["update, 16384 tokens"]) == (in_decode, in_update)
    assert {name.split(",")[0] for name in ragged} == ({"prefill", "decode", "update"} if "8x8" in devices else set())
