"""Decides which worker runs each task, as tasks come. It does no I/O."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")

# A worker holds tasks for about this long beside the one that it runs, so that it never waits.
BACKLOG_S = 0.002
MAX_BACKLOG = 32
# Behind a longer task than this, nothing is queued, since another worker may come free first.
MAX_QUEUED_BEHIND_S = 0.02
# The mean time of a task follows each new one by this share.
SMOOTHING = 0.2


class TaskQueue(Generic[T]):
    """Hands out tasks in order. A worker gets several at once only while tasks are brief."""

    def __init__(self) -> None:
        # Any thread may append to this.
        self.waiting: deque[T] = deque()
        # Each worker runs the first of its tasks, and has the others queued.
        self.held: dict[int, deque[T]] = {}
        self._mean_s = MAX_QUEUED_BEHIND_S

    @property
    def is_empty(self) -> bool:
        """Whether no task waits or runs."""
        return not (self.waiting or any(self.held.values()))

    def assign(self, worker_ids: Iterable[int]) -> Iterator[tuple[int, T]]:
        """Yield workers with their next tasks. Each is to be confirmed with `hold`, or dropped."""
        queues = [(at, self.held.setdefault(at, deque())) for at in worker_ids]
        limit = 1
        if self._mean_s < MAX_QUEUED_BEHIND_S:
            limit += min(1 + int(BACKLOG_S / self._mean_s), MAX_BACKLOG)
        while self.waiting and queues:
            worker_id, queue = min(queues, key=lambda pair: len(pair[1]))
            # The last tasks go only to idle workers, as any of the running ones may be a long one.
            if len(queue) >= limit or (queue and len(self.waiting) <= len(queues)):
                return
            yield worker_id, self.waiting.popleft()

    def hold(self, worker_id: int, task: T) -> None:
        """Note that a task has been sent to a worker."""
        self.held[worker_id].append(task)

    def running_on(self, worker_id: int) -> T | None:
        """Return the task that a worker is running."""
        queue = self.held.get(worker_id)
        return queue[0] if queue else None

    def on_finished(self, worker_id: int, seconds: float) -> None:
        """Note that a worker's first task has ended."""
        self.held[worker_id].popleft()
        self._mean_s += SMOOTHING * (max(seconds, 1e-6) - self._mean_s)

    def on_lost(self, worker_id: int) -> T | None:
        """Put a worker's queued tasks first in line, and return the one that it was running."""
        queue = self.held.pop(worker_id, deque())
        running = queue.popleft() if queue else None
        self.waiting.extendleft(reversed(queue))
        return running
