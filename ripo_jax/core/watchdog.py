"""Ends a process whose run has stopped making progress, so that a launcher can restart it from its checkpoint.

Code calls `progress` whenever it finishes a small piece of work. Waiting and polling are no work. Each host also hears
of the others' work, so one that only waits for a busy host is not taken for stuck.
"""

import faulthandler
import os
import sys
import threading
import traceback
from collections.abc import Sequence

STALLED = 124  # the exit status, as that of timeout(1)
_PATIENCE_WITH_OUTPUT_S = 10

_done_here = 0
_done_everywhere: Sequence[int] = ()


def progress() -> None:
    global _done_here
    _done_here += 1


def count() -> int:
    """How many pieces of work this host has finished."""
    return _done_here


def hear(counts: Sequence[int]) -> None:
    """Takes each host's `count`."""
    global _done_everywhere
    _done_everywhere = counts


class Watchdog:
    """A thread that watches `progress` until the process ends, or `cancel` is called."""

    def __init__(self, minutes: float) -> None:
        self._minutes = minutes
        self._interval = min(1.0, 60 * minutes / 20)
        self._guards_interpreter = False
        self._cancelled = threading.Event()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def cancel(self) -> None:
        self._cancelled.set()

    def guard_interpreter(self) -> None:
        """Also ends the process, with status 1, if a call holds the interpreter's lock, and so stops this thread.

        That timer runs on while the process is suspended, so it is for runs that would not outlive Ctrl-Z anyway.
        """
        self._guards_interpreter = True

    def _watch(self) -> None:
        """It counts its own rounds and reads no clock, so the time of a suspended process does not count."""
        half = round(60 * self._minutes / self._interval / 2)
        seen = None
        idle_rounds = 0
        while not self._cancelled.wait(self._interval):
            if self._guards_interpreter:
                faulthandler.dump_traceback_later(60 * self._minutes, exit=True, file=2)
            now = (_done_here, _done_everywhere)
            idle_rounds = idle_rounds + 1 if now == seen else 0
            seen = now
            # The first host to leave takes the others with it, so the stuck one must have shown its stacks by then.
            if idle_rounds == half:
                self._say(f"No progress for {self._minutes / 2:g} minutes. After as long again, this process ends.")
            if idle_rounds == 2 * half:
                self._say(
                    f"Error: no progress for {self._minutes:g} minutes. The same command goes on from the last "
                    "checkpoint.\nIf the work above was only slow, raise --stall-minutes."
                )
                os._exit(STALLED)  # an orderly exit would wait for what is stuck

    def _say(self, message: str) -> None:
        """From another thread, since it may be the output that is stuck."""
        writer = threading.Thread(target=os.write, args=(2, f"\n{_stacks()}{message}\n".encode()), daemon=True)
        writer.start()
        writer.join(_PATIENCE_WITH_OUTPUT_S)


def _stacks() -> str:
    """Each other thread's calls. The lines' text is left out, since it lies on a disk that may be what hangs."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    parts = []
    for ident, frame in sys._current_frames().items():
        if ident != threading.get_ident():
            parts.append(f"Thread {names.get(ident, ident)}, most recent call last:\n")
            for call, line in reversed(list(traceback.walk_stack(frame))):
                parts.append(f'  File "{call.f_code.co_filename}", line {line}, in {call.f_code.co_name}\n')
    return "".join(parts)
