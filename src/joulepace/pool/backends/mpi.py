"""The ranks of an MPI job. Rank 0 dispatches, and in a small job computes too."""

import atexit
import contextlib
import functools
import gc
import io
import math
import os
import sys
import time
from typing import Any, NoReturn

from joulepace.pool.backends.base import (
    MOST_WITH_CALLER,
    TICK_S,
    Backend,
    Event,
    NoWorkersError,
    Received,
    Worker,
)
from joulepace.worker._packets import NO_PAYLOAD, Payload
from joulepace.worker.blas_threads import limit_blas_threads
from joulepace.worker.handler import ChunkHandler
from joulepace.worker.links.mpi import MpiLink, load_mpi
from joulepace.worker.messages import (
    FROM_WORKER,
    TO_WORKER,
    DropConstant,
    EndCall,
    LoopMessage,
    Ready,
    Reset,
)
from joulepace.worker.process import THREAD_VARIABLES

# MPI cannot end before every rank does, and a rank cannot be killed alone.
EXIT_S = 10.0
# How long rank 0 waits for its messages to be taken before it computes.
FLUSH_S = 0.001


class MpiBackend(Backend):
    """It lasts as long as the job, and serves each of its pools."""

    def __init__(self, comm: Any) -> None:
        super().__init__()
        mpi = load_mpi()
        # While it computes a long chunk, a thread answers for it.
        has_threads = mpi.Query_thread() == mpi.THREAD_MULTIPLE
        self.has_seat_for_caller = has_threads and comm.size <= MOST_WITH_CALLER
        self._comm = comm
        self._link = MpiLink(comm, FROM_WORKER)
        self._workers: dict[int, int] = {}
        while len(self.members) < comm.size - 1:
            self.events(TICK_S)
        self._pid = os.getpid()
        atexit.register(self._end_job)

    def deserted(self) -> NoWorkersError:
        return NoWorkersError(
            f"{super().deserted()}: every rank is stuck in a chunk of an earlier call"
        )

    def send(self, worker: int, message: LoopMessage, parcel: Payload = NO_PAYLOAD) -> None:
        if member := self.members.get(worker):
            self._link.send(member.label, message, parcel)

    def events(self, timeout_s: float) -> list[Event]:
        events: list[Event] = []
        for rank, message, payload in self._link.receive(timeout_s):
            if isinstance(message, Ready):
                events.append(self._admit(Worker(rank, f"rank {rank}", message.python)))
                self._workers[rank] = events[-1].worker
            elif self._workers.get(rank) in self.members:
                events.append(Received(self._workers[rank], message, payload))
        return events

    def before_computing(self) -> None:
        self._link.flush(FLUSH_S)

    def dismiss(self, worker: int) -> None:
        self.send(worker, Reset())
        self._expel(worker)

    def close(self) -> None:
        """The ranks stay for the next pool."""
        if not load_mpi().Is_finalized():
            for worker, member in self.members.items():
                while member.constants:
                    self.send(worker, DropConstant(member.constants.pop()))

    def _end_job(self) -> None:
        if os.getpid() != self._pid or load_mpi().Is_finalized():
            return
        self.reset()
        deadline_s = time.monotonic() + EXIT_S + 2 * self.longest_s
        while len(self.members) < self._comm.size - 1 and time.monotonic() < deadline_s:
            self.events(TICK_S)
        if stuck := set(range(1, self._comm.size)) - {each.label for each in self.members.values()}:
            _flush_files()
            problem = f"rank {min(stuck)} is stuck in a chunk that is no longer needed"
            print(f"joulepace: the program has ended, but {problem}", file=sys.stderr, flush=True)
            self._comm.Abort(1)
        for worker in self.members:
            self.send(worker, EndCall(final=True))
        self._link.flush()


def _flush_files() -> None:
    """An abort would lose what the program has written to files that it left open."""
    for each in gc.get_objects():
        if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                each.flush()


@functools.cache
def join_job() -> MpiBackend | None:
    """Returns on rank 0 alone, with None if there is no other rank."""
    # A communicator of our own, so that the program's own messages never meet ours.
    comm = load_mpi().COMM_WORLD.Dup()
    if comm.rank:
        _serve(comm)
    return MpiBackend(comm) if comm.size > 1 else None


def _serve(comm: Any) -> NoReturn:
    link = MpiLink(comm, TO_WORKER)

    def send(message: LoopMessage, parcel: Payload) -> None:
        link.send(0, message, parcel)
        link.flush()

    server = ChunkHandler(send, is_local=False)
    try:
        limit_blas_threads()
        # For the libraries that are still to be loaded.
        for name in THREAD_VARIABLES:
            os.environ.setdefault(name, "1")
        send(Ready(), NO_PAYLOAD)
        while not server.is_ended:
            for _, message, frames in link.receive(math.inf):
                server.on_message(message, frames)
    except BaseException:
        # Or rank 0 would wait for us, and we for it in MPI_Finalize.
        sys.excepthook(*sys.exc_info())
        comm.Abort(1)
    sys.exit(0)
