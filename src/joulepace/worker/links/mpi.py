"""The chunk protocol over MPI. Nothing blocks, so one stuck rank cannot hold up another."""

import functools
import itertools
import math
import os
import time
from collections import defaultdict, deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import msgpack
import numpy as np

from joulepace.common.errors import JoulepaceError
from joulepace.wire.codec import Message
from joulepace.worker.protocol._packets import (
    NO_PAYLOAD,
    LoopMessage,
    PacketCodec,
    Payload,
    fill_gaps,
)
from joulepace.worker.protocol.frames import Frames, slices

PACKET_TAG = 1
LARGE_FRAME_TAG = 2
# MPI counts bytes in 32 bits.
SLICE_BYTES = 1 << 30
GATHER_UNIT_BYTES = 64
# MPI's own waits spin for ever. Ours spin, then yield the core, and then sleep.
SPIN_BEFORE_YIELD_S = 150e-6
YIELD_BEFORE_SLEEP_S = 0.001
MAX_SLEEP_S = 0.01

# A message comes with the rank that sent it.
RankMessage = tuple[int, LoopMessage, Frames]


@functools.cache
def load_mpi() -> Any:
    """Import and return `mpi4py.MPI`, or say what to install."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise JoulepaceError(
            f"MPI cannot be loaded ({str(error).splitlines()[0]}); install an MPI library, and "
            "joulepace with its extra, [mpi]"
        ) from None
    return MPI


def await_request(request: Any, timeout_s: float = math.inf) -> bool:
    """Wait for a request without holding a core for long, and return whether it is complete."""
    started_s = time.monotonic()
    while not request.Test():
        waited_s = time.monotonic() - started_s
        if waited_s > timeout_s:
            return False
        if waited_s > SPIN_BEFORE_YIELD_S:
            _pause(waited_s)
    return True


def allgather_data(comm: Any, value: object) -> list[Any]:
    """Return every rank's value. They travel as msgpack, since mpi4py's own way would unpickle."""
    packed = msgpack.packb(value)
    sizes = np.empty(comm.size, np.int64)
    await_request(comm.Iallgather(np.array([len(packed)], np.int64), sizes))
    counts = (-(-sizes // GATHER_UNIT_BYTES)).tolist()
    offsets = [0, *itertools.accumulate(counts)]
    content = memoryview(bytearray(offsets.pop() * GATHER_UNIT_BYTES))
    views = [
        content[offset * GATHER_UNIT_BYTES :][:size]
        for offset, size in zip(offsets, sizes.tolist(), strict=True)
    ]
    views[comm.rank][:] = packed
    unit = load_mpi().BYTE.Create_contiguous(GATHER_UNIT_BYTES).Commit()
    await_request(comm.Iallgatherv(load_mpi().IN_PLACE, [content, counts, offsets, unit]))
    unit.Free()
    return [msgpack.unpackb(view) for view in views]


@dataclass(slots=True)
class _Incoming:
    """A message that is being received: first its packet, and then any large frames."""

    packet: bytearray
    requests: list[Any]
    # This is None until the packet is in.
    message: LoopMessage | None = None
    frames: Frames = ()


class MpiLink:
    """One rank's end of the links to all other ranks of a communicator."""

    def __init__(self, comm: Any, accepted: Collection[type[Message]]) -> None:
        mpi = load_mpi()
        self._comm = comm
        self._codec = PacketCodec(accepted)
        self._status = mpi.Status()
        self._any_source = mpi.ANY_SOURCE
        self._are_done = mpi.Request.Testall
        # Each request keeps its buffer alive.
        self._sends: list[Any] = []
        self._incoming: defaultdict[int, deque[_Incoming]] = defaultdict(deque)

    def send(self, rank: int, message: LoopMessage, payload: Payload = NO_PAYLOAD) -> None:
        """Start to send a message. `flush` or `receive` completes it."""
        self._sends.append(self._comm.Isend(self._codec.pack(message, payload), rank, PACKET_TAG))
        if payload.large_frames:
            for part in slices(payload.large_frames, SLICE_BYTES):
                self._sends.append(self._comm.Isend(part, rank, LARGE_FRAME_TAG))

    def flush(self, timeout_s: float = math.inf) -> None:
        """Wait until all is sent, since MPI may move a message only while its sender calls it."""
        started_s = time.monotonic()
        while not self._are_done(self._sends):
            waited_s = time.monotonic() - started_s
            if waited_s > timeout_s:
                return
            _pause(waited_s)
        self._sends.clear()

    def receive(self, timeout_s: float) -> list[RankMessage]:
        """Wait up to `timeout_s` for a message, and return those that are complete."""
        started_s = time.monotonic()
        while True:
            if self._sends and self._are_done(self._sends):
                self._sends.clear()
            elif self._sends:
                self._sends = [request for request in self._sends if not request.Test()]
            match = self._comm.Improbe(self._any_source, PACKET_TAG, self._status)
            if match:
                packet = bytearray(self._status.Get_count())
                queue = self._incoming[self._status.Get_source()]
                queue.append(_Incoming(packet, [match.Irecv(packet)]))
            if self._incoming and (arrived := self._take_complete()):
                return arrived
            waited_s = time.monotonic() - started_s
            if waited_s >= timeout_s:
                return []
            if waited_s > SPIN_BEFORE_YIELD_S:
                _pause(waited_s)

    def _take_complete(self) -> list[RankMessage]:
        arrived: list[RankMessage] = []
        for rank, queue in list(self._incoming.items()):
            while queue and self._are_done(queue[0].requests):
                first = queue[0]
                if first.message is None:
                    first.message, first.frames, large_sizes = self._codec.unpack(first.packet)
                    if large_sizes:
                        self._expect_large_frames(rank, first, large_sizes)
                        continue
                arrived.append((rank, first.message, first.frames))
                queue.popleft()
            if not queue:
                del self._incoming[rank]
        return arrived

    def _expect_large_frames(self, rank: int, incoming: _Incoming, sizes: list[int]) -> None:
        large_frames = [bytearray(size) for size in sizes]
        incoming.frames = fill_gaps(incoming.frames, large_frames)
        incoming.requests = [
            self._comm.Irecv(part, rank, LARGE_FRAME_TAG)
            for part in slices(large_frames, SLICE_BYTES)
        ]


def _pause(waited_s: float) -> None:
    """Yield the core, or in a longer wait sleep for a twentieth of the wait so far."""
    if waited_s < YIELD_BEFORE_SLEEP_S:
        os.sched_yield()
    else:
        time.sleep(min(waited_s / 20, MAX_SLEEP_S))
