from collections.abc import Callable, Hashable, Sequence

from joulepace.pool.scheduling.techniques.base import Timing

# The label of the calling process, among the labels of the workers.
CALLER_LABEL: str

class FinishedChunks:
    """The chunks of a call. They are listed only on demand, since that takes time."""

    # The time in the body, summed over the workers.
    computing_s: float

    @property
    def timings(self) -> list[Timing]: ...
    def spans(self) -> list[tuple[int, float, float, int]]:
        """Return each chunk's rank, when its result came, its seconds in the body and its size."""

    def count(self) -> int: ...
    def imbalance(self) -> float:
        """Return 1 - mean / latest, over the times at which the workers finished."""

class CallRecord:
    """What one call of a loop did, and how long it took. It is read-only."""

    technique: str
    n: int
    # The label of the worker at each rank, also where the call left the workers unused.
    labels: Sequence[Hashable]
    # The first is what says something about the technique. The second adds checks and compiling.
    seconds: float
    spent_s: float
    chunks: int
    imbalance: float
    # Whether the selector was only trying the technique.
    is_trial: bool
    # This is None for a call that ran in the caller alone. It is valid until the next call.
    finished_chunks: FinishedChunks | None

    def __init__(
        self,
        technique: str,
        n: int,
        labels: Sequence[Hashable],
        seconds: float,
        chunks: int = 1,
        finished_chunks: FinishedChunks | None = None,
        imbalance: float = 0,
    ) -> None: ...
    def busy_s(self) -> dict[Hashable, float]:
        """Return the time that each worker spent in the body, by its label."""

class LoopObserver:
    """Is told when each call of a loop begins and ends. By default it ignores that.

    The methods run in the calling thread, under the pool's lock, and their time adds to the call's.
    """

    def on_call_began(self, now_s: float) -> None:
        """Note that a call begins. `on_call_ended` or `on_call_failed` will follow."""

    def on_call_ended(self, call: CallRecord) -> None:
        """Note that a call has returned its rows."""

    def on_call_failed(self) -> None:
        """Note that a call has ended with an exception."""

class CallCounter(LoopObserver):
    """Keeps the totals of a loop's calls, and passes a thinning sample of the calls on."""

    calls: int
    chunks: int
    iterations: int
    seconds: float
    # The cost of a call is its workers times its seconds.
    cost_s: float
    imbalance_sum: float
    last_technique: str | None
    # How many calls have used the last technique, in all.
    last_technique_calls: int

    def __init__(self, on_sample: Callable[[CallRecord], int]) -> None:
        """Give `on_sample` the 1st, 2nd, 4th, 8th, ... call with each technique, as it ends.

        It returns the number of one more call that it wants.
        """

    def calls_by_technique(self) -> dict[str, int]:
        """Return how many calls have used each technique."""

class CallTimer(LoopObserver):
    """Measures for how long a loop's calls have run, so that it can be charged for energy."""

    def active_s(self, now_s: float) -> float:
        """Return the time of all calls, with the one under way. Any thread may ask."""
