"""Keeps track of a pool's workers, and of which of them take part in a call."""

import abc
import itertools
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from joulepace.pool.scheduling._dispatcher import CALLER
from joulepace.pool.scheduling._observer import CALLER_LABEL
from joulepace.pool.shipping._sender import WorkerCache
from joulepace.wire.node_info import WorkerSlot
from joulepace.worker.protocol.messages import PYTHON


class Joined(NamedTuple):
    """A new worker is ready for chunks."""

    worker_id: int


@dataclass(frozen=True, slots=True)
class Worker:
    """One worker, as its pool knows it."""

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


class WorkerSet(abc.ABC):
    """The workers of one pool, be they processes, threads or ranks."""

    def __init__(
        self, *, caller_may_compute: bool, is_serial: bool, max_participants: int | None = None
    ) -> None:
        # Whether the caller may compute beside the workers. It takes the last rank.
        self.caller_may_compute = caller_may_compute
        # Whether the caller computes alone, but for the calls that must be isolated.
        self.is_serial = is_serial
        # The workers that are ready, by id. It is always the same dict.
        self.workers: dict[int, Worker] = {}
        # Whether workers have come or gone since that was last dealt with.
        self.needs_refresh = True
        # Workers beyond this number are spares.
        self._max_participants = max_participants
        self._idle_labels: Collection[Hashable] = ()
        self._worker_ids = itertools.count()
        # Both are keyed by whether the caller takes part.
        self._participants: dict[bool, Participants] = {}
        self._labels: dict[bool, list[Hashable]] = {}

    @abc.abstractmethod
    def close(self) -> None:
        """End the workers or give them back."""

    @property
    def size(self) -> int:
        """The number of tasks that the workers can run at once, if the caller computes none."""
        return self._max_participants or len(self.workers)

    def worker_slots(self) -> Mapping[Hashable, WorkerSlot]:
        """Return the node and the slot of each label, if they are known."""
        return {}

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
