"""Keeps a second run out of a folder. Neither kind of lock needs clearing after a kill."""

import contextlib
import logging
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator

import filelock
import tensorstore
from etils import epath

from ripo_jax import storage
from ripo_jax.core.errors import UserError

_log = logging.getLogger(__name__)
LEASE_SECONDS = 40.0
FILES = {".lock", ".holder", ".lease"}  # what locks may leave in a folder


class Taken(UserError):
    """Another process holds the lock."""


def _signature() -> bytes:
    """What a lock holds while this process has it. No two are the same."""
    return f"process {os.getpid()} on {socket.gethostname()}\n{uuid.uuid4().hex}\n".encode()


def _taken(folder: epath.Path, signature: bytes) -> Taken:
    holder = re.match(r"process \d+ on \S+", signature.decode(errors="replace"))  # the first release did not sign
    named = f": {holder[0]}" if holder else ""
    return Taken(f"Another run is using {folder}{named}. Stop it, or choose another --workdir.")


class FileLock:
    """A lock on a local folder. The operating system frees it when the process ends."""

    def __init__(self, folder: epath.Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._lock = filelock.FileLock(folder / ".lock", blocking=False)
        self._note = folder / ".holder"  # apart, since filelock keeps its own text in its file on some file systems
        try:
            self._lock.acquire()
        except filelock.Timeout as error:
            raise _taken(folder, self._holder()) from error
        self._note.write_bytes(_signature())

    def _holder(self) -> bytes:
        try:
            return self._note.read_bytes()
        except FileNotFoundError:
            return b""

    def confirm(self) -> None:
        """Does nothing, since this lock cannot be lost."""

    def release(self) -> None:
        if self._lock.is_locked:
            with contextlib.suppress(OSError):  # the next holder writes it anew
                self._note.unlink()
        self._lock.release()


class Lease:
    """An object in the bucket that its holder keeps rewriting. One left unchanged for `LEASE_SECONDS` is taken over.

    Each write is conditional on the version that was read, so of two takers one fails. No clocks are compared.
    """

    def __init__(self, folder: epath.Path) -> None:
        storage.refuse_zonal(folder)
        self._folder = folder
        self._name = _signature()
        self._store = tensorstore.KvStore.open(f"{folder}/.lease").result()
        self._mutex = threading.Lock()
        self._released = threading.Event()
        found = self._store.read("").result()
        if found.value:
            _log.info("%s was not released. Waiting %g s to see whether its run is alive.", folder, LEASE_SECONDS)
            for _ in range(40):
                time.sleep(LEASE_SECONDS / 40)
                before = found
                found = self._store.read("").result()
                if not found.value:
                    break
                if found.stamp.generation != before.stamp.generation:
                    raise _taken(folder, found.value)
        self._write(self._name, found)
        self._keeper = threading.Thread(target=self._keep, daemon=True)
        self._keeper.start()

    def confirm(self) -> None:
        """Checks that the lease is still held. Call it before each write: a frozen run may have been replaced."""
        with self._mutex:
            if time.time() - self._written_at > LEASE_SECONDS / 4 and not self._released.is_set():
                self._rewrite(self._name)

    def release(self) -> None:
        """Gives the lease up. It neither fails nor waits out an outage, since one left behind runs out by itself."""
        self._released.set()
        self._keeper.join(LEASE_SECONDS)

    def _keep(self) -> None:
        while not self._released.wait(LEASE_SECONDS / 16):
            with contextlib.suppress(ValueError):  # the run's own next `confirm` reports what persists
                self.confirm()
        with self._mutex, contextlib.suppress(ValueError):
            self._rewrite(b"")

    def _rewrite(self, value: bytes) -> None:
        found = self._store.read("").result()
        if found.value != self._name:
            raise _taken(self._folder, found.value)
        self._write(value, found)

    def _write(self, value: bytes, found: tensorstore.KvStore.ReadResult) -> None:
        started = time.time()
        written = self._store.write("", value, if_equal=found.stamp.generation).result()
        if not written.generation and (now := self._store.read("").result().value) != value:
            raise _taken(self._folder, now)  # and not a retry that met its own write
        self._written_at = started


def acquire(folder: epath.Path) -> FileLock | Lease:
    with storage.explained(folder):
        return Lease(folder) if storage.in_bucket(folder) else FileLock(folder)


@contextlib.contextmanager
def held(folder: epath.Path) -> Iterator[None]:
    """Holds a folder's lock for a short piece of work, and so waits for another holder."""
    while True:
        try:
            lock = acquire(folder)
            break
        except Taken:
            time.sleep(0.2)
    try:
        yield
    finally:
        lock.release()
