"""The record of one finished call, which a loop's observers are given."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

from joulepace.pool.scheduling.techniques.base import Timing

# A finished chunk is its worker's rank, when its result came, its seconds in the body and its size.
Span = tuple[int, float, float, int]
# The label of the calling process, among the labels of the workers.
CALLER_LABEL = "caller"


class FinishedChunks(Protocol):
    """The chunks of a call. They are listed only on demand, since that takes time."""

    timings: list[Timing]

    def spans(self) -> list[Span]: ...


@dataclass(slots=True)
class CallRecord:
    """What one call of a loop did, and how long it took."""

    technique: str
    n: int
    # The label of the worker at each rank, also where the call left the workers unused.
    labels: Sequence[Hashable]
    seconds: float
    chunks: int
    imbalance: float
    # Whether the selector was only trying the technique.
    is_trial: bool
    # This is None for a call that ran in the caller alone.
    finished_chunks: FinishedChunks | None

    def busy_s(self) -> dict[Hashable, float]:
        """Return the time that each worker spent in the body, by its label."""
        if self.finished_chunks is None:
            return {CALLER_LABEL: self.seconds}
        busy_s = dict.fromkeys(self.labels, 0.0)
        for timing in self.finished_chunks.timings:
            busy_s[self.labels[timing.worker]] += timing.computing_s
        return busy_s
