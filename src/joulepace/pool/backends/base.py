"""The abstract class of the back ends, and the events that they report."""

import abc
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from joulepace.common.errors import WorkerError
from joulepace.learning.profiles import ProfileStore
from joulepace.pool.backends.workers import Joined, Participants, WorkerSet
from joulepace.pool.energy.node_link import NodeLink
from joulepace.worker.affinity import Affinity
from joulepace.worker.protocol._packets import NO_PAYLOAD, LoopMessage, Payload, Received

# The longest wait for an event, which bounds how late a timeout or a straggler is noticed.
MAX_POLL_S = 0.05
# How long a pool that has no worker at all waits for one.
WORKER_WAIT_S = 60.0
# Among more processes than this, the caller does better to answer them than to compute.
MAX_WORKERS_WITH_CALLER = 16


class NoWorkersError(WorkerError):
    """A pool has no worker, and has waited for one."""


class LoopTimeoutError(WorkerError, TimeoutError):
    """A call has taken longer than its `timeout_s`."""


class Lost(NamedTuple):
    """Nothing more will come from a worker."""

    worker_id: int
    # How its process died, or None if that is not known yet.
    exit_reason: str | None = None
    # Whether it was recalled, and has begun none of the chunks that it has not answered.
    is_clean: bool = False


Event = Received | Joined | Lost


@dataclass(frozen=True)
class BackendOptions:
    """What a program has asked of its pool. Each back end reads the options that concern it."""

    workers: int | None = None
    isolate: bool = False
    affinities: Sequence[Affinity] = ()
    controller: str = ""
    keys: Path | None = None
    insecure: bool = False
    listen: str | None = None


class Backend(WorkerSet):
    """Provides a pool's workers, and carries the chunk protocol to them.

    It decides nothing about chunks. A call sends through `send`, and learns from `poll` of answers
    and of workers that have come or gone. Each worker has an id that is never used again, so that
    a late answer cannot be taken for that of its replacement.

    A new back end implements the abstract methods, and gets a line in `table.py`.
    """

    def __init__(
        self,
        *,
        shares_machine: bool = False,
        caller_may_compute: bool = False,
        is_serial: bool = False,
        max_participants: int | None = None,
        profile_store: ProfileStore | None = None,
    ) -> None:
        super().__init__(
            caller_may_compute=caller_may_compute,
            is_serial=is_serial,
            max_participants=max_participants,
        )
        # Whether the workers are the caller's own children. Its paths then apply to them, and
        # their pickles are trusted.
        self.shares_machine = shares_machine
        # A back end may bring a place for profiles.
        self.profile_store = profile_store
        # The id of each node in `nodes()` has those of its workers. It is always the same dict.
        self.node_members: dict[int, list[int]] = {}

    @classmethod
    @abc.abstractmethod
    def open(cls, options: BackendOptions) -> "Backend":
        """Make a back end for a new pool. It need not have workers before `refresh`."""

    @abc.abstractmethod
    def send(self, worker_id: int, message: LoopMessage, payload: Payload = NO_PAYLOAD) -> None:
        """Send without waiting. A worker that is gone is reported by `poll`, and raises nothing."""

    @abc.abstractmethod
    def poll(self, timeout_s: float) -> list[Event]:
        """Wait up to `timeout_s` for an event, and return those that there are."""

    @abc.abstractmethod
    def cancel(self, worker_id: int, expected_s: float = 0.0) -> None:
        """Abandon a worker's chunk, which would end within about `expected_s` by itself.

        The worker is removed, and a new one takes its slot when that is possible.
        """

    def nodes(self) -> Participants | None:
        """Return the nodes, if chunks can be sent to them, for their workers to share.

        A node then has an id like a worker's. One with a single worker is that worker.
        """
        return None

    def share_out(self, iteration_s: float, min_size: int, max_size: int) -> None:
        """Prepare the nodes for one call's chunks, and tell them how to cut those."""

    def open_node_link(self) -> NodeLink | None:
        """Return a link to the sensors of the workers' nodes, unless those are this machine."""
        return None

    def reset(self) -> None:
        """Return to a clean state after a call was broken off at any point, as by Ctrl-C."""
        for worker_id in list(self.workers):
            self.cancel(worker_id)

    def sleep(self, timeout_s: float) -> list[Event]:
        """Do as `poll` does, for a caller that has no core of its own to wait on."""
        return self.poll(timeout_s)

    def start_spare(self) -> None:
        """Start a worker for every slot, also for the caller's, if that is possible."""

    def flush(self) -> None:
        """Push out what was sent, because the caller is about to compute or to return."""

    @property
    def workers_will_return(self) -> bool:
        """Whether it lacks workers only for now, so that a call without a timeout should wait."""
        return False

    def no_workers_error(self) -> NoWorkersError:
        """Make the error that says why there is no worker."""
        return NoWorkersError("the pool has no workers")

    def refresh(self, timeout_s: float) -> None:
        """Catch up with the workers that have come or gone, and wait if there is none."""
        self._wait_for_workers(timeout_s)
        self.needs_refresh = False

    def _wait_for_workers(self, timeout_s: float) -> None:
        self.poll(0.0)
        deadline_s = time.monotonic() + timeout_s
        while not self.workers:
            self.poll(MAX_POLL_S)
            if time.monotonic() > deadline_s:
                raise self.no_workers_error()
