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
    trimmer.after_step()
    held.append(megabytes() - start)
print(json.dumps(held))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="The settings are glibc's.")
def test_freed_memory_is_kept_until_the_process_has_grown_by_a_tenth():
    sizes = [200, 210, 50, 260, 300, 310, 400]
    held = [200, 210, 210, 0, 300, 310, 0]
    command = [sys.executable, "-c", STEPS, json.dumps(sizes)]
    output = subprocess.check_output(command, env=os.environ | {"JAX_PLATFORMS": "cpu"})
    assert json.loads(output) == pytest.approx(held, abs=4)
