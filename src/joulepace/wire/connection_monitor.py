"""Finds the connections that ZeroMQ turns away by itself, of which no message ever tells."""

import struct
from collections import Counter
from collections.abc import Iterator

import zmq

_EVENT = struct.Struct("=HI")
_ENDED, _MISMATCHED = int(zmq.EVENT_DISCONNECTED), int(zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL)
_FAILED = _MISMATCHED | zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
_ADDRESS = "inproc://hang-ups"


class ConnectionMonitor:
    """ZeroMQ reports a connection that it has cut, for the size of a frame, as it does any other
    that ends. But our own peers connect only to speak, so it shows by ending without a word.
    """

    def __init__(self, watched: zmq.Socket[bytes]) -> None:
        self._watched = watched
        watched.monitor(_ADDRESS, _ENDED | _FAILED)
        self.socket = watched.context.socket(zmq.PAIR)
        # A full queue would block the thread that serves every connection.
        self.socket.rcvhwm = 0
        self.socket.connect(_ADDRESS)
        # All by descriptor, which the next connection gets again.
        self._routes: dict[int, bytes] = {}
        self._heard: Counter[int] = Counter()
        self._ended: Counter[int] = Counter()
        self._failed_handshakes = 0

    def on_message(self, descriptor: int, route: bytes) -> None:
        if self._routes.get(descriptor) != route:
            self._routes[descriptor] = route
            self._heard[descriptor] += 1

    def read_events(self, most: int) -> int:
        """Returns how many peers had no key, or that of another listener, or a needless one."""
        mismatched = 0
        for event, value in self._events(most):
            if event == _ENDED:
                self._ended[value] += 1
            else:
                self._failed_handshakes += 1
                mismatched += event == _MISMATCHED
        return mismatched

    def count_unheard(self) -> int:
        """Call it when no message waits, since a connection's end can overtake its last words."""
        unheard = 0
        while self._ended:
            descriptor, ends = self._ended.popitem()
            heard = min(ends, self._heard[descriptor])
            self._heard[descriptor] -= heard
            if not self._heard[descriptor]:
                self._routes.pop(descriptor, None)
            unheard += ends - heard
        explained = min(unheard, self._failed_handshakes)
        self._failed_handshakes -= explained
        return unheard - explained

    def close(self) -> None:
        self._watched.disable_monitor()

    def _events(self, most: int) -> Iterator[tuple[int, int]]:
        for _ in range(most):
            try:
                head, _address = self.socket.recv_multipart(zmq.NOBLOCK)
            except zmq.Again:
                return
            yield _EVENT.unpack(head)
