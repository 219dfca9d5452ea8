from collections.abc import Iterable, Sequence
from typing import Any

from joulepace.common.errors import WorkerError
from joulepace.pool.scheduling._chunker import Chunk, Chunker
from joulepace.pool.scheduling._observer import FinishedChunks

# The worker id of the process that dispatches, where it also computes.
CALLER: int

class DeadlyChunkError(WorkerError):
    """A chunk has ended every worker that ran it."""

    # For a map, this has the rows of each piece of the chunks that did finish, by their start.
    finished: dict[int, list[Any]]

class CostEstimate:
    """What the dispatcher of one call has measured, kept for the dispatcher of the next."""

    iteration_s: float
    round_trip_s: float
    # No chunk is copied sooner than this, since chunks have taken that long and still come first.
    # If it is infinite, no chunk is ever copied.
    patience_s: float

    def __init__(
        self, iteration_s: float = 0, round_trip_s: float = 0, patience_s: float = 0
    ) -> None: ...

class Dispatcher(FinishedChunks):
    """Decides which worker runs which chunk of one call, and recovers from lost workers.

    Each worker has an id, which is never used again, and a rank from 0 up, by which the technique
    knows it. The head of `_dispatcher.pyx` has the states of workers and of chunks.
    """

    chunker: Chunker
    # The iterations that are finished.
    finished: int
    done: bool
    # Whether a chunk is overdue while only the caller is free, so that another worker would help.
    wants_spare: bool

    def __init__(
        self, chunker: Chunker, workers: Iterable[int], estimate: CostEstimate, now_s: float
    ) -> None: ...
    def max_computing_s(self) -> float:
        """Return the longest time that any one worker has spent in the body."""

    def running(self) -> dict[int, Chunk]:
        """Return each busy worker's chunk. Once the call is done, these are needless copies."""

    def running_on(self, worker: int) -> Chunk | None: ...
    def assign(self, now_s: float) -> list[tuple[int, Chunk]]:
        """Give chunks to the workers that wait. Call it after events, and as time passes."""

    def forbid_copies(self, even_if_lost: bool) -> None:
        """Copy no overdue chunk. With `even_if_lost`, the loss of a busy worker is an error."""

    def serve_nodes(self) -> None:
        """Take the workers to be nodes, which ask for their next chunks by themselves."""

    def count_in_blocks(self, block_size: int, n: int) -> None:
        """Note that each iteration stands for a block of the user's `n` iterations."""

    def describe(self, chunk: Chunk) -> str:
        """Return a chunk's range in the user's iterations, for a message."""

    def on_request(self, worker: int) -> None:
        """Note that a worker has started the last piece of a chunk that asks early."""

    def on_result(self, worker: int, times_s: Sequence[float], now_s: float) -> bool:
        """Finish a worker's running chunk. Return False if a copy of it had come first."""

    def on_failure(self, worker: int) -> None:
        """Drop a worker's running chunk, in which the body has raised an exception."""

    def on_joined(self, worker: int) -> None:
        """Add a worker. It takes the rank of one that has left, or else shares a rank."""

    def on_lost(self, worker: int, is_clean: bool = False) -> None:
        """Remove a worker from which nothing more will come, and reassign its chunks.

        One that `is_clean` has begun none of them, so they may run elsewhere whatever they write.
        """

    def on_died(self, worker: int, how: str) -> None:
        """Count the death of a worker's process against its chunk. It may be lost already."""
