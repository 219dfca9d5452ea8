"""The abstract class of the back ends, and the events that they report."""

import abc
import itertools
import time
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from joulepace.common.errors import WorkerError
from joulepace.learning.profiles import ProfileStore
from joulepace.pool.energy.node_link import NodeLink
from joulepace.pool.scheduling._dispatcher import CALLER
from joulepace.pool.scheduling._observer import CALLER_LABEL
from joulepace.pool.shipping._sender import WorkerCache
from joulepace.wire.node_info import WorkerSlot
from joulepace.worker.affinity import Affinity
from joulepace.worker.protocol._packets import NO_PAYLOAD, LoopMessage, Payload, Received
from joulepace.worker.protocol.messages import PYTHON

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


class Joined(NamedTuple):
    """A new worker is ready for chunks."""

    worker_id: int


class Lost(NamedTuple):
    """Nothing more will come from a worker."""

    worker_id: int
    # How its process died, or None if that is not known yet.
    exit_reason: str | None = None


Event = Received | Joined | Lost


@dataclass(frozen=True, slots=True)
class Worker:
    """One worker process, as its back end knows it."""

    # The label stands for a slot, and passes to the worker's replacement. Labels can be sorted.
    label: Any
    # How error messages name it, as in "a worker on xu4-1".
    description: str = "a worker"
    python: str = PYTHON
    cache: WorkerCache = field(default_factory=WorkerCache)


class Participants(NamedTuple):
    """The processes that take part in a call, in the order of their ranks."""

    worker_ids: list[int]
    # This is the same object for as long as the labels stay the same.
    labels: list[Hashable]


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


class Backend(abc.ABC):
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
        node_link: NodeLink | None = None,
        profile_store: ProfileStore | None = None,
    ) -> None:
        # Whether the workers are the caller's own children. Its paths then apply to them, and
        # their pickles are trusted.
        self.shares_machine = shares_machine
        # Whether the caller may compute beside the workers. It takes the last rank.
        self.caller_may_compute = caller_may_compute
        # Whether the caller computes alone, but for the calls that must be isolated.
        self.is_serial = is_serial
        # A back end may bring a link to its nodes' sensors, and a place for profiles.
        self.node_link = node_link
        self.profile_store = profile_store
        # The workers that are ready, by id. It is always the same dict.
        self.workers: dict[int, Worker] = {}
        # Whether workers have come or gone since the last `refresh`.
        self.needs_refresh = True
        # Workers beyond this number are spares.
        self._max_participants = max_participants
        self._idle_labels: Collection[Hashable] = ()
        self._worker_ids = itertools.count()
        # Both are keyed by whether the caller takes part.
        self._participants: dict[bool, Participants] = {}
        self._labels: dict[bool, list[Hashable]] = {}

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

    @abc.abstractmethod
    def close(self) -> None:
        """End the workers or give them back."""

    def reset(self) -> None:
        """Return to a clean state after a call was broken off at any point, as by Ctrl-C."""
        for worker_id in list(self.workers):
            self.cancel(worker_id)

    @property
    def size(self) -> int:
        """The number of tasks that the workers can run at once, if the caller computes none."""
        return self._max_participants or len(self.workers)

    def sleep(self, timeout_s: float) -> list[Event]:
        """Do as `poll` does, for a caller that has no core of its own to wait on."""
        return self.poll(timeout_s)

    def start_spare(self) -> None:  # noqa: B027
        """Start a worker for every slot, also for the caller's, if that is possible."""

    def flush(self) -> None:  # noqa: B027
        """Push out what was sent, because the caller is about to compute."""

    def no_workers_error(self) -> NoWorkersError:
        """Make the error that says why there is no worker."""
        return NoWorkersError("the pool has no workers")

    def worker_slots(self) -> Mapping[Hashable, WorkerSlot]:
        """Return the node and the slot of each label, if they are known."""
        return {}

    def refresh(self, timeout_s: float) -> None:
        """Catch up with the workers that have come or gone, and wait if there is none."""
        self._wait_for_workers(timeout_s)
        self.needs_refresh = False

    def participants(self, with_caller: bool) -> Participants:
        """Return the workers for the next call, with the caller if it computes."""
        if with_caller not in self._participants:
            self._participants[with_caller] = self._choose_participants(with_caller)
        return self._participants[with_caller]

    def set_idle_workers(self, labels: Collection[Hashable]) -> None:
        """Leave these workers without chunks from now on, unless there are no others."""
        if labels != self._idle_labels:
            self._idle_labels = labels
            self._participants.clear()

    def idle_worker_ids(self) -> list[int]:
        """Return the workers that `set_idle_workers` has left without chunks."""
        return [
            worker_id
            for worker_id, worker in self.workers.items()
            if worker.label in self._idle_labels
        ]

    def _wait_for_workers(self, timeout_s: float) -> None:
        self.poll(0.0)
        deadline_s = time.monotonic() + timeout_s
        while not self.workers:
            self.poll(MAX_POLL_S)
            if time.monotonic() > deadline_s:
                raise self.no_workers_error()

    def _choose_participants(self, with_caller: bool) -> Participants:
        worker_ids = sorted(self.workers, key=lambda worker_id: self.workers[worker_id].label)
        if self._max_participants is not None:
            room = self._max_participants - 1 if with_caller else self._max_participants
            worker_ids = worker_ids[:room]
        idle = set(self.idle_worker_ids())
        if not idle.issuperset(worker_ids):
            worker_ids = [worker_id for worker_id in worker_ids if worker_id not in idle]
        labels = [self.workers[worker_id].label for worker_id in worker_ids]
        if with_caller:
            worker_ids.append(CALLER)
            labels.append(CALLER_LABEL)
        if labels != self._labels.get(with_caller):
            self._labels[with_caller] = labels
        return Participants(worker_ids, self._labels[with_caller])

    def _add_worker(self, worker: Worker) -> Joined:
        worker_id = next(self._worker_ids)
        self.workers[worker_id] = worker
        self._on_workers_changed()
        return Joined(worker_id)

    def _remove_worker(self, worker_id: int) -> None:
        if worker_id in self.workers:
            del self.workers[worker_id]
            self._on_workers_changed()

    def _remove_all_workers(self) -> None:
        self.workers.clear()
        self._on_workers_changed()

    def _on_workers_changed(self) -> None:
        self.needs_refresh = True
        self._participants.clear()
