"""Divides a trial into blocks, and tosses a coin for each. It does no I/O."""

from dataclasses import dataclass
from random import Random
from typing import Annotated, Literal, NamedTuple

from joulepace.common.schema import between

# An arm is one side of a comparison: the service's policy, or the boards' own governor.
Arm = Literal["policy", "baseline"]
# A block's first interval is never counted, so it needs another.
MIN_BLOCK_INTERVALS = 2


@dataclass(frozen=True)
class TrialSettings:
    """These are the settings in `[service.trial]`, which docs/configuration.md describes."""

    block_s: Annotated[float, between(0.1, 604_800)] = 600.0
    baseline_share: Annotated[float, between(0.01, 0.99)] = 0.5


class Assignment(NamedTuple):
    """An assignment says which arm some time belongs to, and in a trial which block."""

    arm: Arm
    block: int | None = None


class Trial:
    """A trial gives each block of time to one arm, by a coin that knows nothing of the load."""

    def __init__(
        self, settings: TrialSettings, interval_s: float, rng: Random, last_block: int
    ) -> None:
        """Toss for the block after `last_block`. Its time starts with its first interval."""
        self._settings = settings
        self._interval_s = interval_s
        self._rng = rng
        self._started_s: float | None = None
        self.assignment = self._toss(last_block + 1)

    def on_interval(self, duration_s: float, now_s: float) -> None:
        """Start the next block if this interval's end is the nearest to the present block's."""
        if self._started_s is None:
            self._started_s = now_s - duration_s
        if now_s - self._started_s >= self._settings.block_s - self._interval_s / 2:
            self._started_s = None
            self.assignment = self._toss((self.assignment.block or 0) + 1)

    def _toss(self, block: int) -> Assignment:
        is_baseline = self._rng.random() < self._settings.baseline_share
        return Assignment("baseline" if is_baseline else "policy", block)
