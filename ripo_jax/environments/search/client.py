"""A client for Search-R1's retrieval server."""

import asyncio
import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import aiohttp

from ripo_jax.config import Search
from ripo_jax.core.errors import UserError

FIRST_PAUSE_S = 1.0
MAX_PAUSE_S = 60.0
CONNECT_S = 30.0

log = logging.getLogger(__name__)


class _Failed(Exception):
    """Why a request gave no passages."""

    def __init__(self, cause: str, passing: bool = True) -> None:
        super().__init__(cause)
        self.passing = passing  # another try may succeed


class Client:
    """A client of a retrieval server. Proxies and redirects are not followed.

    With `probe`, it asks the server once when it is made.
    """

    fingerprint = ""  # a server does not say what it holds

    def __init__(self, settings: Search, probe: bool) -> None:
        self._settings = settings
        self._url = _endpoint(settings.url)
        self._closed = threading.Event()
        if probe:
            self._probe()

    def _probe(self) -> None:
        with ThreadPoolExecutor(1) as pool:  # in a notebook this thread already runs an event loop
            try:
                pool.submit(self._request, ["capital of France"]).result()
            except _Failed as failure:
                raise UserError(
                    f"The retrieval server at {self._url} {failure}.\n"
                    "Start it and let it load its index, or correct search.url. To do without it, set search.corpus."
                ) from failure

    def retrieve(self, queries: list[str]) -> list[list[str]]:
        """For each query the contents of its passages, the best first."""
        retries = self._settings.retries
        pause = FIRST_PAUSE_S
        while True:
            try:
                return self._request(queries)
            except _Failed as failure:
                if retries and failure.passing and not self._closed.is_set():
                    log.warning("The retrieval server %s. Trying again in %g s.", failure, pause)
                if not retries or not failure.passing or self._closed.wait(pause):
                    raise UserError(
                        f"The retrieval server at {self._url} {failure}, on try {self._settings.retries - retries + 1}."
                        "\nOnce it works again, the same command resumes the run."
                    ) from failure
            retries = retries - 1
            pause = min(2 * pause, MAX_PAUSE_S)

    def close(self) -> None:
        """No further try is made."""
        self._closed.set()

    def _request(self, queries: list[str]) -> list[list[str]]:
        try:
            body = asyncio.run(self._post(queries))
        except aiohttp.ConnectionTimeoutError as error:
            raise _Failed("did not accept a connection") from error
        except TimeoutError as error:  # the server may still be at work, and cannot take two requests at once
            cause = f"did not reply within search.timeout_s, {self._settings.timeout_s:g} s"
            raise _Failed(cause, passing=False) from error
        except (aiohttp.ClientError, OSError, UnicodeError) as error:  # the last for a host name that cannot be one
            raise _Failed(f"could not be reached or broke off ({' '.join(str(error).split())[:200]})") from error
        return [found[: self._settings.top_k] for found in _passages(body, len(queries))]

    async def _post(self, queries: list[str]) -> bytes:
        """Asynchronous for the sake of one deadline: a time-out per read never ends a reply that trickles."""
        request = {"queries": queries, "topk": self._settings.top_k, "return_scores": True}
        limits = aiohttp.ClientTimeout(total=self._settings.timeout_s, sock_connect=CONNECT_S)
        async with (
            aiohttp.ClientSession(timeout=limits) as session,
            session.post(self._url, json=request, allow_redirects=False) as response,
        ):
            status = response.status
            body = await response.read()
        if status != 200:
            raise _Failed(f"replied with status {status} ({_start(body)})", status in (408, 429) or status >= 500)
        return body


def _endpoint(url: str) -> str:
    try:
        parts = urlsplit(url.strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts._replace(path=parts.path if parts.path.strip("/") else "/retrieve").geturl()
    except ValueError:
        pass
    raise UserError(f"search.url must look like http://HOST:PORT/retrieve, not {url!r}.")


def _passages(body: bytes, count: int) -> list[list[str]]:
    try:
        result = json.loads(body)["result"]
        passages = [[item.get("document", item)["contents"] for item in items] for items in result]
        if len(passages) == count and all(isinstance(text, str) for found in passages for text in found):
            return passages
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        pass
    raise _Failed(f"did not reply with one list of documents for each query ({_start(body)})")


def _start(body: bytes) -> str:
    return repr(body[:200].decode(errors="replace"))
