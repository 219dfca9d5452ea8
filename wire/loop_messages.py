"""The chunk protocol between a dispatcher and its workers (Dhandayuthapani 2004, Table 3.1).

A dispatcher sends code, so this protocol only runs between a user's own processes, or under keys.
"""

import sys
from dataclasses import dataclass

from joulepace.wire.chunk_messages import Request, Result, Work
from joulepace.wire.codec import Message
from joulepace.wire.keys import Identity
from joulepace.wire.schema import Name, Text

# Compiled code can travel between Pythons that agree in this.
PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"


@dataclass(frozen=True)
class Ready(Message):
    """A worker's greeting and first request. After that, each `Result` is also a request."""

    kind = "ready"
    node: Text = ""
    slot: int = 0
    # Names this process to its agent.
    token: Name = "none"
    python: Text = PYTHON
    # From its agent's offer.
    seal: bytes = b""


@dataclass(frozen=True)
class MockSeat:
    """A worker's core on a mock board."""

    # The board's registers, which the worker's user may not be allowed to open itself.
    descriptor: int
    cluster: int
    freqs_khz: tuple[int, ...]
    top_speed: float


@dataclass(frozen=True)
class Invitation(Message):
    """Given to an agent's new worker on its standard input."""

    kind = "invitation"
    endpoint: str
    identity: Identity
    greeting: Ready
    mock: MockSeat | None = None


@dataclass(frozen=True)
class Failure(Message):
    """The payload describes an exception."""

    kind = "failure"


@dataclass(frozen=True)
class Surroundings(Message):
    """The payload holds the caller's folder, paths and handling of float errors."""

    kind = "surroundings"


@dataclass(frozen=True)
class Items(Message):
    """For `Pool.map`: the payload holds the items of the next `Work`."""

    kind = "items"


@dataclass(frozen=True)
class Keep(Message):
    """The payload holds a constant."""

    kind = "keep"
    key: int


@dataclass(frozen=True)
class Forget(Message):
    kind = "forget"
    key: int


@dataclass(frozen=True)
class Sources(Message):
    """The payload holds the text of the user's own modules, for a machine that lacks them."""

    kind = "sources"


@dataclass(frozen=True)
class Settings(Message):
    """The payload holds variables of those modules, as the caller has them."""

    kind = "settings"


@dataclass(frozen=True)
class Ping(Message):
    """Needs no answer. It can only be sent while the connection stands."""

    kind = "ping"


@dataclass(frozen=True)
class Reset(Message):
    """Forget everything, and send `Ready` again."""

    kind = "reset"


@dataclass(frozen=True)
class End(Message):
    """The call is over, so its arguments can go."""

    kind = "end"
    # The pool is closing.
    final: bool = False


LoopMessage = Message | Work | Result | Request

# Beside those of `chunk_messages`.
FROM_WORKER = (Ready, Failure)
TO_WORKER = (Surroundings, Items, Keep, Forget, Sources, Settings, Ping, Reset, End)
