"""Makes one line of a failure in orbax. It raises that once, but each of its threads and tasks prints it too."""

import logging
import os
import re
import sys
import traceback
from typing import Any


def cause(error: BaseException) -> str:
    """The first error, without TensorStore's long paths and positions."""
    while error.__cause__:
        error = error.__cause__
    if code := re.search(r"os_error_code='(\d+)'", str(error)):
        return os.strerror(int(code[1]))
    text = re.sub(r' in OCDBT database at [^"]*"[^"]*"|; at byte .*| \[\w[\w ]*=.*', "", str(error).partition("\n")[0])
    return getattr(error, "strerror", None) or text[:300].rstrip(".")


def silence_repeats() -> None:
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(_is_news)
    earlier = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        # After a failure orbax closes its event loop, with its other tasks and TensorStore's callbacks still in it.
        task = getattr(unraisable.object, "cr_code", None)
        abandoned = task is not None and _is_orbax(task.co_filename)
        too_late = unraisable.object is None and str(unraisable.exc_value) == "Event loop is closed"
        if not (abandoned or too_late):
            earlier(unraisable)

    sys.unraisablehook = hook


def _is_news(record: logging.LogRecord) -> bool:
    files = [record.pathname] if record.levelno >= logging.ERROR else []
    files += [frame.f_code.co_filename for frame, _ in traceback.walk_tb(record.exc_info[2])] if record.exc_info else []
    return not any(map(_is_orbax, files))


def _is_orbax(file: str) -> bool:
    return f"{os.sep}orbax{os.sep}" in file
