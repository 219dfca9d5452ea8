import mmap
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from joulepace.worker.protocol.frames import Frames

class Keywords(dict[str, Any]):
    """Holds the keyword arguments of a call, as the last of its arguments."""

def mapping_of(array: Any) -> mmap.mmap | None:
    """Return the memory map in which an array lies, if it lies in one."""

class FastPacker:
    """Packs values in the fast encoding, and reuses its buffer from one call to the next."""

    # The keys of the constants among the values that were packed last.
    constant_keys: list[int]
    # The stored mappings of the shared arrays among them, if there are any.
    shared: list[Any] | None

    def __init__(
        self,
        keys_by_id: dict[int, int] | None = None,
        find_shared: Callable[[mmap.mmap], Any] | None = None,
    ) -> None:
        """Treat the objects with these ids as constants, of which only the key is written.

        With `find_shared` it packs arguments. An array in a mapping that this function finds then
        goes by reference, and any other that is mapped or large is refused.
        """

    def pack(self, values: Iterable[Any]) -> list[Any] | None:
        """Return the frames of the values, or None if this encoding cannot hold one of them."""

def unpack(frames: Frames, constants: Mapping[int, object] | None = None) -> list[Any]:
    """Return the values that were packed. Their arrays are views of the frames."""
