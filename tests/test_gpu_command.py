"""`make test-gpu`'s own line, run on stand-in tests, so that it needs no GPU."""

import shlex
import subprocess
import sys

import needs
import pytest

STAND_INS = """
import ctypes, pytest

pytestmark = pytest.mark.gpu

def test_stuck():
    ctypes.PyDLL(None).sleep(600)  # in C, and holding the interpreter's lock

def test_later():
    assert 1 + 1 == 2
"""


@pytest.mark.slow
def test_a_test_that_hangs_is_named_and_ended_and_the_others_still_run(tmp_path):
    make = ["make", "--dry-run", "--no-print-directory", "--old-file=install", "test-gpu", "GPU_TEST_SECONDS=3"]
    line = subprocess.check_output(make, cwd=needs.ROOT, text=True).replace("\\\n", "")
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test_gpu.py").write_text(STAND_INS)

    command = [sys.executable, *shlex.split(line)[1:]]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    lines = [line.strip() for line in result.stdout.splitlines()]
    assert result.returncode == 1 and "1 failed, 1 passed" in lines[-1]
    verdict = next(i for i, line in enumerate(lines) if "FAILED tests/test_gpu.py::test_stuck" in line)
    assert "tests/test_gpu.py::test_stuck" in lines[:verdict]
    assert "in test_stuck" in result.stderr  # where it stood
