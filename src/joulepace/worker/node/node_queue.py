"""The second level of scheduling: it shares a node's chunks among its workers. It does no I/O.

To the pool's dispatcher the node is one worker, which runs one chunk and may have another queued.
Its workers pass from the first to the second without waiting for each other.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")

# A worker takes this share of its part of what is left, as under guided self-scheduling.
SHARE = 0.5
# The relay serves one worker at a time, so a range lasts at least this long for each of them.
MIN_RANGE_S_PER_WORKER = 20e-6
MIN_RANGE_S = 300e-6
# The node asks for its next chunk when each worker has about this many shortest ranges left.
ASKING_RANGES = 3
# The time of an iteration follows each new timing by this share.
SMOOTHING = 0.1


@dataclass
class NodeChunk(Generic[T]):
    """One of the pool's chunks, with the rows that have come for its ranges."""

    start: int
    stop: int
    # The iterations from here on are not yet in a range.
    next_start: int
    unfinished: int
    computing_s: float = 0.0
    rows_by_start: dict[int, T] = field(default_factory=dict)


class NodeQueue(Generic[T]):
    """Cuts chunks into ranges for the workers of one node, during one call."""

    def __init__(
        self, workers: Sequence[int], iteration_s: float, min_size: int, max_size: int
    ) -> None:
        """`iteration_s` is the expected time of one iteration, on one worker."""
        self.width = len(workers)
        self._idle = deque(workers)
        self._iteration_s = iteration_s
        self._min_size = min_size
        self._max_size = max_size
        self._min_range_s = max(MIN_RANGE_S, MIN_RANGE_S_PER_WORKER * self.width)
        self._chunks: deque[NodeChunk[T]] = deque()
        self._unassigned = 0
        self._running: dict[int, tuple[NodeChunk[T], int, int]] = {}
        self._has_asked = False

    def add(self, start: int, stop: int) -> None:
        """Queue a chunk from the pool."""
        self._chunks.append(NodeChunk(start, stop, start, stop - start))
        self._unassigned += stop - start
        self._has_asked = False

    def is_running(self, worker: int) -> bool:
        return worker in self._running

    def running_workers(self) -> list[int]:
        return list(self._running)

    def assign(self) -> list[tuple[int, int, int]]:
        """Give each idle worker a range, and return the workers with their starts and stops."""
        assignments = []
        while self._idle and self._unassigned:
            chunk = next(chunk for chunk in self._chunks if chunk.next_start < chunk.stop)
            worker, start = self._idle.popleft(), chunk.next_start
            stop = chunk.next_start = start + self._size(chunk.stop - start)
            self._unassigned -= stop - start
            self._running[worker] = chunk, start, stop
            assignments.append((worker, start, stop))
        return assignments

    def on_failure(self, worker: int) -> None:
        """Note that a worker has answered without rows, so that its chunk will never finish."""
        del self._running[worker]

    def on_result(self, worker: int, seconds: float, rows: T) -> None:
        """Take the rows of a worker's range."""
        chunk, start, stop = self._running.pop(worker)
        chunk.rows_by_start[start] = rows
        chunk.unfinished -= stop - start
        chunk.computing_s += seconds
        self._iteration_s += SMOOTHING * (seconds / (stop - start) - self._iteration_s)
        self._idle.append(worker)

    def take_finished(self) -> list[NodeChunk[T]]:
        """Remove and return the finished chunks. The pool expects them in their order."""
        finished = []
        while self._chunks and not self._chunks[0].unfinished:
            finished.append(self._chunks.popleft())
            self._has_asked = False
        return finished

    def should_ask(self) -> bool:
        """Tell, once, that it is time to ask for the next chunk. A last result asks by itself."""
        if self._has_asked or len(self._chunks) != 1:
            return False
        left_s = self._unassigned * self._iteration_s / self.width
        self._has_asked = left_s <= ASKING_RANGES * self._min_range_s
        return self._has_asked

    def _size(self, left_in_chunk: int) -> int:
        share = self._unassigned / self.width
        shortest = self._min_range_s / max(self._iteration_s, 1e-12)
        # Of a small chunk every worker still gets a part, however short.
        even = self._chunks[-1].stop - self._chunks[-1].start
        size = max(math.ceil(max(SHARE * share, min(shortest, even / self.width))), self._min_size)
        if left_in_chunk - size < self._min_size:
            size = left_in_chunk
        return min(size, self._max_size)
