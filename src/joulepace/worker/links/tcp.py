"""The chunk protocol over ZeroMQ, always under keys: a packet, then its large frames in slices."""

import itertools
import math
import sys
import time
from collections.abc import Sequence

import zmq
import zmq.backend

from joulepace.wire.codec import MessageError
from joulepace.wire.keys import Identity
from joulepace.wire.sockets import BATCH, Authenticator, DealerSocket, RouterSocket, poll
from joulepace.wire.timeouts import DEFAULT_TIMEOUTS, Timeouts
from joulepace.worker.protocol._packets import (
    NO_PAYLOAD,
    LoopMessage,
    PacketCodec,
    Payload,
    fill_gaps,
)
from joulepace.worker.protocol.frames import Frames, slices
from joulepace.worker.protocol.messages import FROM_WORKER, TO_WORKER

# Only this much is let into the kernel's buffer, in frames of this size, so that on a slow link a
# large array cannot hold up the heartbeats behind it.
SLICE_BYTES = 1 << 18
# A plain receive takes a third of the system calls of a poll, but it answers no handshakes. So it
# waits only this long, and polls are never far apart.
RECEIVE_MS = 1
POLL_EVERY_S = 0.01

_MONITOR = "inproc://worker-monitor"

# These are plain numbers, because arithmetic on pyzmq's enums takes microseconds.
_NOBLOCK = int(zmq.NOBLOCK)
_NOBLOCK_WITH_MORE = int(zmq.NOBLOCK | zmq.SNDMORE)
_EVENTS = int(zmq.EVENTS)
_READABLE = int(zmq.POLLIN)
# The wrapper that `zmq.Socket` puts around this method takes as long.
_send_frame = zmq.backend.Socket.send

# A message from a worker comes with the route by which that worker is answered.
RoutedMessage = tuple[bytes, LoopMessage, Frames]


def _socket_options(timeouts: Timeouts) -> dict[zmq.SocketOption, int]:
    return {
        # ZeroMQ's own thread answers these, so a worker that holds the GIL is not taken for dead.
        zmq.HEARTBEAT_IVL: round(timeouts.heartbeat_s * 1000),
        zmq.HEARTBEAT_TIMEOUT: round(timeouts.silence_s * 1000),
        zmq.SNDBUF: SLICE_BYTES,
        # Workers pull, so few messages are ever in flight, and none of those may be dropped.
        zmq.SNDHWM: 0,
        zmq.RCVHWM: 0,
    }


def _send(socket: zmq.Socket[bytes], packet: bytes, payload: Payload) -> None:
    if payload.large_frames:
        parts: list[bytes | memoryview] = [packet, *slices(payload.large_frames, SLICE_BYTES)]
        socket.send_multipart(parts, _NOBLOCK, copy=False)
    else:
        _send_frame(socket, packet, _NOBLOCK)


def _receive(socket: zmq.Socket[bytes], codec: PacketCodec) -> tuple[LoopMessage, Frames]:
    # It is read as bytes, because a Ctrl-C that lands while a `zmq.Frame` is freed gets lost.
    message, frames, large_sizes = codec.unpack(socket.recv())
    if not large_sizes:
        return message, frames
    parts = socket.recv_multipart() if socket.rcvmore else []
    return message, fill_gaps(frames, _join_slices(parts, large_sizes))


def _join_slices(parts: Sequence[bytes], sizes: list[int]) -> list[bytearray]:
    remaining = iter(parts)
    return [
        bytearray().join(itertools.islice(remaining, math.ceil(size / SLICE_BYTES)))
        for size in sizes
    ]


class PoolSocket(RouterSocket):
    """The socket on which a pool listens for the workers that it has borrowed."""

    def __init__(
        self, endpoint: str, authenticator: Authenticator, timeouts: Timeouts = DEFAULT_TIMEOUTS
    ) -> None:
        options = {**_socket_options(timeouts), zmq.RCVTIMEO: RECEIVE_MS}
        super().__init__(endpoint, authenticator, options)
        self._codec = PacketCodec(FROM_WORKER)
        self._poll_due_s = 0.0

    def send(self, route: bytes, message: LoopMessage, payload: Payload = NO_PAYLOAD) -> bool:
        """Send without blocking, and return False if the worker is gone."""
        packet = self._codec.pack(message, payload)
        try:
            _send_frame(self._socket, route, _NOBLOCK_WITH_MORE)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                raise
            return False
        _send(self._socket, packet, payload)
        return True

    def receive(self, timeout_s: float) -> list[RoutedMessage]:
        """Wait up to `timeout_s` for a message, and return some that have arrived."""
        arrived: list[RoutedMessage] = []
        if timeout_s and time.monotonic() < self._poll_due_s:
            try:
                self._receive_into(arrived)
            except zmq.Again:
                timeout_s -= RECEIVE_MS / 1000
            else:
                return arrived
        has_message = self._wait(timeout_s)
        self._poll_due_s = time.monotonic() + POLL_EVERY_S
        while has_message and len(arrived) < BATCH:
            self._receive_into(arrived)
            has_message = bool(int(self._socket.get(_EVENTS)) & _READABLE)
        return arrived

    def _receive_into(self, arrived: list[RoutedMessage]) -> None:
        socket = self._socket
        route = socket.recv()
        try:
            message, frames = _receive(socket, self._codec)
        except MessageError as error:
            self.drop("malformed", error)
            while socket.rcvmore:
                socket.recv()
        else:
            arrived.append((route, message, frames))


class WorkerSocket(DealerSocket):
    """The connection of a borrowed worker, or of a node's relay, to its pool."""

    def __init__(
        self, endpoint: str, identity: Identity, timeouts: Timeouts = DEFAULT_TIMEOUTS
    ) -> None:
        super().__init__(endpoint, identity, _socket_options(timeouts), lazy=True)
        self._codec = PacketCodec(TO_WORKER)
        self._socket.monitor(_MONITOR, zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
        self._events = self._context.socket(zmq.PAIR)
        # A full queue would block the thread that serves the connection.
        self._events.rcvhwm = 0
        self._events.connect(_MONITOR)
        self._is_broken = True
        self._timeout_ms = -1
        self._connect()

    def is_broken(self) -> bool:
        """Return whether it has no connection now. Any one thread may ask."""
        while self._events.poll(0):
            event = int.from_bytes(self._events.recv_multipart()[0][:2], sys.byteorder)
            self._is_broken = event == zmq.EVENT_DISCONNECTED
        return self._is_broken

    def finish(self, timeout_s: float) -> None:
        """Close the connection once all that was sent has left, or after that time."""
        self._context.destroy(linger=round(1000 * timeout_s))

    def send(self, message: LoopMessage, payload: Payload = NO_PAYLOAD) -> None:
        _send(self._socket, self._codec.pack(message, payload), payload)

    def fileno(self) -> int:
        """Return a descriptor that becomes readable when `is_readable` may have changed."""
        return int(self._socket.get(zmq.FD))

    def is_readable(self) -> bool:
        return bool(int(self._socket.get(_EVENTS)) & _READABLE)

    def has_message(self, timeout_s: float) -> bool:
        return bool(poll([self._socket], timeout_s))

    def receive_within(self, timeout_ms: int) -> tuple[LoopMessage, Frames] | None:
        """Return the next message, or None after that time. It is cheaper than a poll."""
        if timeout_ms != self._timeout_ms:
            self._socket.rcvtimeo = self._timeout_ms = timeout_ms
        try:
            return self.receive()
        except zmq.Again:
            return None

    def receive(self) -> tuple[LoopMessage, Frames]:
        """Wait for the next message."""
        return _receive(self._socket, self._codec)
