"""Keeps a run's latest state and its trajectories."""

from typing import Annotated

import numpy as np

from joulepace.common.schema import whole
from joulepace.qtm.packets import Field
from joulepace.qtm.space import ParticleState, require_memory

TrajectoryEvery = Annotated[int, whole(1, 1_000_000_000)]


class RunHistory:
    """A history holds a run's latest state, the one before it, and its trajectories' frames.

    A frame holds all positions at one step. One is kept at step 0 and at every multiple of
    `every`, unless that is None. `steps` is the length of the whole run.
    """

    def __init__(self, state: ParticleState, every: int | None, steps: int) -> None:
        self._every = every
        self.state = state
        self._previous = state
        self._frames = _allocate_frames(self.frame_count(steps), state.x)
        self.add(state)

    def add(self, state: ParticleState) -> None:
        """Record the state after a step."""
        # The frame comes first, so that an interrupt cannot leave a state without its frames.
        if self._every and state.steps % self._every == 0:
            self._frames[state.steps // self._every] = state.x
        self._previous, self.state = self.state, state

    def restore(self, state: ParticleState, frames: Field) -> None:
        """Continue from a checkpoint's state and frames."""
        self._frames[: len(frames)] = frames
        self.state = self._previous = state

    def undo_step(self) -> None:
        """Forget the latest step. Only one step can be undone."""
        self.state = self._previous

    def frame_count(self, steps: int) -> int:
        """Return how many frames have been kept after `steps` steps."""
        return steps // self._every + 1 if self._every else 0

    @property
    def frames(self) -> Field:
        return self._frames[: self.frame_count(self.state.steps)]

    def trajectories(self, dt: float) -> tuple[Field, Field] | tuple[None, None]:
        """Return the frames and their times, ending at the latest state whatever its step."""
        if not self._every:
            return None, None
        last = self.state.steps
        times = np.append(np.arange(0, last, self._every), last) * dt
        return np.concatenate((self._frames[: len(times) - 1], self.state.x[None])), times


def _allocate_frames(count: int, x: Field) -> Field:
    # Twice the frames' memory is needed, since the result holds a copy.
    require_memory("the trajectories", 2 * count * x.nbytes, "save them less often")
    return np.empty((count, *x.shape))
