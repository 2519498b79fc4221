"""A stalled process ends, and says where it stood. These programs load no JAX."""

import contextlib
import signal
import subprocess
import sys
import time

import needs
import processes
import pytest

START = """
import ctypes, os, signal, threading, time
from ripo_jax.core import watchdog
dog = watchdog.Watchdog(minutes=1 / 60)
"""
PROGRAMS = {
    "stalls": """
def stuck_in_a_save():
    threading.Event().wait()
def waits_for_it():
    thread.join()
thread = threading.Thread(target=stuck_in_a_save, name="saver")
thread.start()
waits_for_it()
""",
    "works, then hears the same": """
for work in (watchdog.progress, lambda: watchdog.hear([0, i])):
    for i in range(60):
        work()
        time.sleep(0.025)
print("Outlived both", flush=True)
while True:
    watchdog.hear([0, i])
    time.sleep(0.025)
""",
    "suspends itself": """
print("Ready", flush=True)
signal.raise_signal(signal.SIGSTOP)
time.sleep(0.2)
""",
    "holds the lock": """
def holds_the_lock():
    ctypes.PyDLL(None).pause()
dog.guard_interpreter()
time.sleep(0.3)
holds_the_lock()
""",
}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """The programs mostly sleep, so they run side by side."""
    folder = tmp_path_factory.mktemp("watchdog")
    with contextlib.ExitStack() as stack:
        yield {
            name: stack.enter_context(processes.Process(folder, [], 1, START + code)) for name, code in PROGRAMS.items()
        }


def test_the_time_of_a_suspended_process_does_not_count(running):
    process = running["suspends itself"]
    processes.wait_for(lambda: "Ready" in process.output, [process])
    time.sleep(1.5)
    process.send_signal(signal.SIGCONT)
    process.ends_with(0)


def test_a_stall_shows_every_thread_s_stack_twice_and_ends_the_process(running):
    output = running["stalls"].ends_with(124)
    assert [output.count(part) for part in ("Thread saver", "in stuck_in_a_save", "in waits_for_it")] == [2, 2, 2]
    assert output.endswith("raise --stall-minutes.\n")


def test_a_call_that_keeps_the_interpreter_s_lock_is_ended_too(running):
    assert "in holds_the_lock" in running["holds the lock"].ends_with(1)


def test_output_that_no_one_reads_does_not_hold_the_process():
    code = START + "watchdog._PATIENCE_WITH_OUTPUT_S = 0.1\nwhile True: os.write(2, bytes(4096))"
    with subprocess.Popen([sys.executable, "-c", code], cwd=needs.ROOT, stderr=subprocess.PIPE) as process:
        try:
            assert process.wait(60) == 124
        finally:
            process.kill()


def test_work_here_or_on_another_host_is_progress_and_hearing_the_same_again_is_not(running):
    assert "Outlived both" in running["works, then hears the same"].ends_with(124)
