"""A grading process. It loads one reward function, then answers requests on the socket that it is given."""

import contextlib
import fcntl
import functools
import math
import os
import resource
import runpy
import signal
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from ripo_jax.tasks.grading import Grade, Reward
from ripo_jax.tasks.problem import Problem

RewardFunction = Callable[[str, Problem], float | None]


def die_with_parent(lifeline: Connection) -> None:
    """Has Linux kill this process and its children when the parent's end of the pipe closes.

    A watching thread would not do, since a power of huge integers never releases the interpreter. Nor would
    PR_SET_PDEATHSIG, which fires when the thread that started this process ends.
    """
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if lifeline.poll():  # it has closed already
        sys.exit()


def serve(connection: Connection) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler sends it to every process; the trainer ends this one
    reward: Reward = connection.recv()
    try:
        function = _load(reward)
    except Exception as error:
        connection.send(_describe(error))
        return
    if sys.platform == "linux":
        limit = int(reward.memory_gb * 2**30)
        with contextlib.suppress(ValueError):  # the limit in force is lower already
            resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    connection.send(None)
    while True:
        response, problem = connection.recv()
        # The parent kills a slow worker. Should the parent itself be gone, off Linux this alarm does.
        signal.alarm(math.ceil(reward.timeout_s) + 5)
        connection.send(_grade(function, response, problem))
        signal.alarm(0)


def _load(reward: Reward) -> RewardFunction:
    if reward.name == "math":
        from ripo_jax.tasks import maths  # slow to import, and a user's own reward has no need of it

        maths.grade("\\boxed{1/2}", Problem([], "0.5"))  # builds the parser before any answer is on the clock
        return functools.partial(maths.grade, require_think=reward.require_think)
    path, _, name = reward.name.rpartition(":")
    sys.path.insert(0, str(Path(path).expanduser().parent))
    function = runpy.run_path(str(Path(path).expanduser())).get(name)
    if not callable(function):
        raise LookupError(f"{path} defines no function {name}")
    return lambda response, problem: float(function(response, problem))


def _grade(function: RewardFunction, response: str, problem: Problem) -> Grade:
    try:
        value = function(response, problem)
    except (Exception, SystemExit) as error:
        return Grade(0.0, "error", _describe(error))
    if value is None:
        return Grade(0.0, "no_answer")
    return Grade(value) if math.isfinite(value) else Grade(0.0, "error", f"the reward was {value}")


def _describe(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = (
        "" if frame.filename == __file__ or frame.filename.startswith("<") else f" ({frame.filename}:{frame.lineno})"
    )
    return f"{type(error).__name__}: {error}{place}"


if __name__ == "__main__":
    requests, parent = (Connection(int(handle)) for handle in sys.argv[1:])
    die_with_parent(parent)
    with contextlib.suppress(EOFError, ConnectionError):
        serve(requests)
