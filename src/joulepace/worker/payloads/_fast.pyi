from collections.abc import Iterable, Mapping
from typing import Any

from joulepace.worker.protocol.frames import Frames

class FastPacker:
    """Packs values in the fast encoding, and reuses its buffer from one call to the next."""

    # The keys of the constants among the values that were packed last.
    constant_keys: list[int]

    def __init__(self, keys_by_id: dict[int, int] | None = None) -> None:
        """Treat the objects with these ids as constants, of which only the key is written."""

    def pack(self, values: Iterable[Any]) -> list[Any] | None:
        """Return the frames of the values, or None if this encoding cannot hold one of them."""

def unpack(frames: Frames, constants: Mapping[int, object] | None = None) -> list[Any]:
    """Return the values that were packed. Their arrays are views of the frames."""
