"""The back end of `Pool.mpi`: rank 0 dispatches, and the other ranks of the job are its workers."""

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

from joulepace.pool.backends import mpi_deadlock
from joulepace.pool.backends.base import (
    MAX_POLL_S,
    MAX_WORKERS_WITH_CALLER,
    Backend,
    BackendOptions,
    Event,
    NoWorkersError,
)
from joulepace.pool.backends.processes import ProcessBackend
from joulepace.pool.backends.workers import Worker
from joulepace.pool.energy.mpi_sensors import JobSensors, SensorLink
from joulepace.pool.energy.node_link import NodeLink
from joulepace.worker._handler import ChunkHandler
from joulepace.worker.blas_threads import THREAD_VARIABLES, limit_blas_threads
from joulepace.worker.links.mpi import MpiLink, load_mpi
from joulepace.worker.protocol._packets import NO_PAYLOAD, LoopMessage, Payload, Received
from joulepace.worker.protocol.messages import (
    FROM_WORKER,
    TO_WORKER,
    DropConstant,
    EndCall,
    Ready,
    Reset,
)

# At exit, rank 0 waits this long for ranks that are still in a chunk. MPI cannot end before every
# rank does, and a rank cannot be killed alone.
EXIT_TIMEOUT_S = 10.0
# Before it computes, rank 0 waits this long for its messages to be taken.
FLUSH_TIMEOUT_S = 0.001


class MpiBackend(Backend):
    """Uses the other ranks as workers. It lasts as long as the job, and serves all its pools."""

    def __init__(self, comm: Any, sensors: JobSensors) -> None:
        """Wait until every other rank is ready."""
        mpi = load_mpi()
        # While the caller computes a long chunk, a second thread must be able to answer for it.
        has_threads = mpi.Query_thread() == mpi.THREAD_MULTIPLE
        super().__init__(caller_may_compute=has_threads and comm.size <= MAX_WORKERS_WITH_CALLER)
        self._comm = comm
        self._sensors = sensors
        self._link = MpiLink(comm, FROM_WORKER)
        self._ids_by_rank: dict[int, int] = {}
        # The longest that a cancelled chunk may need to end by itself.
        self._longest_cancelled_s = 0.0
        self._pid = os.getpid()
        while len(self.workers) < comm.size - 1:
            self.poll(MAX_POLL_S)
        atexit.register(self._end_job)
        mpi_deadlock.watch(mpi.Intracomm, self._abort)

    @classmethod
    def open(cls, options: BackendOptions) -> Backend:
        """Return on rank 0 alone. A job of one rank gets a local back end."""
        return _join_job() or ProcessBackend(1, options.isolate)

    def open_node_link(self) -> NodeLink:
        return SensorLink(self._sensors, owns_sensors=False)

    def send(self, worker_id: int, message: LoopMessage, payload: Payload = NO_PAYLOAD) -> None:
        worker = self.workers.get(worker_id)
        if worker is not None:
            self._link.send(worker.label, message, payload)

    def poll(self, timeout_s: float) -> list[Event]:
        events: list[Event] = []
        for rank, message, frames in self._link.receive(timeout_s):
            if isinstance(message, Ready):
                joined = self._add_worker(Worker(rank, f"rank {rank}", message.python))
                self._ids_by_rank[rank] = joined.worker_id
                events.append(joined)
            elif self._ids_by_rank.get(rank) in self.workers:
                events.append(Received(self._ids_by_rank[rank], message, frames))
        return events

    def cancel(self, worker_id: int, expected_s: float = 0.0) -> None:
        # The rank finishes its chunk, and then joins again as a new worker.
        self._longest_cancelled_s = max(self._longest_cancelled_s, expected_s)
        self.send(worker_id, Reset())
        self._remove_worker(worker_id)

    def close(self) -> None:
        """Free the pool's constants. The ranks stay for the next pool."""
        if not load_mpi().Is_finalized():
            for worker_id, worker in self.workers.items():
                for key in worker.cache.drop_constants():
                    self.send(worker_id, DropConstant(key))

    def flush(self) -> None:
        self._link.flush(FLUSH_TIMEOUT_S)

    def no_workers_error(self) -> NoWorkersError:
        return NoWorkersError(
            f"{super().no_workers_error()}: every rank is stuck in a chunk of an earlier call"
        )

    def _end_job(self) -> None:
        """Let the other ranks exit, or abort the job if one of them is stuck."""
        if os.getpid() != self._pid or load_mpi().Is_finalized():
            return
        self.reset()
        deadline_s = time.monotonic() + EXIT_TIMEOUT_S + 2 * self._longest_cancelled_s
        while len(self.workers) < self._comm.size - 1 and time.monotonic() < deadline_s:
            self.poll(MAX_POLL_S)
        stuck = set(range(1, self._comm.size)) - {worker.label for worker in self.workers.values()}
        if stuck:
            problem = f"rank {min(stuck)} is stuck in a chunk that is no longer needed"
            self._abort(f"the program has ended, but {problem}")
        for worker_id in self.workers:
            self.send(worker_id, EndCall(final=True))
        self._link.flush()

    def _abort(self, reason: str) -> None:
        _flush_open_files()
        print(f"joulepace: {reason}", file=sys.stderr, flush=True)
        self._comm.Abort(1)


def _flush_open_files() -> None:
    """Flush the files that the program has left open, since an abort would lose their buffers."""
    for candidate in gc.get_objects():
        if type(candidate) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                candidate.flush()


@functools.cache
def _join_job() -> MpiBackend | None:
    """Serve as a worker on every rank but 0. There, return the back end, or None if it is alone."""
    # The communicator is our own, so that the program's messages never meet ours.
    comm = load_mpi().COMM_WORLD.Dup()
    if comm.size == 1:
        return None
    # In its first reduction of objects, mpi4py waits while it holds the GIL. `mpi_deadlock` could
    # not see that, so it is done with here.
    load_mpi().COMM_WORLD.allreduce(0)
    sensors = JobSensors(comm)
    if comm.rank != 0:
        _serve_as_worker(comm)
    return MpiBackend(comm, sensors)


def _serve_as_worker(comm: Any) -> NoReturn:
    link = MpiLink(comm, TO_WORKER)

    def send(message: LoopMessage, payload: Payload) -> None:
        link.send(0, message, payload)
        link.flush()

    handler = ChunkHandler(send, is_local=False)
    try:
        limit_blas_threads()
        # These limit the libraries that are still to be loaded.
        for name in THREAD_VARIABLES:
            os.environ.setdefault(name, "1")
        send(Ready(), NO_PAYLOAD)
        while not handler.is_closed:
            for _, message, frames in link.receive(math.inf):
                handler.on_message(message, frames)
    except BaseException:
        # Without an abort, rank 0 would wait for this rank, and this rank for it in MPI_Finalize.
        sys.excepthook(*sys.exc_info())
        comm.Abort(1)
    sys.exit(0)
