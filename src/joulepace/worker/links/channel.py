"""The link to a worker on this machine: rings in shared memory, and a socket pair.

The socket wakes a sleeper, carries the descriptors of large payloads, and shows when the peer has
gone. Nothing has a name, so nobody else can reach it, and nothing is left behind after SIGKILL.
"""

import array
import contextlib
import mmap
import os
import select
import socket
import time
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

from joulepace.common.errors import InputError
from joulepace.wire.codec import Message
from joulepace.worker._packets import ALIGNMENT, NO_PAYLOAD, PacketCodec, Payload, fill
from joulepace.worker.chunk_messages import ChunkResult
from joulepace.worker.links._shared_memory import MEMORY_BYTES, MOST_BYTES, Inboxes, Rings
from joulepace.worker.messages import LoopMessage
from joulepace.worker.payloads.frames import Frames

# Waking a process takes far longer than a small chunk, so a wait starts with a spin this long.
SPIN_S = 0.001
# Up to this size, a copy for each worker is cheaper than new pages that they share.
RING_BYTES = MOST_BYTES // 2
MOST_RING_FRAMES = 1000
# A mapping holds a descriptor open, so smaller payloads are read instead.
MAPPED_BYTES = 4 << 20


@dataclass(slots=True)
class _Letter:
    record: list[Any]
    # Until its descriptor has been sent.
    parcel: Payload | None


def _read_large(descriptor: int, sizes: list[int], may_map: bool) -> list[Any]:
    size = os.fstat(descriptor).st_size
    if may_map and size >= MAPPED_BYTES:
        # Private, so that all workers share its pages until one of them writes.
        whole = memoryview(mmap.mmap(descriptor, size, access=mmap.ACCESS_COPY))
    else:
        whole = memoryview(bytearray(size))
        os.preadv(descriptor, [whole], 0)
    frames, at = [], 0
    for length in sizes:
        at += -at % ALIGNMENT
        frames.append(whole[at : at + length])
        at += length
    return frames


class Channel:
    """Sending never waits: what finds no room stays in `backlog` for `flush`."""

    def __init__(
        self, end: socket.socket, memory: Rings, accepted: Collection[type[Message]]
    ) -> None:
        self.socket = end
        self.rings = memory
        self.backlog: deque[_Letter] = deque()
        self._packets = PacketCodec(accepted)
        self._descriptors: deque[int] = deque()
        end.setblocking(False)

    @classmethod
    def open(cls, accepted: Collection[type[Message]]) -> tuple[Self, socket.socket]:
        """With the socket from which the peer is to `join`."""
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with open(os.memfd_create("joulepace"), "wb") as memory:  # noqa: PTH123
            memory.truncate(MEMORY_BYTES)
            socket.send_fds(ours, [b"m"], [memory.fileno()])
            return cls(ours, Rings(memory.fileno(), True), accepted), theirs

    @classmethod
    def join(cls, end: socket.socket, accepted: Collection[type[Message]]) -> Self:
        with open(socket.recv_fds(end, 1, 1)[1][0], "rb") as memory:  # noqa: PTH123
            return cls(end, Rings(memory.fileno(), False), accepted)

    def send(self, message: LoopMessage, parcel: Payload = NO_PAYLOAD) -> None:
        if parcel.size > RING_BYTES or len(parcel.frames) > MOST_RING_FRAMES:
            record = [self._packets.pack(message, parcel)]
            outside = parcel if parcel.large else None
        else:
            record, outside = [self._packets.pack(message, NO_PAYLOAD), *parcel.frames], None
        if len(record[0]) > RING_BYTES:
            raise InputError("a chunk has too many pieces or arguments; pass them in one list")
        if outside or self.backlog or not self.rings.put(record):
            self.backlog.append(_Letter(record, outside))
            self.flush()
        elif self.rings.reader_sleeps():
            self._wake()

    def flush(self) -> None:
        # A peer that has gone shows when we next listen.
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while self.backlog:
                letter = self.backlog[0]
                if letter.parcel:
                    socket.send_fds(self.socket, [b"d"], [letter.parcel.descriptor()])
                    letter.parcel = None
                if not self.rings.put(letter.record):
                    break
                self.backlog.popleft()
        if self.rings.reader_sleeps():
            self._wake()

    def take(self) -> tuple[LoopMessage, Frames] | None:
        record = self.rings.take()
        if record is None:
            return None
        message, listed, sizes = self._packets.unpack(record.pop(0))
        if not sizes:
            return message, listed or record
        while not self._descriptors:
            self.listen()
        with open(self._descriptors.popleft(), "rb") as file:  # noqa: PTH123
            # Arrays in a pickled result go on to the user, who may keep thousands.
            may_map = not isinstance(message, ChunkResult) or message.is_plain
            return message, fill(listed, _read_large(file.fileno(), sizes, may_map))

    def listen(self) -> None:
        """Read the socket, which has something. Raises `EOFError` if the peer has gone."""
        try:
            data, extras, flags, _ = self.socket.recvmsg(
                1, socket.CMSG_SPACE(4), socket.MSG_CMSG_CLOEXEC
            )
        except (BlockingIOError, ConnectionResetError):
            # A reset is told once, ahead of what the peer sent before it went.
            return
        if not data:
            raise EOFError
        if flags & socket.MSG_CTRUNC:
            raise OSError("too many open files to take a large payload; raise `ulimit -n`")
        for _, _, descriptors in extras:
            self._descriptors.extend(array.array("i", descriptors))

    def close(self) -> None:
        self.socket.close()
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _wake(self) -> None:
        # A full socket will wake it anyway.
        with contextlib.suppress(BlockingIOError, ConnectionError):
            self.socket.send(b"!", socket.MSG_NOSIGNAL)


class WorkerEnd:
    """A channel as a worker uses it, which has nothing to do but wait."""

    def __init__(self, channel: Channel, spin_s: float) -> None:
        self._channel = channel
        self._spin_s = spin_s
        self._inbox = Inboxes([channel.rings])
        self._poll = select.poll()
        self._poll.register(channel.socket, select.POLLIN)

    def send(self, message: LoopMessage, parcel: Payload = NO_PAYLOAD) -> None:
        self._channel.send(message, parcel)
        while self._channel.backlog:
            time.sleep(SPIN_S)
            self._channel.flush()

    def receive(self) -> tuple[LoopMessage, Frames]:
        """Raises `EOFError` once the peer has gone."""
        inbox = self._inbox
        inbox.with_mail(self._spin_s)
        while (mail := self._channel.take()) is None:
            if inbox.doze(True):
                self._poll.poll()
                self._channel.listen()
            inbox.doze(False)
        return mail
