"""A payload is a list of frames, and a large array is a frame of its own."""

from collections.abc import Iterator, Sequence
from typing import Any

# Anything with the buffer protocol, in items of one byte.
Frames = Sequence[Any]

# Below this, a copy costs less than a frame.
OWN_FRAME_BYTES = 1 << 16


def slices(frames: Frames, most_bytes: int) -> Iterator[memoryview]:
    """Views that cover the frames in order."""
    for frame in frames:
        view = memoryview(frame)
        for start in range(0, len(view), most_bytes):
            yield view[start : start + most_bytes]
