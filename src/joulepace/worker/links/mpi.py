"""The chunk protocol over MPI. Nothing blocks, so one stuck rank cannot hold up another."""

import math
import os
import time
from collections import defaultdict, deque
from collections.abc import Collection
from typing import Any

from joulepace.common.errors import JoulepaceError
from joulepace.wire.codec import Message
from joulepace.worker._packets import NO_PAYLOAD, PacketCodec, Payload, fill
from joulepace.worker.messages import LoopMessage
from joulepace.worker.payloads.frames import Frames, slices

HEAD_TAG, FRAME_TAG = 1, 2
# MPI counts in 32 bits.
SLICE_BYTES = 1 << 30
# MPI's own waits spin for ever. Ours sleep after this long, for a twentieth of the wait so far.
SPIN_S = 0.001
# After this long, a spin offers its core to others.
SELFISH_S = 150e-6
LONGEST_SLEEP_S = 0.01


def load_mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise JoulepaceError(
            f"MPI cannot be loaded ({str(error).splitlines()[0]}); install an MPI library, and "
            "joulepace with its extra, [mpi]"
        ) from None
    return MPI


class _Incoming:
    def __init__(self, packet: bytearray, request: Any) -> None:
        self.packet, self.requests = packet, [request]
        # None until the packet is in.
        self.message: LoopMessage | None = None
        self.frames: Frames = ()


class MpiLink:
    def __init__(self, comm: Any, accepted: Collection[type[Message]]) -> None:
        mpi = load_mpi()
        self._comm = comm
        self._packets = PacketCodec(accepted)
        self._status = mpi.Status()
        self._anyone, self._are_done = mpi.ANY_SOURCE, mpi.Request.Testall
        # Each request keeps its buffer alive.
        self._sending: list[Any] = []
        self._incoming: defaultdict[int, deque[_Incoming]] = defaultdict(deque)

    def send(self, rank: int, message: LoopMessage, parcel: Payload = NO_PAYLOAD) -> None:
        self._sending.append(self._comm.Isend(self._packets.pack(message, parcel), rank, HEAD_TAG))
        if parcel.large:
            for each in slices(parcel.large, SLICE_BYTES):
                self._sending.append(self._comm.Isend(each, rank, FRAME_TAG))

    def flush(self, timeout_s: float = math.inf) -> None:
        """MPI may move a message only while its sender calls it."""
        started_s = time.monotonic()
        while not self._are_done(self._sending):
            if (waited_s := time.monotonic() - started_s) > timeout_s:
                return
            _pause(waited_s)
        self._sending.clear()

    def receive(self, timeout_s: float) -> list[tuple[int, LoopMessage, Frames]]:
        started_s = time.monotonic()
        while not (arrived := self._poll()):
            if (waited_s := time.monotonic() - started_s) >= timeout_s:
                break
            if waited_s > SELFISH_S:
                _pause(waited_s)
        return arrived

    def _poll(self) -> list[tuple[int, LoopMessage, Frames]]:
        if self._sending:
            self._sending = [request for request in self._sending if not request.Test()]
        if found := self._comm.Improbe(self._anyone, HEAD_TAG, self._status):
            packet = bytearray(self._status.Get_count())
            incoming = _Incoming(packet, found.Irecv(packet))
            self._incoming[self._status.Get_source()].append(incoming)
        return self._completed() if self._incoming else []

    def _completed(self) -> list[tuple[int, LoopMessage, Frames]]:
        arrived: list[tuple[int, LoopMessage, Frames]] = []
        for rank, queue in list(self._incoming.items()):
            while queue:
                first = queue[0]
                if not self._are_done(first.requests):
                    break
                if first.message is None:
                    first.message, first.frames, sizes = self._packets.unpack(first.packet)
                    if sizes:
                        self._expect_large(rank, first, sizes)
                        continue
                arrived.append((rank, first.message, first.frames))
                queue.popleft()
            if not queue:
                del self._incoming[rank]
        return arrived

    def _expect_large(self, rank: int, incoming: _Incoming, sizes: list[int]) -> None:
        large = [bytearray(size) for size in sizes]
        incoming.frames = fill(incoming.frames, large)
        incoming.requests = [
            self._comm.Irecv(each, rank, FRAME_TAG) for each in slices(large, SLICE_BYTES)
        ]


def _pause(waited_s: float) -> None:
    if waited_s < SPIN_S:
        os.sched_yield()
    else:
        time.sleep(min(waited_s / 20, LONGEST_SLEEP_S))
