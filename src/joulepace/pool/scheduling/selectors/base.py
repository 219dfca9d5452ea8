"""Defines the interface of a selector, and the record from which a selector learns."""

import abc
import math
from collections.abc import Mapping
from typing import NamedTuple

from joulepace.common.public import public
from joulepace.pool.scheduling.selectors.trial_window import TrialWindow
from joulepace.pool.scheduling.techniques.base import Technique

# A selector chooses this name to run a call in the caller alone.
SERIAL = "serial"


@public
class Run(NamedTuple):
    """A `Run` tells `Selector.learn` how the selector's last choice has performed.

    A selector of your own gets one after every call of its loop. The built-in `auto` keeps a choice
    for a trial window of several quick calls, and gets one for the whole window.

    Attributes:
        technique: The name that was chosen, or the class name of the `Technique` that was chosen.
        n: The number of iterations in the call.
        workers: The number of workers that the call could use, with a caller that computes. A
            serial call has the same number, although it leaves them unused.
        seconds: The wall-clock time of the call. For several calls, it is that of a median one.
        computing_s: The time spent inside the body, summed over the workers.
        chunks: The number of chunks into which the call was cut.
        spent_s: The wall-clock time of all the calls that this record covers.
        imbalance: 1 - (mean finishing time of the workers) / (the latest). It is 0 if all finished
            together, and nears 1 if one worker held up many.
        handling_s: The time that the dispatcher itself took for each chunk.
        calls: The number of calls that this record covers. If there are several, then `n`,
            `computing_s`, `chunks`, `imbalance` and `handling_s` are those of the last.
    """

    technique: str
    n: int
    workers: int
    seconds: float
    computing_s: float
    chunks: int = 1
    spent_s: float = 0.0
    imbalance: float = 0.0
    handling_s: float = 0.0
    calls: int = 1


@public
class Selector(abc.ABC):
    """A selector chooses the technique for each call of one loop, and may learn from the results.

    To write one, subclass this and pass an instance as `schedule` to `Pool.loop`. Give each loop an
    instance of its own. The pool calls `choose` before a call of the loop, and `learn` after it.
    It calls neither if there are no workers to choose for, as in a pool that runs serially.

        class Cautious(joulepace.Selector):
            choice = "static"

            def choose(self):
                return self.choice

            def learn(self, run):
                if run.imbalance > 0.1:
                    self.choice = "fac2"
    """

    @abc.abstractmethod
    def choose(self) -> str | Technique:
        """Return the technique for the next call.

        It may be a `Technique`, the name of one with any parameters, or "serial" to run the call in
        the caller alone. A loop with `isolate` or a timeout refuses "serial" with an `InputError`.
        The choice stands until a call has finished, or until the pool's workers change.
        """

    def learn(self, run: Run) -> None:  # noqa: B027
        """Learn from a call that has finished. A call that raises an exception is not reported."""


class Learner(Selector):
    """A learner is a built-in selector whose knowledge can be saved in a profile.

    Each serves one class of loop size and worker count, since the best technique depends on both.
    """

    def trial_window(self) -> TrialWindow:
        """Return the window of calls for which the last choice stands."""
        return TrialWindow()

    def is_trying(self) -> bool:
        """Tell whether the last choice is a rare trial, which says little about a usual call."""
        return False

    def on_new_speeds(self) -> None:
        """Note that the workers' speeds have changed, so that earlier times are not comparable.

        The present trial window is dropped, and `choose` is called again.
        """

    @abc.abstractmethod
    def profile_values(self) -> dict[str, float]:
        """Return what has been learned, as values that can be averaged with other sizes' values."""

    @abc.abstractmethod
    def recall(self, values: Mapping[str, float], is_borrowed: bool) -> None:
        """Start from a profile's values, before the first choice. Keys may be missing or unknown.

        The values are borrowed if they were learned at other sizes or worker counts.
        """


class FixedSelector(Selector):
    """Always chooses the same technique, so that a fixed schedule needs no code of its own."""

    def __init__(self, technique: str | Technique) -> None:
        self._technique = technique

    def choose(self) -> str | Technique:
        return self._technique

    def trial_window(self) -> TrialWindow:
        """Return a window that never ends, since there is nothing to learn."""
        return TrialWindow(max_calls=math.inf)
