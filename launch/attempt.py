"""One try at a run on one host: `python launch/attempt.py ARGUMENTS` runs `main.py ARGUMENTS` for a launcher.

It keeps the output in the run's folder, without the secrets, and its exit status tells the launcher what to do next.
Launchers count restarts over a job's whole life, so failures since the last checkpoint are counted here.
"""

import argparse
import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

import fsspec

# Any other exit status but 0 means that this script failed, and counted nothing.
RESTART = 75
GIVE_UP = 78
STALLED = 124  # of the command
FAILURES = 3
# A run that has a checkpoint has worked, so it is more likely in an outage. It gets a further try after each of these.
PAUSE_SECONDS = (0, 60, 120, 240, 480, 900, 1800)
SECRETS = ("HF_TOKEN", "WANDB_API_KEY", *os.environ.get("PASS_ENV", "").split())
UPLOAD_SECONDS = 120
CHECKOUT = Path(__file__).resolve().parent.parent


class Records:
    """What the hosts keep under `launch/` in the run's folder."""

    def __init__(self, workdir: str) -> None:
        self._files, self._run = fsspec.url_to_fs(workdir.rstrip("/"))
        self._name = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{socket.gethostname()}-{os.getpid()}"
        if "://" not in workdir:
            for folder in ("logs", "failures"):
                self._files.makedirs(f"{self._run}/launch/{folder}", exist_ok=True)

    def saved_steps(self) -> int:
        """The newest checkpoint's step, or for a sweep the sum over its runs."""
        newest: dict[PurePosixPath, int] = {}
        for run in ("", "*/"):
            for marker in self._find(f"{run}checkpoints/*/commit_success.txt"):
                if (step := marker.parent).name.isdigit():
                    newest[step.parent] = max(int(step.name), newest.get(step.parent, 0))
        return sum(newest.values())

    def failures(self, steps: int) -> int:
        """Hosts that fail in the same try give it the same number, so it counts once."""
        return max((int(file.name.split("_")[1]) for file in self._find(f"launch/failures/{steps}_*")), default=0)

    def add_failure(self, steps: int, number: int) -> None:
        self._files.pipe_file(f"{self._run}/launch/failures/{steps}_{number}_{self._name}", b"")

    def stops(self) -> set[PurePosixPath]:
        return set(self._find("launch/failures/stop_*"))

    def add_stop(self) -> None:
        with contextlib.suppress(Exception):  # the bucket's client raises many kinds
            self._files.pipe_file(f"{self._run}/launch/failures/stop_{self._name}", b"")

    def write_log(self, log: Path) -> None:
        self._files.pipe_file(f"{self._run}/launch/logs/{self._name}.log", log.read_bytes())

    def keep_log(self, log: Path) -> None:
        try:
            self.write_log(log)
        except Exception as error:  # none is a reason to stop training
            show(f"The log could not be copied to the run's folder: {error}\n")

    def _find(self, pattern: str) -> list[PurePosixPath]:
        self._files.invalidate_cache()
        return [PurePosixPath(name) for name in self._files.glob(f"{self._run}/{pattern}")]


class StopRelay:
    """A handler that passes SIGTERM on to the command.

    It first leaves word for the other hosts, whose commands may then fail.
    """

    def __init__(self, records: Records) -> None:
        self.asked = False
        self._records = records
        self._process: subprocess.Popen[str] | None = None
        signal.signal(signal.SIGTERM, self._handle)

    def pass_to(self, process: subprocess.Popen[str]) -> None:
        self._process = process
        if self.asked:
            process.terminate()

    def sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while not self.asked and time.monotonic() < end:
            time.sleep(0.1)

    def _handle(self, *_: object) -> None:
        self.asked = True
        word = threading.Thread(target=self._records.add_stop, daemon=True)
        word.start()
        word.join(5)  # a slow bucket must not use up the time for saving
        if self._process:
            self._process.terminate()


def show(text: str) -> None:
    with contextlib.suppress(OSError):  # nobody is reading any more
        os.write(sys.stdout.fileno(), text.encode())


def write(lines: Iterable[str], log: Path) -> None:
    secrets = {}  # the name of the variable, under each line of its value
    for name in SECRETS:
        for part in os.environ.get(name, "").splitlines():
            if part.strip():
                secrets[part.strip()] = name
    for line in lines:
        for value in sorted(secrets, key=len, reverse=True):  # one may contain another
            line = line.replace(value, f"<{secrets[value]}>")
        with contextlib.suppress(OSError), log.open("a", encoding="utf-8") as file:  # a full disk must not block it
            file.write(line)
        show(line)


def train(arguments: list[str], log: Path, records: Records, stop: StopRelay) -> int:
    environment = {name: value for name, value in os.environ.items() if value or name not in SECRETS}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # bubblewrap is there
    process = subprocess.Popen(
        [sys.executable, "-u", CHECKOUT / "main.py", *arguments],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
    stop.pass_to(process)
    writer = threading.Thread(target=write, args=(process.stdout, log), daemon=True)
    writer.start()
    while process.poll() is None:
        try:
            process.wait(UPLOAD_SECONDS)
        except subprocess.TimeoutExpired:
            records.keep_log(log)
    writer.join(5)  # a grader that outlives a killed command holds its output open
    return process.returncode


def attempt(arguments: list[str], log: Path, records: Records) -> int:
    stop = StopRelay(records)
    records.write_log(log)  # a folder that cannot be written fails here, so a later error is an outage
    steps_before = records.saved_steps()
    stops_before = records.stops()
    failures_before = records.failures(steps_before)
    status = train(arguments, log, records, stop)
    if status == 0:
        return 0
    if stop.asked or status == 128 + signal.SIGTERM:
        write([f"Stopped on request, with status {status}. That is no failure.\n"], log)
        return RESTART

    def judge() -> int:
        # A launcher also stops the others when one host fails. That excuses nothing, as it has counted by then.
        if records.stops() - stops_before:
            write([f"Ended with status {status}, after another host was stopped. That is no failure.\n"], log)
            return RESTART
        steps = records.saved_steps()
        failures = failures_before + 1 if steps == steps_before else 1
        records.add_failure(steps, failures)
        patient = steps > 0 and status != STALLED  # a stall has done its waiting
        limit = len(PAUSE_SECONDS) + 1 if patient else FAILURES
        write([f"Ended with status {status}: failure {failures} of {limit} without a new checkpoint.\n"], log)
        if failures >= limit:
            return GIVE_UP
        if patient and (seconds := PAUSE_SECONDS[failures - 1]):
            write([f"Waiting {seconds} s before the next try.\n"], log)
            records.keep_log(log)
            stop.sleep(seconds)
        return RESTART

    for seconds in PAUSE_SECONDS:
        try:
            return judge()
        except Exception as error:  # the bucket's client raises many kinds
            write([f"The failure could not be counted: {error}. Trying that again in {seconds} s.\n"], log)
        stop.sleep(seconds)
        if stop.asked:
            return RESTART
    return judge()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--workdir", required=True)
    records = Records(parser.parse_known_args()[0].workdir)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        try:
            return attempt(sys.argv[1:], Path(log.name), records)
        finally:
            records.keep_log(Path(log.name))


if __name__ == "__main__":
    sys.exit(main())
