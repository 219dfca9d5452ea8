"""What a run remembers as it goes: its latest state, and its trajectories."""

from typing import Annotated

import numpy as np

from joulepace.common.schema import whole
from joulepace.qtm.memory import require_memory
from joulepace.qtm.packets import Field
from joulepace.qtm.propagator import State

TrajectoryEvery = Annotated[int, whole(1, 1_000_000_000)]


class History:
    """Positions are kept at step 0 and at every multiple of `every`, unless that is None."""

    def __init__(self, state: State, every: int | None, steps: int) -> None:
        self.every = every
        self.state = self._previous = state
        self._frames = _room(steps // every + 1 if every else 0, state.x)
        self.add(state)

    def add(self, state: State) -> None:
        # The frame comes first, so that an interrupt cannot leave a state without its frames.
        if self.every and state.steps % self.every == 0:
            self._frames[state.steps // self.every] = state.x
        self._previous, self.state = self.state, state

    def restore(self, state: State, frames: Field) -> None:
        self._frames[: len(frames)] = frames
        self.state = self._previous = state

    def take_back(self) -> None:
        """Forget the latest step. Only one can be taken back."""
        self.state = self._previous

    @property
    def frames(self) -> Field:
        return self._frames[: self.state.steps // self.every + 1 if self.every else 0]

    def trajectories(self, dt: float) -> tuple[Field, Field] | tuple[None, None]:
        """Positions and their times. They end at the latest state, whatever its step."""
        if not self.every:
            return None, None
        last = self.state.steps
        times = np.append(np.arange(0, last, self.every), last) * dt
        return np.concatenate((self._frames[: len(times) - 1], self.state.x[None])), times


def _room(frames: int, x: Field) -> Field:
    # The result holds a copy.
    require_memory("the trajectories", 2 * frames * x.nbytes, "save them less often")
    return np.empty((frames, *x.shape))
