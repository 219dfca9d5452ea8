"""The chunk protocol between a dispatcher and its workers (Dhandayuthapani 2004, Table 3.1).

A dispatcher sends code, so this protocol only runs between a user's own processes, or under keys.
"""

import sys
from dataclasses import dataclass

from joulepace.common.schema import Name, Text
from joulepace.wire.codec import Message
from joulepace.wire.keys import Identity
from joulepace.worker.chunk_messages import ChunkRequest, ChunkResult, ChunkTask

# Compiled code can travel between Pythons that agree in this.
PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"


@dataclass(frozen=True)
class Ready(Message):
    """A worker's greeting and first request. After that, each `ChunkResult` is also a request."""

    kind = "ready"
    node: Text = ""
    slot: int = 0
    # Names this process to its agent.
    token: Name = "none"
    python: Text = PYTHON
    # From its agent's offer.
    seal: bytes = b""
    # The version of the chunk protocol that it speaks. The first release sends none.
    chunk_protocol: int = 1


@dataclass(frozen=True)
class MockCoreSpec:
    """A worker's core on a mock board."""

    # The board's registers, which the worker's user may not be allowed to open itself.
    descriptor: int
    cluster: int
    freqs_khz: tuple[int, ...]
    top_speed: float


@dataclass(frozen=True)
class WorkerConfig(Message):
    """Given to an agent's new worker on its standard input."""

    kind = "invitation"
    endpoint: str
    identity: Identity
    greeting: Ready
    mock: MockCoreSpec | None = None


@dataclass(frozen=True)
class Failure(Message):
    """The payload describes an exception."""

    kind = "failure"


@dataclass(frozen=True)
class Environment(Message):
    """The payload holds the caller's folder, paths and handling of float errors."""

    kind = "surroundings"


@dataclass(frozen=True)
class Items(Message):
    """For `Pool.map`: the payload holds the items of the next `ChunkTask`."""

    kind = "items"


@dataclass(frozen=True)
class StoreConstant(Message):
    """The payload holds a constant."""

    kind = "keep"
    key: int


@dataclass(frozen=True)
class DropConstant(Message):
    kind = "forget"
    key: int


@dataclass(frozen=True)
class UserModules(Message):
    """The payload holds the text of the user's own modules, for a machine that lacks them."""

    kind = "sources"


@dataclass(frozen=True)
class ModuleGlobals(Message):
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
class EndCall(Message):
    """The call is over, so its arguments can go."""

    kind = "end"
    # The pool is closing.
    final: bool = False


LoopMessage = Message | ChunkTask | ChunkResult | ChunkRequest

# Beside those of `chunk_messages`.
FROM_WORKER = (Ready, Failure)
TO_WORKER = (
    Environment,
    Items,
    StoreConstant,
    DropConstant,
    UserModules,
    ModuleGlobals,
    Ping,
    Reset,
    EndCall,
)
