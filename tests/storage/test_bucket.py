"""With the real storage clients, and a server that stands in for the bucket."""

import os
import subprocess
import sys

import needs
import pytest


def play(scenario, folder, *arguments):
    command = [*needs.no_network(), sys.executable, needs.ROOT / "tests" / scenario, *arguments]
    env = os.environ | {"PYTHONPATH": str(needs.ROOT)}
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0 and "ran to its end" in result.stdout, result.stderr[-4000:]
    return result.stderr


@pytest.mark.slow
def test_a_run_in_a_bucket_outlives_a_kill_and_keeps_a_second_run_out(model_dir, tmp_path):
    play("bucket_scenario.py", tmp_path, model_dir, tmp_path)


def test_a_bucket_that_fails_never_reads_as_empty(tmp_path):
    assert "gcsfs" not in play("outage_scenario.py", tmp_path)  # as in a traceback
