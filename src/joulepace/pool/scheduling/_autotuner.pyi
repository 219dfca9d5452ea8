from collections.abc import Callable, Hashable, Sequence
from random import Random

from joulepace.learning.profiles import LoopProfile
from joulepace.pool.scheduling._dispatcher import Dispatcher
from joulepace.pool.scheduling._observer import CallRecord, FinishedChunks
from joulepace.pool.scheduling.chunk_limits import ChunkLimits
from joulepace.pool.scheduling.techniques import AnyTechnique

class Autotuner:
    """Connects one loop to its selector and its techniques, through all of its calls."""

    limits: ChunkLimits
    may_use_caller: bool
    schedule_name: str
    # Whether the schedule is one of our learning selectors, whose profiles are worth saving.
    learns: bool
    # These describe the last choice: its name, and whether the selector is only trying it.
    technique_name: str | None
    is_trial: bool

    def __init__(
        self,
        schedule: object,
        limits: ChunkLimits,
        may_use_caller: bool,
        rng: Random,
        *,
        is_map: bool = False,
        has_deadline: bool = False,
        uses_threads: bool = False,
        load_profiles: Callable[[], Sequence[LoopProfile]] = ...,
    ) -> None:
        """Take `schedule` as `Pool.loop` does. `load_profiles` is called only if it learns.

        The items of a map often write files, so none is copied. And its next call may have far
        costlier items than its last, so it is never run serially.
        """

    @property
    def iteration_s(self) -> float:
        """The mean time of an iteration in the last call on workers, or 0 before the first."""

    def for_nodes(self) -> Autotuner | None:
        """Return an autotuner for the same loop on whole nodes, if its schedule allows that."""

    def profiles(self) -> list[LoopProfile]:
        """Return what this loop's selectors have learned, without what they were given."""

    def choose(self, n: int, labels: Sequence[Hashable]) -> AnyTechnique | None:
        """Return the technique for a call on the workers with these labels, or None for serial."""

    def dispatcher(
        self, technique: AnyTechnique, workers: Sequence[int], now_s: float
    ) -> Dispatcher:
        """Make the dispatcher for the call that `choose` was last asked about."""

    def on_parallel(self, chunks: FinishedChunks, seconds: float, away_s: float) -> CallRecord:
        """Learn from a call on workers. For `away_s` of it, the caller waited or computed."""

    def on_serial(self, n: int, seconds: float, chunks: int, was_chosen: bool = True) -> CallRecord:
        """Learn from a call in the caller alone, if the selector chose that over workers."""

    def rescale(self, ratio_of: Callable[[Hashable], float]) -> None:
        """Take into account that each worker's speed has been multiplied by `ratio_of(label)`."""
