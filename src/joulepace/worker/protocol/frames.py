"""A payload is a list of frames, and a large array is a frame of its own."""

from collections.abc import Iterator, Sequence
from typing import Any

# A frame is any object with the buffer protocol whose items are single bytes.
Frames = Sequence[Any]

# Below this, a copy costs less than a frame.
OWN_FRAME_BYTES = 1 << 16
# From this size on, a worker stores an array, so that it is sent again only when it has changed.
STORED_ARRAY_BYTES = 1 << 20


def slices(frames: Frames, max_bytes: int) -> Iterator[memoryview]:
    """Yield views of at most `max_bytes` that cover the frames in order."""
    for frame in frames:
        view = memoryview(frame)
        for start in range(0, len(view), max_bytes):
            yield view[start : start + max_bytes]
