"""A read-only HTTP server on one thread, which no number of clients can make expensive.

It shares the interpreter and the descriptors with the governing. So it takes connections at a
fixed pace, answers one request on each, and makes room by dropping the oldest.
"""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from http import HTTPStatus

import h11

from joulepace.common.address import HostPort
from joulepace.common.errors import JoulepaceError

MAX_CONNECTIONS = 100
ACCEPT_GAP_S = 0.01
# Cookies of other programs on the same host come along, so this is not small.
MAX_REQUEST_BYTES = 32 << 10
REQUEST_TIMEOUT_S = 5.0
CONNECTION_TIMEOUT_S = 30.0
# The pause after part of a request, or a client could wake us for each byte.
DRIP_GAP_S = 0.2

_HEADERS = [
    ("Connection", "close"),
    ("Allow", "GET, HEAD"),
    ("Cache-Control", "no-store"),
    (
        "Content-Security-Policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
    ("Cross-Origin-Resource-Policy", "same-origin"),
    ("X-Content-Type-Options", "nosniff"),
]


@dataclass(frozen=True)
class Reply:
    body: bytes
    content_type: str
    status: int = HTTPStatus.OK


def plain(status: int, text: str) -> Reply:
    return Reply(f"{text}\n".encode(), "text/plain; charset=utf-8", status)


# From the Host header, if there is one, and the request's target.
Answer = Callable[[str | None, str], Awaitable[Reply]]


@contextlib.contextmanager
def serve(address: HostPort, answer: Answer) -> Iterator[HostPort]:
    """Yields the address that it is bound to."""
    family = socket.AF_INET6 if address.is_ipv6 else socket.AF_INET
    with socket.socket(family) as listener:
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((address.host, address.port))
            listener.listen(2 * MAX_CONNECTIONS)
        except (OSError, TypeError) as error:
            raise JoulepaceError(
                f"cannot serve the status page on {address}: {getattr(error, 'strerror', error)}; "
                "give `http` a free port, and an IP address of this machine"
            ) from None
        listener.setblocking(False)
        loop = asyncio.new_event_loop()
        accepting = loop.create_task(_accept(listener, answer))
        thread = threading.Thread(target=_run, args=(loop, accepting), name="web", daemon=True)
        thread.start()
        try:
            yield HostPort(*listener.getsockname()[:2])
        finally:
            loop.call_soon_threadsafe(accepting.cancel)
            thread.join()


def _run(loop: asyncio.AbstractEventLoop, accepting: asyncio.Task[None]) -> None:
    # On leaving, the runner cancels the tasks that are left, and closes the loop.
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(asyncio.wait([accepting]))


async def _accept(listener: socket.socket, answer: Answer) -> None:
    loop = asyncio.get_running_loop()
    # The oldest first.
    attending: list[asyncio.Task[None]] = []
    while True:
        # It fails while descriptors are short, or if the client has already gone.
        with contextlib.suppress(OSError):
            link, _ = await loop.sock_accept(listener)
            attending = [each for each in attending if not each.done()]
            if len(attending) >= MAX_CONNECTIONS:
                attending.pop(0).cancel()
            attending.append(loop.create_task(_attend(link, answer)))
        await asyncio.sleep(ACCEPT_GAP_S)


async def _attend(link: socket.socket, answer: Answer) -> None:
    loop = asyncio.get_running_loop()
    protocol = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_REQUEST_BYTES)
    with link, contextlib.suppress(OSError, h11.LocalProtocolError):
        async with asyncio.timeout(CONNECTION_TIMEOUT_S):
            request = None
            try:
                async with asyncio.timeout(REQUEST_TIMEOUT_S):
                    request = await _read(link, protocol)
                reply = await _reply_to(request, answer)
            except h11.RemoteProtocolError as error:
                reply = plain(error.error_status_hint, "not a valid HTTP request, or too long")
            headers = [
                ("Content-Type", reply.content_type),
                ("Content-Length", str(len(reply.body))),
                *_HEADERS,
            ]
            reason = HTTPStatus(reply.status).phrase
            head = h11.Response(status_code=reply.status, reason=reason, headers=headers)
            await loop.sock_sendall(link, protocol.send(head))
            if not (request and request.method == b"HEAD"):
                await loop.sock_sendall(link, reply.body)


async def _read(link: socket.socket, protocol: h11.Connection) -> h11.Request:
    while data := await asyncio.get_running_loop().sock_recv(link, MAX_REQUEST_BYTES + 1):
        protocol.receive_data(data)
        if isinstance(event := protocol.next_event(), h11.Request):
            return event
        await asyncio.sleep(DRIP_GAP_S)
    raise ConnectionResetError


async def _reply_to(request: h11.Request, answer: Answer) -> Reply:
    if request.method not in (b"GET", b"HEAD"):
        return plain(HTTPStatus.METHOD_NOT_ALLOWED, "this server is read-only")
    host = dict(request.headers).get(b"host")
    return await answer(None if host is None else host.decode("latin-1"), request.target.decode())
