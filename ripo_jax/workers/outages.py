"""Tells a service that could not answer from a fault in the code that called it."""

import errno
import re

# By name, since the clients share no class and need not be installed.
_NO_CONNECTION = {
    *("ConnectionError", "gaierror", "URLError", "IncompleteRead"),  # Python's own; the first is also requests'
    *("NetworkError", "ConnectTimeout", "RemoteProtocolError"),  # httpx
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
    "APIConnectionError",  # openai and anthropic
    *("SSLEOFError", "ChunkedEncodingError"),  # a connection that was cut, in Python and in requests
}
_UNREACHABLE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH)
_RETRIED_IN_VAIN = re.compile(r"too many (429|5\d\d) error responses")  # urllib3 keeps the status only in its text


def is_outage(error: BaseException | None) -> bool:
    """Whether the error, or one that led to it, is a lost connection or has the HTTP status 429 or 5xx."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        if status := _status(error):
            return status == 429 or status >= 500
        if getattr(error, "errno", None) in _UNREACHABLE or _RETRIED_IN_VAIN.search(str(error)):
            return True
        # A broken pipe that no client has wrapped is more likely a program that quit before it read its input.
        if _NO_CONNECTION & {kind.__name__ for kind in type(error).__mro__} and type(error) is not BrokenPipeError:
            return True
        error = error.__cause__ or error.__context__
    return False


def _status(error: BaseException) -> int | None:
    for holder in (error, getattr(error, "response", None)):
        for name in ("status_code", "status"):
            if isinstance(value := getattr(holder, name, None), int) and 400 <= value < 600:
                return value
    return None
