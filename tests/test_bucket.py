import os
import subprocess
import sys

import needs
import pytest


@pytest.mark.slow
def test_a_run_in_a_bucket_outlives_a_kill_and_keeps_a_second_run_out(model_dir, tmp_path):
    """With the real storage clients, and a server that stands in for the bucket."""
    command = [*needs.no_network(), sys.executable, needs.ROOT / "tests/bucket_scenario.py", model_dir, tmp_path]
    env = os.environ | {"PYTHONPATH": str(needs.ROOT)}
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0 and "ran to its end" in result.stdout, result.stderr[-4000:]
