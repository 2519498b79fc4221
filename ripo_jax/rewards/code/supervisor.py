"""The sandbox's first process. It runs each job in a fork of itself, under limits, and reports how that ended.

A fork costs far less than a new interpreter, and no job sees what the last one did. As process 1 of its namespace,
the supervisor takes every other process with it when it ends.
"""

import contextlib
import gc
import importlib
import io
import math
import os
import pickle
import resource
import select
import signal
import socket
import struct
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, NoReturn

from ripo_jax.rewards.code import seccomp

MAX_OUTPUT = 16 * 2**20  # bytes, of standard output or any other file
MAX_THREADS = 64  # started by one job
MAX_FILES = 1000  # in the scratch folder

# The files, in the scratch folder, that hold a job's input and output.
STDIN = ".stdin"
STDOUT = ".stdout"

STARTED = b"S"  # sent once the job is confined, and before any of the job's code runs
REPORT = struct.Struct("?Q")  # whether the job succeeded, and the length of the output that follows


class SandboxJob(NamedTuple):
    """One run of a function in the sandbox, with its input and its limits."""

    run: Callable[..., None]  # is given the file descriptors that came with the job, and fails by raising
    cpu_s: float
    memory: int  # bytes
    stdin: str = ""
    imports: tuple[str, ...] = ()  # slow ones, made once for all jobs

    @property
    def wall_s(self) -> float:
        """Generous, so that a busy machine fails no right answer. It is for programs that sleep or deadlock."""
        return 4 * self.cpu_s + 1


def serve(host: socket.socket, sandboxed: bool) -> NoReturn:
    """Runs jobs until the host hangs up."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    ended, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wake)
    own = [ended, wake]
    threads = None
    if sandboxed:
        threads = seccomp.watch_threads()
        own.append(threads)
        seccomp.allow_list()  # once, not in each fork
    while True:
        message, handles, _, _ = socket.recv_fds(host, 1, 2)
        if not message:
            os._exit(0)
        with host.makefile("rb") as stream:
            job: SandboxJob = pickle.load(stream)
        for name in job.imports:
            importlib.import_module(name)
        Path(STDIN).write_bytes(job.stdin.encode(errors="replace"))
        with Path(STDOUT).open("w+b") as output:
            gc.freeze()  # or the fork's collector would copy every page
            child = os.fork()
            if child == 0:
                _confine(job, host, [*own, output.fileno()], sandboxed)
                _run(job, handles)
            for handle in handles:
                os.close(handle)
            succeeded = _wait(child, job, host, ended, threads)
            printed = output.read(MAX_OUTPUT) if succeeded else b""
        for path in Path().iterdir():
            if not path.is_dir():  # in the sandbox a program can make no folder
                path.unlink()
        host.sendall(REPORT.pack(succeeded, len(printed)) + printed)


def _confine(job: SandboxJob, host: socket.socket, own: list[int], sandboxed: bool) -> None:
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGCHLD, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    for handle in own:
        os.close(handle)
    _redirect(0, STDIN, os.O_RDONLY)
    _redirect(1, STDOUT, os.O_WRONLY)
    _limit(resource.RLIMIT_CPU, math.ceil(job.cpu_s) + 1)  # for a program that cancels the timer below
    _limit(resource.RLIMIT_FSIZE, MAX_OUTPUT)
    _limit(resource.RLIMIT_NOFILE, 64)
    _limit(resource.RLIMIT_CORE, 0)
    if sys.platform == "linux":
        _limit(resource.RLIMIT_STACK, 128 * 2**20, raisable=True)  # for deep recursion through lru_cache
    if sandboxed:
        seccomp.restrict()
    _redirect(2, os.devnull, os.O_WRONLY)
    os.write(host.fileno(), STARTED)
    host.close()
    if sys.platform == "linux":  # last, since running out of memory any sooner would pass for a fault of the sandbox
        _limit(resource.RLIMIT_AS, job.memory)
    signal.setitimer(signal.ITIMER_PROF, job.cpu_s)


def _run(job: SandboxJob, handles: list[int]) -> NoReturn:
    """Runs the job and exits. It skips the interpreter's shutdown, which takes several times as long as a test."""
    try:
        job.run(*handles)
        os._exit(0)
    finally:
        os._exit(1)


def _redirect(handle: int, path: str, flags: int) -> None:
    with io.FileIO(os.open(path, flags)) as file:
        os.dup2(file.fileno(), handle)


def _limit(kind: int, value: int, raisable: bool = False) -> None:
    ceiling = resource.getrlimit(kind)[1]
    value = min(value, sys.maxsize if ceiling == resource.RLIM_INFINITY else ceiling)
    resource.setrlimit(kind, (value, ceiling if raisable else value))


def _wait(child: int, job: SandboxJob, host: socket.socket, ended: int, threads: int | None) -> bool:
    """Whether the child exited with status 0, within its limits."""
    deadline = time.monotonic() + job.wall_s
    started = 0
    hung_up = False
    watched = [host.fileno(), ended] if threads is None else [host.fileno(), ended, threads]
    while not hung_up and time.monotonic() < deadline:
        if started > MAX_THREADS or (threads and _littered()):
            break
        ready = select.select(watched, [], [], 0.05)[0]
        hung_up = host.fileno() in ready
        if threads in ready:
            started += 1
            if started <= MAX_THREADS:
                seccomp.admit_thread(threads)
        if ended in ready:
            os.read(ended, 64)
            found, status, usage = os.wait4(child, os.WNOHANG)
            if found:
                return status == 0 and usage.ru_utime + usage.ru_stime <= job.cpu_s
    with contextlib.suppress(ProcessLookupError):
        os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    return False


def _littered() -> bool:
    """Whether there are too many files. Empty ones take none of the scratch folder's bytes, but kernel memory."""
    scratch = os.statvfs(".")
    return scratch.f_files - scratch.f_ffree > MAX_FILES


def main() -> None:
    host = socket.socket(fileno=int(sys.argv.pop()))
    mode = sys.argv.pop()
    serve(host, sandboxed=mode == "sandboxed")
