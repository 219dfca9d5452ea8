import socket as socket_module
from collections.abc import Collection, Iterable
from typing import Any

from joulepace.wire.codec import Message
from joulepace.worker.protocol._packets import LoopMessage, Payload, Received
from joulepace.worker.protocol.frames import Frames

# The size of the file that holds both rings, and of the largest record that is sure to fit one.
MEMORY_BYTES: int
MAX_RECORD_BYTES: int
SPIN_S: float

class RingPair:
    """Two queues in a file that two processes have mapped, one for each direction."""

    def __init__(self, descriptor: int, is_creator: bool) -> None:
        """Map the file, after which it may be closed. One of the two processes is the creator."""

    def put(self, frames: list[Any]) -> bool:
        """Append a record, or return False if there is no room now."""

    def take(self) -> list[Any] | None:
        """Remove the oldest record, if any. Its first frame is bytes, and the others writable."""

class Channel:
    """One end of the link. Sending never waits: what finds no room stays in a backlog."""

    socket: socket_module.socket
    has_backlog: bool

    @staticmethod
    def create(accepted: Collection[type[Message]]) -> tuple[Channel, socket_module.socket]:
        """Make a new link, and return one end with the socket from which the peer is to `join`."""

    @staticmethod
    def create_on(connection: socket_module.socket, accepted: Collection[type[Message]]) -> Channel:
        """Make a new link, to the peer at the other end of a socket pair."""

    @staticmethod
    def join(connection: socket_module.socket, accepted: Collection[type[Message]]) -> Channel:
        """Open the other end of a link that `create` made."""

    def send(self, message: LoopMessage, payload: Payload) -> bool:
        """Send a message, and return False if a backlog is left for `flush`."""

    def flush(self) -> None:
        """Send as much of the backlog as there is room for."""

    def take(self) -> tuple[LoopMessage, Frames] | None:
        """Return the next message, or None if there is none."""

    def read_socket(self) -> None:
        """Read the socket once it is readable. Raises `EOFError` if the peer has gone."""

    def close(self) -> None: ...

class ChannelPoller:
    """Watches the incoming rings of several channels at once."""

    def __init__(self, channels: Iterable[Channel], senders: Iterable[int]) -> None:
        """Take the number that stands for the other end of each channel."""

    def receive(self, spin_s: float) -> list[Received]:
        """Return all messages, each with its sender's number. Spin up to `spin_s` for the first."""

    def set_sleeping(self, is_sleeping: bool) -> bool:
        """Tell the writers whether to wake us by the socket, and return whether we may sleep."""

class WorkerChannel:
    """A channel with blocking calls, for a worker, which has nothing else to do while it waits."""

    def __init__(self, channel: Channel, spin_s: float) -> None: ...
    def send(self, message: LoopMessage, payload: Payload = ...) -> None: ...
    def receive(self) -> tuple[LoopMessage, Frames]:
        """Wait for the next message. Raises `EOFError` once the pool has gone."""
