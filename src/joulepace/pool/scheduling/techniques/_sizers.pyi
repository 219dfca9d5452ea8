from collections.abc import Sequence

from joulepace.pool.scheduling.techniques.base import TimeStatistics, Timing, Turn

class Sizer:
    """A compiled technique, which needs no interpreter. Its members are those of a `Technique`."""

    pieces: int
    tiled: bool
    # If this is false, `record` does nothing.
    uses_timings: bool

    def start(self, workers: int) -> None:
        """Prepare for a call on so many workers. All ranks that follow must be below that."""

    def size(self, turn: Turn) -> int: ...
    def record(self, timing: Timing) -> None: ...

class Static(Sizer):
    """Static scheduling gives each worker one chunk, as equal in size as can be."""

class Ss(Sizer):
    """Self-scheduling gives every chunk the minimum size."""

class Gss(Sizer):
    """Guided self-scheduling (Polychronopoulos and Kuck) divides what remains by the workers."""

class Mfsc(Sizer):
    """Modified fixed-size chunking uses the one size that makes about as many chunks as FAC2."""

class Tss(Sizer):
    """Trapezoid self-scheduling (Tzen and Ni) shrinks each chunk by the same decrement."""

class Tfss(Sizer):
    """Trapezoid factoring gives each chunk of a batch the mean size that TSS would give them."""

class Fac2(Sizer):
    """Factoring by halves shares half of what remains equally among the chunks of a batch."""

class Fractiling(Sizer):
    """Fractiling gives a worker half of what is left of its tile, and then of the fullest other."""

class Statistical(Sizer):
    """Sizes chunks from `TimeStatistics`, which are given or else measured in its last call.

    While it has none, as in its first call, all chunks have the probe size.
    """

    time_statistics: TimeStatistics | None

    def __init__(self, given: TimeStatistics | None = None) -> None: ...

class Fsc(Statistical):
    """Fixed-size chunking (Kruskal and Weiss) weighs overhead against imbalance in one size."""

class Fac(Statistical):
    """Factoring (Hummel, Schonberg and Flynn) hands out shrinking batches of equal chunks."""

class Tap(Statistical):
    """Tapering (Lucco) shortens each chunk of GSS by `alpha` standard deviations of its time."""

    def __init__(self, given: TimeStatistics | None = None, alpha: float = 1) -> None: ...

class Awf(Sizer):
    """Adaptive weighted factoring takes the speeds from all earlier calls, the later ones most."""

    def rescale(self, ratios: Sequence[float]) -> None:
        """Multiply the speed of the worker at each rank by its ratio, between two calls."""

class Wf(Awf):
    """Weighted factoring uses speeds that are given, or else measured once and then kept."""

    def __init__(self, speeds: Sequence[float] | None = None) -> None: ...

class AwfInCall(Sizer):
    """AWF-B to AWF-E take the speeds from the chunks of the present call.

    They do that for each batch or at every request, and with or without each chunk's overhead.
    """

    def __init__(self, is_batched: bool, counts_overhead: bool) -> None: ...

class Af(Sizer):
    """Adaptive factoring sizes chunks by the mean and variance of each worker's iteration times.

    Until every worker has finished a chunk of the present call, all chunks have the probe size.
    Modified adaptive factoring also counts each chunk's overhead in its iterations' times.
    """

    def __init__(self, counts_overhead: bool = False) -> None: ...
