"""What a selector is asked, and what it is told."""

import abc
import math
from collections.abc import Mapping
from typing import NamedTuple

from joulepace.common.public import public
from joulepace.pool.scheduling.selectors.trial_window import TrialWindow
from joulepace.pool.scheduling.techniques.base import Technique

# The choice to run in the caller alone.
SERIAL = "serial"


@public
class Run(NamedTuple):
    """One finished call of a loop, or a typical one of a stint."""

    technique: str
    n: int
    workers: int
    seconds: float
    # Inside the body, summed over the workers.
    computing_s: float
    chunks: int = 1
    # In all calls of the stint.
    spent_s: float = 0.0
    imbalance: float = 0.0
    # The dispatcher's own time, for each chunk.
    handling_s: float = 0.0
    # In the stint.
    calls: int = 1


@public
class Selector(abc.ABC):
    """Chooses the technique for each call of one loop."""

    @abc.abstractmethod
    def choose(self) -> str | Technique:
        """A technique or its name. It stands until a call has finished, and `learn` is told."""

    def learn(self, run: Run) -> None:  # noqa: B027
        """The chosen technique has run."""


class Learner(Selector):
    """One of ours. It serves one size of a loop on one number of workers."""

    def trial_window(self) -> TrialWindow:
        """How long its last choice is to stand."""
        return TrialWindow()

    def is_trying(self) -> bool:
        """Whether its last choice is a rare trial, and so says little about the usual call."""
        return False

    def on_new_speeds(self) -> None:
        """The times so far cannot be compared with those to come. It is asked to choose anew."""

    @abc.abstractmethod
    def memory(self) -> dict[str, float]:
        """What it knows, in figures that can be averaged with those for other sizes."""

    @abc.abstractmethod
    def recall(self, memory: Mapping[str, float], is_borrowed: bool) -> None:
        """Before its first choice. Keys may be missing or unknown."""


class FixedSelector(Selector):
    def __init__(self, technique: str | Technique) -> None:
        self._technique = technique

    def choose(self) -> str | Technique:
        return self._technique

    def trial_window(self) -> TrialWindow:
        return TrialWindow(math.inf)
