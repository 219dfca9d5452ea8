"""The link over which a pool gets its nodes' power readings, and sets their frequencies."""

import abc
from typing import Protocol

from joulepace.wire.codec import Message


class NodeListener(Protocol):
    """The pool's side of a link. A thread of the link may call these methods at any time."""

    def on_message(self, message: Message) -> None:
        """Take a list of nodes, or their readings."""

    def freqs_khz(self) -> dict[str, tuple[int, ...]]:
        """Return the frequency that is wanted for each kind of core, by node."""

    def on_no_readings(self, reason: str) -> None:
        """Note that there will be no nodes and no readings."""


class NodeLink(abc.ABC):
    """Connects a pool to the sensors and the clocks of the nodes that its workers run on."""

    @abc.abstractmethod
    def start(self, listener: NodeListener) -> None:
        """Begin to pass readings to the listener, and its frequencies to the nodes."""

    def wake(self) -> None:  # noqa: B027
        """Ask the listener for its frequencies soon, because they have changed."""

    def close(self) -> None:  # noqa: B027
        """Give the nodes their own settings back, and stop."""


class NoReadings(NodeLink):
    """The link of a pool whose energy cannot be known."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def start(self, listener: NodeListener) -> None:
        listener.on_no_readings(self._reason)
