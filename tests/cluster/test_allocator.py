"""What a process holds of the memory that it has freed."""

import json
import os
import platform
import subprocess
import sys

import pytest

# In a process of its own, since the settings cannot be undone.
STEPS = """
import json, sys
from ripo_jax.cluster import allocator

def megabytes():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmRSS")) / 1024

allocator.keep_freed_memory()
trimmer = allocator.Trimmer()
start = megabytes()
held = []
for size in json.loads(sys.argv[1]):
    block = b"x" * (size * 2**20)
    del block
    getattr(trimmer, sys.argv[2])()
    held.append(megabytes() - start)
print(json.dumps(held))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="The settings are glibc's.")
@pytest.mark.parametrize(
    ("when", "sizes", "held"),
    [
        ("after_step", [100, 105, 25, 130, 150, 155, 200], [100, 105, 105, 0, 150, 155, 0]),
        ("at_peak", [20, 100, 101, 25, 106, 50], [0, 100, 101, 101, 0, 50]),
    ],
)
def test_freed_memory_is_kept_until_the_process_has_grown(when, sizes, held):
    command = [sys.executable, "-c", STEPS, json.dumps(sizes), when]
    output = subprocess.check_output(command, env=os.environ | {"JAX_PLATFORMS": "cpu"})
    assert json.loads(output) == pytest.approx(held, abs=4)
