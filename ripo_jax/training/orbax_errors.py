"""Makes one line of a failure in orbax. It raises that once, but each of its threads and tasks prints it too."""

import logging
import os
import re
import sys
import traceback
from typing import Any


def cause(error: BaseException) -> str:
    """TensorStore gives the system's error last, after several long paths."""
    if code := re.search(r"os_error_code='(\d+)'", str(error)):
        return os.strerror(int(code[1]))
    return getattr(error, "strerror", None) or str(error).partition("\n")[0][:300].rstrip(".")


def silence_repeats() -> None:
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(_is_news)
    earlier = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        # TensorStore reports the end of a write to the event loop that orbax closed when another write failed.
        if unraisable.object is not None or str(unraisable.exc_value) != "Event loop is closed":
            earlier(unraisable)

    sys.unraisablehook = hook


def _is_news(record: logging.LogRecord) -> bool:
    files = [record.pathname] if record.levelno >= logging.ERROR else []
    files += [frame.f_code.co_filename for frame, _ in traceback.walk_tb(record.exc_info[2])] if record.exc_info else []
    return not any(f"{os.sep}orbax{os.sep}" in file for file in files)
