"""Turns SIGTERM or Ctrl-C into a flag, so that a run can save before it ends. `hosts.gather` spreads the word."""

import contextlib
import logging
import signal
import threading
from collections.abc import Iterator

from ripo_jax.core.errors import Stopped

_log = logging.getLogger(__name__)


class Stop:
    """A request to stop. It holds until `Stopped`, or any other exception, has ended a `listening` block."""

    def __init__(self) -> None:
        self._signal = 0

    def poll(self) -> None:
        if self._signal:
            raise Stopped(self._signal)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """A second Ctrl-C does not wait. Python delivers signals to the main thread only."""
        on_main_thread = threading.current_thread() is threading.main_thread()
        with contextlib.ExitStack() as stack:
            for number in (signal.SIGINT, signal.SIGTERM) if on_main_thread else ():
                stack.callback(signal.signal, number, signal.signal(number, self._handle) or signal.SIG_DFL)
            try:
                yield
            except BaseException:
                self._signal = 0
                raise

    def _handle(self, number: int, _: object) -> None:
        if self._signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number
        # From another thread, since the signal may have interrupted a write to the same stream.
        threading.Thread(target=_log.warning, args=["Stopping once the last finished step is safe."]).start()
