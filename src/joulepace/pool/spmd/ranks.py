"""The ranks of a pool in which every rank runs the program, and how they stay in step."""

import zlib
from typing import Any

import numpy as np

from joulepace.common.errors import InputError, WorkerError
from joulepace.pool.backends.base import MAX_WORKERS_WITH_CALLER
from joulepace.pool.backends.workers import Worker, WorkerSet
from joulepace.worker.links.mpi import MpiLink, allgather_data, await_request, load_mpi
from joulepace.worker.protocol.messages import FROM_WORKER, TO_WORKER

# A rank that closes its pool offers this in place of a call's checksum, which is always lower.
CLOSED = 1 << 32
# It waits only this long for the others, since it may be on its way out with an exception.
CLOSE_WAIT_S = 0.5

# MPI may still write to the buffer of a request that was not waited for.
_unfinished_closes: list[Any] = []


class Ranks(WorkerSet):
    """Rank 0 dispatches, and worker i is rank i + 1. Each rank has one of these."""

    def __init__(self, comm: Any, isolate: bool) -> None:
        """Duplicate the program's communicator, so that its messages never meet ours."""
        mpi = load_mpi()
        # While rank 0 computes a long chunk, a second thread must be able to answer for it.
        has_threads = mpi.Query_thread() == mpi.THREAD_MULTIPLE
        super().__init__(
            caller_may_compute=has_threads and comm.size <= MAX_WORKERS_WITH_CALLER and not isolate,
            is_serial=comm.size == 1,
        )
        self.comm = comm.Dup()
        self.rank: int = comm.rank
        self.own_numbers = comm.rank, mpi.COMM_WORLD.rank
        self.link = MpiLink(self.comm, TO_WORKER if self.rank else FROM_WORKER)
        self._max = mpi.MAX
        self._in_place = mpi.IN_PLACE
        self._why_broken: str | None = None
        for rank in range(1, comm.size):
            self._add_worker(Worker(rank, f"rank {rank}"))

    def meet(self, call: str, code: bytes) -> None:
        """Wait until all ranks have begun a call, and raise on all unless it is the same one."""
        if self._why_broken:
            raise WorkerError(self._why_broken)
        request, extremes = self._offer(zlib.crc32(call.encode() + code))
        self.mark_busy()
        await_request(request)
        highest, negated_lowest = extremes.tolist()
        if highest == CLOSED:
            self._why_broken = (
                f"another rank has closed its pool or has failed, while this one calls {call}; "
                "every rank must call each loop"
            )
            raise WorkerError(self._why_broken)
        if highest != -negated_lowest:
            calls = allgather_data(self.comm, (call, code))
            self.mark_idle()
            other = next(rank for rank, each in enumerate(calls) if each != calls[0])
            another = calls[other][0] if calls[other][0] != calls[0][0] else "another of that name"
            raise InputError(
                f"rank 0 calls {calls[0][0]}, and rank {other} calls {another}; every rank must "
                "call the same loops in the same order, with the same n"
            )

    def mark_busy(self) -> None:
        """Note that the ranks would be out of step if this one did not reach `mark_idle`."""
        self._why_broken = "a call was broken off, so the ranks are out of step; open a new pool"

    def mark_idle(self) -> None:
        self._why_broken = None

    def close(self) -> None:
        """Tell the ranks that call a loop from now on that this one will not."""
        if self._why_broken or load_mpi().Is_finalized():
            return
        request, extremes = self._offer(CLOSED)
        if await_request(request, CLOSE_WAIT_S):
            self.comm.Free()
        else:
            _unfinished_closes.append((request, extremes))

    def _offer(self, checksum: int) -> tuple[Any, Any]:
        extremes = np.array([checksum, -checksum], np.int64)
        return self.comm.Iallreduce(self._in_place, extremes, self._max), extremes
