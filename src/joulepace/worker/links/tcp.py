"""The chunk protocol over ZeroMQ, always under keys: a packet, then its large frames in slices."""

import itertools
from collections.abc import Sequence

import zmq
import zmq.backend

from joulepace.wire.agent_messages import HEARTBEAT_S, SILENCE_S
from joulepace.wire.codec import MessageError
from joulepace.wire.keys import Identity
from joulepace.wire.sockets import BATCH, Authenticator, DealerSocket, RouterSocket, poll
from joulepace.worker import clock
from joulepace.worker._packets import NO_PAYLOAD, PacketCodec, Payload, fill
from joulepace.worker.messages import FROM_WORKER, TO_WORKER, LoopMessage
from joulepace.worker.payloads.frames import Frames, slices

# Little is let into the kernel's buffer, and in frames of this size, so that on a slow link a large
# array cannot hold up the heartbeats behind it.
SLICE_BYTES = 1 << 18
# A plain receive takes a third of the system calls of a poll, but hears no handshakes. So it waits
# only briefly, and polls are never far apart.
RECEIVE_MS = 1
POLL_EVERY_S = 0.01

_OPTIONS = {
    # ZeroMQ's own thread answers these, so a worker that holds the GIL is not taken for dead.
    zmq.HEARTBEAT_IVL: round(HEARTBEAT_S * 1000),
    zmq.HEARTBEAT_TIMEOUT: round(SILENCE_S * 1000),
    zmq.SNDBUF: SLICE_BYTES,
    # Workers pull, so few messages are ever in flight, and none of those may be dropped.
    zmq.SNDHWM: 0,
    zmq.RCVHWM: 0,
}
# Arithmetic on pyzmq's enums takes microseconds.
_NOW, _NOW_WITH_MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)
_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)
# So does the wrapper that `zmq.Socket` puts around this.
_send_frame = zmq.backend.Socket.send


def _send(socket: zmq.Socket[bytes], packet: bytes, parcel: Payload) -> None:
    if parcel.large:
        socket.send_multipart([packet, *slices(parcel.large, SLICE_BYTES)], _NOW, copy=False)
    else:
        _send_frame(socket, packet, _NOW)


def _receive(socket: zmq.Socket[bytes], packets: PacketCodec) -> tuple[LoopMessage, Frames]:
    # As bytes, because a Ctrl-C that lands while a `Frame` is freed gets lost.
    message, listed, sizes = packets.unpack(socket.recv())
    if not sizes:
        return message, listed
    return message, fill(listed, _joined(socket.recv_multipart() if socket.rcvmore else [], sizes))


def _joined(parts: Sequence[bytes], sizes: list[int]) -> list[bytearray]:
    rest = iter(parts)
    return [bytearray().join(itertools.islice(rest, -(-size // SLICE_BYTES))) for size in sizes]


class DispatcherSocket(RouterSocket):
    def __init__(self, endpoint: str, guard: Authenticator) -> None:
        super().__init__(endpoint, guard, {**_OPTIONS, zmq.RCVTIMEO: RECEIVE_MS})
        self._packets = PacketCodec(FROM_WORKER)
        self._poll_due_s = 0.0

    def send(self, route: bytes, message: LoopMessage, parcel: Payload = NO_PAYLOAD) -> bool:
        """Never blocks. False if the worker is gone."""
        packet = self._packets.pack(message, parcel)
        try:
            _send_frame(self._socket, route, _NOW_WITH_MORE)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                raise
            return False
        _send(self._socket, packet, parcel)
        return True

    def receive(self, timeout_s: float) -> list[tuple[bytes, LoopMessage, Frames]]:
        arrived: list[tuple[bytes, LoopMessage, Frames]] = []
        if timeout_s and clock.now_s() < self._poll_due_s:
            try:
                self._take(arrived)
            except zmq.Again:
                timeout_s -= RECEIVE_MS / 1000
            else:
                return arrived
        is_waiting = self._wait(timeout_s)
        self._poll_due_s = clock.now_s() + POLL_EVERY_S
        while is_waiting and len(arrived) < BATCH:
            self._take(arrived)
            is_waiting = bool(int(self._socket.get(_EVENTS)) & _READABLE)
        return arrived

    def _take(self, arrived: list[tuple[bytes, LoopMessage, Frames]]) -> None:
        socket = self._socket
        try:
            arrived.append((socket.recv(), *_receive(socket, self._packets)))
        except MessageError as error:
            self.drop("malformed", error)
            while socket.rcvmore:
                socket.recv()


class WorkerSocket(DealerSocket):
    def __init__(self, endpoint: str, identity: Identity) -> None:
        super().__init__(endpoint, identity, _OPTIONS)
        self._packets = PacketCodec(TO_WORKER)

    def send(self, message: LoopMessage, parcel: Payload = NO_PAYLOAD) -> None:
        _send(self._socket, self._packets.pack(message, parcel), parcel)

    def has_message(self, timeout_s: float) -> bool:
        return bool(poll([self._socket], timeout_s))

    def receive(self) -> tuple[LoopMessage, Frames]:
        return _receive(self._socket, self._packets)
