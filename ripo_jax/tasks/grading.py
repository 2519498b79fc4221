"""Grades answers in worker processes, which can be killed: a tower of powers must not stop a run."""

import concurrent.futures
import contextlib
import dataclasses
import multiprocessing
import os
import queue
import signal
import subprocess
import sys
from pathlib import Path
from typing import Literal, NamedTuple, Self

from ripo_jax.errors import UserError
from ripo_jax.tasks.problem import MAX_RESPONSE, Problem


@dataclasses.dataclass(frozen=True)
class Reward:
    name: str = "math"  # or file.py:function
    require_think: bool = False
    timeout_s: float = 10.0
    memory_gb: float = 4.0


class Grade(NamedTuple):
    reward: float  # 0 unless graded
    status: Literal["graded", "no_answer", "timeout", "error"] = "graded"
    detail: str = ""


class Grader:
    """A pool of workers. One that runs out of time, or dies, is replaced."""

    def __init__(self, reward: Reward, workers: int) -> None:
        path = reward.name.rpartition(":")[0]
        if reward.name != "math" and not Path(path).expanduser().is_file():
            cause = f"there is no file {path}" if path else "it must be math or file.py:function"
            raise UserError(f"task.reward is {reward.name!r}, but {cause}.")
        self.source = Path(path).expanduser().read_bytes().decode(errors="replace") if path else None
        self._workers = [_Worker(reward) for _ in range(workers)]
        self._threads = concurrent.futures.ThreadPoolExecutor(workers)
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def wait_until_ready(self) -> None:
        """Raises a `UserError` if the reward function does not load."""
        for worker in self._workers:
            worker.wait_until_ready()

    def submit(self, response: str, problem: Problem) -> concurrent.futures.Future[Grade]:
        return self._threads.submit(self._grade, response, problem)

    def _grade(self, response: str, problem: Problem) -> Grade:
        if len(response) > MAX_RESPONSE:
            return Grade(0.0, "error", f"the response has {len(response):,} characters; the limit is {MAX_RESPONSE:,}")
        worker = self._idle.get()
        try:
            return worker.grade(response, problem)
        finally:
            self._idle.put(worker)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()
        self._threads.shutdown()
        for worker in self._workers:  # a thread may have replaced its process meanwhile
            worker.close()


class _Worker:
    def __init__(self, reward: Reward) -> None:
        self._reward = reward
        self._start()

    def _start(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        watched, self._lifeline = multiprocessing.Pipe(duplex=False)  # never written to: it closes when we end
        handles = [theirs.fileno(), watched.fileno()]
        # A fresh interpreter: forking would copy JAX's threads, and spawning would import the user's script again.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "ripo_jax.tasks.worker", *map(str, handles)],
            pass_fds=handles,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_PLATFORMS": "cpu"},
            stdin=subprocess.DEVNULL,
            stdout=2,  # a reward's prints are progress, not results
            start_new_session=True,  # Ctrl-C is for the parent to handle
        )
        theirs.close()
        watched.close()
        self._connection.send(self._reward)
        self._ready = False

    def wait_until_ready(self) -> None:
        if self._ready:
            return
        try:
            failure = self._connection.recv()
        except (EOFError, ConnectionError):
            failure = f"the process ended with status {self._process.wait()}"
        if failure:
            raise UserError(f"Could not load task.reward={self._reward.name}: {failure}")
        self._ready = True

    def grade(self, response: str, problem: Problem) -> Grade:
        if self._ready and self._connection.poll():  # it died while idle, which is no fault of this response
            self._replace()
        self.wait_until_ready()
        try:
            self._connection.send((response, problem))
            if self._connection.poll(self._reward.timeout_s):
                return self._connection.recv()
        except (EOFError, ConnectionError):
            return Grade(0.0, "error", f"the grading process died with status {self._replace()}")
        self._replace()
        return Grade(0.0, "timeout", f"it took more than task.timeout_s = {self._reward.timeout_s:g} s")

    def _replace(self) -> int:
        """Returns the old process's exit status."""
        status = self.close()
        self._connection.close()
        self._lifeline.close()
        self._start()
        return status

    def close(self) -> int:
        """Kills the process, and any that the reward function started."""
        process = self._process
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # it has ended; macOS raises the second
                os.killpg(process.pid, signal.SIGKILL)
        return process.wait()
