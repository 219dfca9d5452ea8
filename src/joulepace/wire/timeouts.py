"""The timeouts of the control protocol. The controller sets them, and tells its peers."""

from dataclasses import dataclass
from typing import Annotated

from joulepace.common.schema import FieldError, between

# A peer must be able to miss a few heartbeats before it is taken for dead.
MIN_HEARTBEATS_IN_SILENCE = 3


@dataclass(frozen=True)
class Timeouts:
    """How often the two ends of a control link speak, and how long they wait for each other."""

    # Each side sends a message at least this often.
    heartbeat_s: Annotated[float, between(0.02, 1)] = 1.0
    # After this much silence, an agent restores its board and the controller calls a node offline.
    silence_s: Annotated[float, between(0.1, 600)] = 6.0

    def __post_init__(self) -> None:
        if self.silence_s < MIN_HEARTBEATS_IN_SILENCE * self.heartbeat_s:
            raise FieldError(
                f"it must be at least {MIN_HEARTBEATS_IN_SILENCE} times heartbeat_s", "silence_s"
            )

    @property
    def longest_pace_s(self) -> float:
        """The most time that a large fleet may leave between two reports."""
        return self.silence_s / 2


DEFAULT_TIMEOUTS = Timeouts()
