"""A process's peak of resident memory."""

import contextlib
import resource
import sys
from pathlib import Path

RSS_UNIT = 1 if sys.platform == "darwin" else 1024  # of `ru_maxrss`, in bytes


def take_peak() -> int:
    """In bytes, since the last call. Where the system cannot forget a peak, it is that of the whole process so far."""
    status = Path("/proc/self/status")
    _, found, rest = (status.read_text() if status.exists() else "").partition("VmHWM:")
    if not found:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    return int(rest.split()[0]) * 1024
