"""Each measurement has a process of its own, which reads a job from standard input.

It writes its result as JSON to `job["out"]`, or else reports step by step with `turns.hand_over`.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from benchmarks import memory
from benchmarks.turns import Step

ROOT = Path(__file__).parent.parent
# For both sides, what ripo_jax.allocator does. A measurement starts threads before the command line can call that.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40), "MALLOC_ARENA_MAX": "1"}
Steps = Generator[Step, None, None]


def ours(module: str, job: dict[str, Any], cache: Path | None = None) -> dict[str, Any]:
    """Runs `benchmarks.<module>`. Unless the environment names a compilation cache, it is `cache` or an empty one."""
    return _measure(_our_command(module), job, cache)


def our_steps(job: dict[str, Any]) -> Steps:
    return steps(_our_command("steps"), job)


def peer(module: str, job: dict[str, Any]) -> dict[str, Any]:
    """Runs `benchmarks.peers.<module>` in the peers' environment, with a thread for each core."""
    return _measure(_peer_command(module), job | {"threads": cores()})


def trl_steps(job: dict[str, Any]) -> Steps:
    return steps(_peer_command("trl_steps"), job | {"threads": cores()})


def steps(command: Sequence[str], job: dict[str, Any]) -> Steps:
    """A trainer's steps. Its process computes only while one is being asked for, and ends when they are closed."""
    near, far = socket.socketpair()
    with near, far, near.makefile() as reports, _started(command, job, channel=far.fileno()) as (process, folder):
        far.close()  # so that the reports end when the process does
        with contextlib.suppress(ConnectionError):
            for report in reports:
                yield json.loads(report)
                near.sendall(b"\n")
        raise _failure(command, process.wait(), folder)


def peer_python() -> Path:
    """Creates the peers' environment on first use, and again when its requirements have changed."""
    folder = ROOT / ".venv" / "trl"
    wanted = ROOT / "benchmarks" / "requirements-trl.txt"
    python = folder / "bin" / "python"
    installed = folder / "installed.txt"
    if not installed.exists() or installed.read_text() != wanted.read_text():
        print(f"Installing TRL in {folder}.", flush=True)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "-r", wanted], check=True)
        installed.write_text(wanted.read_text())
    return python


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def finish(job: dict[str, Any], result: dict[str, Any]) -> NoReturn:
    """Ends a measurement from any thread, and before the trainer can save a checkpoint."""
    Path(job["out"]).write_text(json.dumps(result))
    os._exit(0)


def _our_command(module: str) -> list[str]:
    return [sys.executable, "-m", f"benchmarks.{module}"]


def _peer_command(module: str) -> list[str]:
    return [str(peer_python()), "-m", f"benchmarks.peers.{module}"]


def _measure(command: Sequence[str], job: dict[str, Any], cache: Path | None = None) -> dict[str, Any]:
    with _started(command, job, cache) as (process, folder):
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        out = folder / "result.json"
        if process.returncode or not out.exists():
            raise _failure(command, process.returncode, folder)
        return json.loads(out.read_text()) | {"peak_bytes": usage.ru_maxrss * memory.RSS_UNIT}


@contextlib.contextmanager
def _started(
    command: Sequence[str], job: dict[str, Any], cache: Path | None = None, channel: int | None = None
) -> Iterator[tuple[subprocess.Popen[bytes], Path]]:
    """The process, and the folder that has its files. `channel` is a file descriptor that it inherits."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        places = {"out": str(folder / "result.json"), "workdir": str(folder / "run"), "channel": channel}
        (folder / "job.json").write_text(json.dumps(job | places | {"launched": time.time()}))
        env = _KEEP_FREED_MEMORY | {"JAX_COMPILATION_CACHE_DIR": str(cache or folder / "xla")} | dict(os.environ)
        kept = [] if channel is None else [channel]
        with (folder / "job.json").open() as source, (folder / "log.txt").open("w") as log:
            process = subprocess.Popen(command, stdin=source, stdout=log, stderr=log, cwd=ROOT, env=env, pass_fds=kept)
        try:
            yield process, folder
        finally:
            process.kill()  # on a gentler signal the trainer would save a checkpoint
            process.wait()


def _failure(command: Sequence[str], status: int, folder: Path) -> ChildProcessError:
    log = (folder / "log.txt").read_text()
    return ChildProcessError(f"{command[-1]} ended with status {status}:\n{log[-3000:]}")
