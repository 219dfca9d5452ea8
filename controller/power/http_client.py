"""Makes HTTP requests to one plug, limited in time and size. It is imported on first use."""

import asyncio
import functools
import json
import logging
import ssl
from collections.abc import AsyncIterator

import httpx

from joulepace.controller.power.plug import Answer, Authentication, NoAnswerError, not_understood

# The longest real answer has a few kilobytes.
MAX_ANSWER_BYTES = 1 << 16
_SCHEMES = {"basic": httpx.BasicAuth, "digest": httpx.DigestAuth}

# The library would log every request.
logging.getLogger("httpx").setLevel(logging.WARNING)


class _BoundedStream(httpx.AsyncByteStream):
    """This body raises `PlugError` once it has grown too long."""

    def __init__(self, stream: httpx.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for part in self._stream:
            size += len(part)
            if size > MAX_ANSWER_BYTES:
                raise not_understood()
            yield part

    async def aclose(self) -> None:
        await self._stream.aclose()


async def _bound(response: httpx.Response) -> None:
    """Limit a body. As a hook, this also covers a digest challenge, which httpx reads itself."""
    assert isinstance(response.stream, httpx.AsyncByteStream)
    response.stream = _BoundedStream(response.stream)
    # A compressed body could unpack to any size.
    response.headers.pop("content-encoding", None)


@functools.cache
def _tls_context() -> ssl.SSLContext:
    """Return one context for all plugs, since loading the certificates is slow."""
    return ssl.create_default_context()


class HttpClient:
    """The client asks only its own address: it follows no redirect, and uses no proxy."""

    def __init__(self, origin: str, timeout_s: float) -> None:
        self._origin = origin
        self._timeout_s = timeout_s
        self._client = httpx.AsyncClient(
            verify=_tls_context(),
            trust_env=False,
            follow_redirects=False,
            timeout=None,
            # A plug has room for few connections, so none is kept open.
            headers={"Accept-Encoding": "identity", "Connection": "close"},
            event_hooks={"response": [_bound]},
        )

    def log_in(self, scheme: Authentication, user: str, password: str) -> None:
        """Use these credentials from now on."""
        self._client.auth = _SCHEMES[scheme](user, password)

    async def get(self, path: str) -> Answer:
        """Return the answer, whatever its status. Raises `PlugError`."""
        try:
            # The library's own timeouts start again with every byte.
            async with asyncio.timeout(self._timeout_s):
                response = await self._client.get(self._origin + path)
        except (httpx.TransportError, OSError):
            # The reason is left out, since it changes from try to try and would fill the log.
            raise NoAnswerError("does not answer; check `url`, its power and its network") from None
        except (httpx.HTTPError, httpx.InvalidURL, KeyError, NotImplementedError, ValueError):
            # The last three come from a digest challenge that httpx cannot follow.
            raise not_understood() from None
        try:
            body = json.loads(response.content)
        except (ValueError, RecursionError):
            body = None
        return Answer(response.status_code, body if isinstance(body, dict) else {})
