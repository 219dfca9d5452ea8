from collections.abc import Iterable, Sequence

from joulepace.pool.history import Span
from joulepace.pool.scheduling.cutter import Chunk, Chunker
from joulepace.pool.scheduling.techniques.base import Timing

# The id of the process that dispatches, where it also computes.
CALLER: int

class CostEstimate:
    """What one call of a loop passes on to the next."""

    iteration_s: float
    round_trip_s: float
    # Chunks have taken this long and still beaten their copies. Infinite: make no copies.
    patience_s: float

    def __init__(
        self, iteration_s: float = 0, round_trip_s: float = 0, patience_s: float = 0
    ) -> None: ...

class Dispatcher:
    """Each worker has an id that is never used again, and a seat, by which a technique knows it."""

    cutter: Chunker
    timings: list[Timing]
    # Iterations, and the time that they took in the body.
    finished: int
    computing_s: float
    done: bool
    busiest_s: float
    # A chunk is overdue, and only the caller is free.
    wants_spare: bool

    def __init__(
        self, cutter: Chunker, workers: Iterable[int], outlook: CostEstimate, now_s: float
    ) -> None: ...
    def imbalance(self) -> float:
        """1 - mean / latest, over the times at which the workers finished."""

    def spans(self) -> list[Span]:
        """The chunks that counted, in the order of their results."""

    def running(self) -> dict[int, Chunk]:
        """By worker. Once the call is done, these are copies that came second."""

    def running_on(self, worker: int) -> Chunk | None: ...
    def assign(self, now_s: float) -> list[tuple[int, Chunk]]:
        """Answer the requests that can be answered. Call it after events, and as time passes."""

    def on_request(self, worker: int) -> None:
        """The worker has started the last piece of a chunk that asks early."""

    def on_result(self, worker: int, times_s: Sequence[float], now_s: float) -> bool:
        """Whether the worker's running chunk counts. It does not if a copy has come first."""

    def on_failure(self, worker: int) -> None:
        """The body has raised. That ends the call, and this worker's chunk."""

    def on_joined(self, worker: int) -> None:
        """It takes the seat of one that has left, or else shares one."""

    def on_lost(self, worker: int) -> None:
        """Nothing more will come from it, for whatever reason."""

    def on_died(self, worker: int, how: str) -> None:
        """Its process has ended unasked. That may become known after its loss."""
