"""Each measurement has a process of its own. It reads a job from standard input, and writes JSON to `job["out"]`."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

ROOT = Path(__file__).parent.parent
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024
# For both sides, what ripo_jax.allocator does. A measurement starts threads before the command line can call that.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40), "MALLOC_ARENA_MAX": "1"}


def ours(module: str, job: dict[str, Any], cache: Path | None = None) -> dict[str, Any]:
    """Runs `benchmarks.<module>`. Unless the environment names a compilation cache, it is `cache` or an empty one."""
    with tempfile.TemporaryDirectory() as empty:
        return _measure([sys.executable, "-m", f"benchmarks.{module}"], job, JAX_COMPILATION_CACHE_DIR=cache or empty)


def peer(script: str, job: dict[str, Any]) -> dict[str, Any]:
    """Runs `peers/<script>.py` in the peers' environment, with a thread for each core."""
    command = [str(peer_python()), "-P", str(ROOT / "benchmarks" / "peers" / f"{script}.py")]
    return _measure(command, job | {"threads": cores()})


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


def _measure(command: Sequence[str], job: dict[str, Any], **defaults: str | Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        task, log, out, workdir = (Path(name, file) for file in ("job.json", "log.txt", "result.json", "run"))
        task.write_text(json.dumps(job | {"out": str(out), "workdir": str(workdir), "launched": time.time()}))
        with task.open() as source, log.open("w") as sink:
            env = _KEEP_FREED_MEMORY | defaults | dict(os.environ)
            process = subprocess.Popen(command, stdin=source, stdout=sink, stderr=sink, cwd=ROOT, env=env)
        try:
            _, status, usage = os.wait4(process.pid, 0)
        except KeyboardInterrupt:
            process.kill()  # or the trainer would save a checkpoint
            raise
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode or not out.exists():
            raise ChildProcessError(f"{command[-1]} ended with status {process.returncode}:\n{log.read_text()[-3000:]}")
        if "error" in (result := json.loads(out.read_text())):
            raise ChildProcessError(result["error"])
        return result | {"peak_bytes": usage.ru_maxrss * _RSS_UNIT}
