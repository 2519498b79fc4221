"""Runs the real command in processes of its own, which tests can signal and kill."""

import contextlib
import dataclasses
import os
import socket
import subprocess
import sys
import time

import needs
import tiny

# A reward that holds the run in the rollout that follows a number of logged steps, until the test lets it go.
HOLDING_REWARD = """
import pathlib, time

def held(response, problem):
    trap = pathlib.Path(__file__).with_name("trap")
    if trap.exists():
        metrics, steps = trap.read_text().split()
        if pathlib.Path(metrics).read_text().count("\\n") >= int(steps):
            trap.with_name("caught").touch()
            time.sleep(8)
    return "a" in response[:4]
"""
# Dies when the arrays of a step's checkpoint are written, but the checkpoint is not yet complete.
DIE_IN_SAVE = """
import os, orbax.checkpoint as ocp
finalize = ocp.CompositeCheckpointHandler.finalize
ocp.CompositeCheckpointHandler.finalize = (
    lambda self, path: os.kill(os.getpid(), 9) if path.name.split(".")[0] == "{step}" else finalize(self, path)
)
"""


def config_flag(config, folder):
    source = f"import ml_collections\nget_config = lambda: ml_collections.ConfigDict({dataclasses.asdict(config)})\n"
    (folder / "run_config.py").write_text(source)
    return f"--config={folder / 'run_config.py'}"


def holding_config(model_dir, folder, objective="ripo", **changes):
    (folder / "holding.py").write_text(HOLDING_REWARD)
    return tiny.run_config(model_dir, folder, objective, task__reward=f"{folder / 'holding.py'}:held", **changes)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Process(subprocess.Popen):
    def __init__(self, folder, arguments, devices, code="", env=None, cwd=None):
        self._log = folder / f"process-{time.monotonic_ns()}.log"
        env = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "PYTHONPATH": str(needs.ROOT)} | (env or {})
        program = f"{code}\nfrom ripo_jax import cli\ncli.main()" if arguments else code
        with self._log.open("w") as log:
            command = [sys.executable, "-c", program, *map(str, arguments)]
            super().__init__(command, env=env, cwd=cwd or folder, stdout=log, stderr=log)

    @property
    def output(self):
        return self._log.read_text()

    def ends_with(self, status):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(300)
        assert self.returncode == status, self.output
        return self.output

    def __exit__(self, *error):
        self.kill()
        super().__exit__(*error)


@contextlib.contextmanager
def launched(folder, *arguments, hosts=1, devices=1, code="", envs=None):
    """`envs` has each host's own environment variables."""
    address = f"127.0.0.1:{free_port()}"
    with contextlib.ExitStack() as stack:
        flags = [[f"--coordinator={address}", f"--processes={hosts}", f"--process-id={i}"] for i in range(hosts)]
        yield [
            stack.enter_context(Process(folder, [*arguments, *own * (hosts > 1)], devices, code, env))
            for own, env in zip(flags, envs or [None] * hosts, strict=True)
        ]


@contextlib.contextmanager
def held(folder, workdir, after, *arguments, **how):
    """Processes that have logged `after` steps, and are in the next one's rollout."""
    (folder / "trap").write_text(f"{workdir / 'metrics.jsonl'} {after}")
    with launched(folder, *arguments, f"--workdir={workdir}", **how) as running:
        wait_for((folder / "caught").exists, running)
        yield running
    (folder / "trap").unlink()
    (folder / "caught").unlink()


def wait_for(condition, running):
    deadline = time.monotonic() + 300
    while not condition():
        assert all(p.poll() is None for p in running) and time.monotonic() < deadline, [p.output for p in running]
        time.sleep(0.05)
