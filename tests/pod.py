"""Two hosts on terminals of their own, under a loop that restarts them, and the faults that befall them."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import time
from typing import NamedTuple

import needs
import processes

from ripo_jax.core import watchdog

# As under ssh: the terminal is the process's own, so its closing sends SIGHUP.
ON_A_TERMINAL = """
import fcntl, signal, termios
signal.signal(signal.SIGHUP, signal.SIG_DFL)
fcntl.ioctl(2, termios.TIOCSCTTY, 0)
from ripo_jax import cli
cli.main()
"""
SIGNALS = {"kill": signal.SIGKILL, "terminate": signal.SIGTERM, "freeze": signal.SIGSTOP}


class Fault(NamedTuple):
    kind: str
    hosts: tuple[int, ...]
    moment: str  # launch, step or save
    delay: float  # seconds after that moment


def faults(count, seed):
    """The kinds take turns, so that any four in a row are all of them."""
    rng = random.Random(seed)
    for number in range(count):
        kind = ("close", "freeze", "kill", "terminate")[number % 4]
        hosts = rng.choice([(0,), (1,)] if kind == "freeze" else [(0,), (1,), (0, 1)])
        moment = rng.choice(["step", "save"] if kind in ("close", "freeze") else ["launch", "step", "save"])
        yield Fault(kind, hosts, moment, rng.uniform(0, {"launch": 12, "step": 1, "save": 0.2}[moment]))


class Host(subprocess.Popen):
    def __init__(self, folder, arguments):
        self._terminal, theirs = os.openpty()
        os.set_blocking(self._terminal, False)
        self.shown = b""
        env = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "PYTHONPATH": str(needs.ROOT)}
        env["JAX_COMPILATION_CACHE_DIR"] = str(folder / "xla")  # a kill may leave an entry half written
        command = [sys.executable, "-c", ON_A_TERMINAL, *arguments]
        super().__init__(command, env=env, cwd=folder, stdout=theirs, stderr=theirs, start_new_session=True)
        os.close(theirs)

    def read_terminal(self):
        with contextlib.suppress(OSError):  # nothing new, or the process has ended
            while self._terminal is not None and (text := os.read(self._terminal, 2**16)):
                self.shown += text

    def has_shown(self, *texts):
        self.read_terminal()
        return any(text in self.shown for text in texts)

    def close_terminal(self):
        if self._terminal is not None:
            os.close(self._terminal)
        self._terminal = None


class Pod:
    def __init__(self, folder, run, *arguments):
        self._folder = folder
        self._run = run
        self._arguments = [*arguments, f"--workdir={run}", "--stall-minutes=0.5"]
        self._hosts = []

    def suffer(self, fault):
        """Returns the hosts' exit statuses, which are None for those that still run."""
        if not self._hosts:
            self._launch()
        if fault.moment != "launch":
            self._await_steps(1)
        if fault.moment == "save":
            self._while_running(lambda: any(self._run.glob("checkpoints/*.unfinished")))
        time.sleep(fault.delay)

        for number in fault.hosts:
            if fault.kind == "close":
                self._hosts[number].close_terminal()
            else:
                self._hosts[number].send_signal(SIGNALS[fault.kind])
        if fault.kind == "close":
            self._await_steps(2)
            return self._statuses()

        frozen = fault.hosts if fault.kind == "freeze" else ()
        self._until(lambda: all(status is not None or n in frozen for n, status in enumerate(self._statuses())))
        statuses = self._statuses()
        assert 0 not in statuses, self._shown()
        self.stop()
        return statuses

    def finish(self, *arguments):
        self.stop()
        self._arguments += arguments
        self._launch()
        self._while_running(lambda: self._statuses() == [0, 0])
        self.stop()

    def stop(self):
        for host in self._hosts:
            host.kill()
            host.wait()
            host.close_terminal()
        self._hosts = []

    def steps(self):
        file = self._run / "metrics.jsonl"
        return file.read_bytes().count(b"\n") if file.exists() else 0

    def _launch(self):
        flags = [*self._arguments, f"--coordinator=127.0.0.1:{processes.free_port()}", "--processes=2"]
        self._hosts = [Host(self._folder, [*flags, f"--process-id={number}"]) for number in range(2)]

    def _await_steps(self, more):
        wanted = self.steps() + more
        self._while_running(lambda: self.steps() >= wanted)

    def _while_running(self, condition):
        """On a busy machine, importing alone can outlast the short limit. Nothing else may end a sound run."""
        for _ in range(3):
            if self._until(lambda: "reached" if condition() else any(self._statuses())) == "reached":
                return
            is_starting = not self._hosts[0].has_shown(b"Starting in", b"Resuming after")
            assert is_starting and watchdog.STALLED in self._statuses(), self._shown()
            print("The hosts were too slow to start, so both start again.", self._shown())
            self.stop()
            self._launch()
        raise AssertionError("The hosts keep stalling.")

    def _until(self, condition):
        deadline = time.monotonic() + 600
        while not (result := condition()):
            assert time.monotonic() < deadline, self._shown()
            time.sleep(0.01)
            for host in self._hosts:
                host.read_terminal()
        return result

    def _statuses(self):
        return [host.poll() for host in self._hosts]

    def _shown(self):
        for host in self._hosts:
            host.read_terminal()
        return "\n".join(
            f"Status {host.poll()}:\n{host.shown[-6000:].decode(errors='replace')}" for host in self._hosts
        )
