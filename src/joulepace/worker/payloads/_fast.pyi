from collections.abc import Iterable, Mapping
from typing import Any

from joulepace.worker.payloads.frames import Frames

class Packer:
    # Of the constants among the last values.
    @property
    def keys(self) -> list[int]: ...
    def __init__(self, keys_by_id: dict[int, int] | None = None) -> None:
        """The objects with these ids are constants, and only their keys are written."""

    def pack(self, values: Iterable[Any]) -> list[Any] | None:
        """None if a value does not fit this form."""

def unpack(frames: Frames, constants: Mapping[int, object] | None = None) -> list[Any]:
    """The arrays are views of the frames."""
