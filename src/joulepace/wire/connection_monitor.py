"""Counts the connections that ZeroMQ rejects or cuts by itself, without any message."""

import struct
from collections import Counter
from collections.abc import Callable, Iterator

import zmq

_EVENT = struct.Struct("=HI")
_ENDED = int(zmq.EVENT_DISCONNECTED)
_MISMATCHED = int(zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL)
_FAILED = _MISMATCHED | zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
_ADDRESS = "inproc://connection-monitor"


class ConnectionMonitor:
    """Watches a listening socket for failed handshakes and for connections that were cut.

    ZeroMQ reports a connection that it has cut for an oversized frame just as it does any other
    that ends. But our own peers connect only when they have a message, so a cut connection is one
    that ends without having delivered any.
    """

    def __init__(self, watched: zmq.Socket[bytes], on_ended: Callable[[int], None]) -> None:
        """Watch a socket. `on_ended` is given the descriptor of each connection that ends."""
        self._watched = watched
        self._on_ended = on_ended
        watched.monitor(_ADDRESS, _ENDED | _FAILED)
        self.socket = watched.context.socket(zmq.PAIR)
        # A full queue would block the thread that serves every connection.
        self.socket.rcvhwm = 0
        self.socket.connect(_ADDRESS)
        # These are keyed by file descriptor, which a later connection may get again.
        self._routes: dict[int, bytes] = {}
        self._delivering: Counter[int] = Counter()
        self._ended: Counter[int] = Counter()
        self._failed_handshakes = 0

    def on_message(self, descriptor: int, route: bytes) -> None:
        """Note that the connection with this descriptor and route has delivered a message."""
        if self._routes.get(descriptor) != route:
            self._routes[descriptor] = route
            self._delivering[descriptor] += 1

    def on_cut(self, descriptor: int) -> None:
        """Note that we have cut a connection and counted it, so that it is not counted again."""
        if descriptor not in self._routes:
            self.on_message(descriptor, b"")

    def read_events(self, max_events: int) -> int:
        """Take in the socket's events, and return how many handshakes failed over keys.

        Such a peer had no key, or that of another listener, or one where none is used.
        """
        mismatched = 0
        for event, value in self._events(max_events):
            if event == _ENDED:
                self._ended[value] += 1
                self._on_ended(value)
            else:
                self._failed_handshakes += 1
                if event == _MISMATCHED:
                    mismatched += 1
        return mismatched

    def count_cut(self) -> int:
        """Return how many connections have ended without a message since the last call.

        Failed handshakes are left out. Call it only when no message is waiting, since the end of a
        connection can overtake its last message.
        """
        silent = 0
        while self._ended:
            descriptor, ends = self._ended.popitem()
            delivering = min(ends, self._delivering[descriptor])
            self._delivering[descriptor] -= delivering
            if not self._delivering[descriptor]:
                self._routes.pop(descriptor, None)
            silent += ends - delivering
        explained = min(silent, self._failed_handshakes)
        self._failed_handshakes -= explained
        return silent - explained

    def close(self) -> None:
        self._watched.disable_monitor()

    def _events(self, max_events: int) -> Iterator[tuple[int, int]]:
        for _ in range(max_events):
            try:
                head, _address = self.socket.recv_multipart(zmq.NOBLOCK)
            except zmq.Again:
                return
            yield _EVENT.unpack(head)
