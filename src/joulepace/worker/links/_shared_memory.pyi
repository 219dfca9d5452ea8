from collections.abc import Iterable
from typing import Any

MEMORY_BYTES: int
MOST_BYTES: int

class Rings:
    def __init__(self, descriptor: int, is_first: bool) -> None:
        """One process is the first, and the other is not. The descriptor can then be closed."""

    def put(self, frames: list[Any]) -> bool:
        """False if there is no room now."""

    def reader_sleeps(self) -> bool:
        """True once for each sleep. The reader must then be woken."""

    def take(self) -> list[Any] | None:
        """Copies: the first frame as bytes, and the others writable."""

class Inboxes:
    """The incoming rings of some links, watched together."""

    def __init__(self, rings: Iterable[Rings]) -> None: ...
    def with_mail(self, spin_s: float) -> list[int]:
        """The places of those that have a record, waiting this long for the first."""

    def doze(self, asleep: bool) -> bool:
        """Tell the writers whether to wake us. Returns whether it is safe to sleep."""
