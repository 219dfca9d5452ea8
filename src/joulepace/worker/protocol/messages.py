"""The messages of the chunk protocol, between a pool and its workers.

The protocol follows Table 3.1 of Dhandayuthapani (2004). A pool sends code, so it runs only between
a user's own processes, or under keys. The three messages that go with every chunk are compiled, in
`_packets`. This module does not import them, because an agent imports it and has no NumPy.
"""

import sys
from dataclasses import dataclass

from joulepace.common.schema import Name, NonNegative, Text
from joulepace.wire.codec import Message

# Byte code can travel only between two Pythons that agree in this.
PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"


@dataclass(frozen=True)
class Ready(Message):
    """A worker announces itself and asks for a first chunk. Each result then asks for the next."""

    kind = "ready"
    node: Text = ""
    slot: int = 0
    # The name by which the worker's agent knows this process.
    token: Name = "none"
    python: Text = PYTHON
    # The seal of the agent's offer, which proves that the worker runs on `node`.
    seal: bytes = b""
    # The version of the chunk protocol that it speaks. The first release sends none.
    chunk_protocol: int = 1


@dataclass(frozen=True)
class Failure(Message):
    """The body has raised an exception, which the payload describes."""

    kind = "failure"


@dataclass(frozen=True)
class Settings(Message):
    """The payload holds the settings of the caller's interpreter, such as its `sys.path`."""

    kind = "settings"


@dataclass(frozen=True)
class Items(Message):
    """The payload holds the items of `Pool.map` that belong to the next chunk."""

    kind = "items"


@dataclass(frozen=True)
class StoreConstant(Message):
    """The payload holds a constant, which the worker keeps under `key`."""

    kind = "keep"
    key: int


@dataclass(frozen=True)
class DropConstant(Message):
    """The constant with this key is no longer needed."""

    kind = "forget"
    key: int


@dataclass(frozen=True)
class UserModules(Message):
    """The payload holds the source of the user's own modules, for a machine that lacks them."""

    kind = "sources"


@dataclass(frozen=True)
class Initialize(Message):
    """The worker is to run the pool's initializer, which is the body of the stored program."""

    kind = "initialize"
    key: int


@dataclass(frozen=True)
class Initialized(Message):
    """The payload holds the variables that the initializer has set, or else its exception."""

    kind = "initialized"
    has_failed: bool = False


@dataclass(frozen=True)
class BeginAudit(Message):
    """Before its next chunk, the worker is to record all that the body could write to."""

    kind = "begin-audit"


@dataclass(frozen=True)
class EndAudit(Message):
    """The worker is to answer with an `AuditReport`."""

    kind = "end-audit"


@dataclass(frozen=True)
class AuditReport(Message):
    """The payload holds the names of what has changed since `BeginAudit`."""

    kind = "audit-report"
    # The audit has taken this long.
    seconds: NonNegative


@dataclass(frozen=True)
class Forwarded(Message):
    """The payload holds log records and warnings, for the caller's handlers."""

    kind = "forwarded"


@dataclass(frozen=True)
class SharedContents(Message):
    """The payload tells a worker on another machine where its store has each shared array."""

    kind = "shared-contents"


@dataclass(frozen=True)
class SharedWrites(Message):
    """The payload holds what a chunk has written to those arrays. The chunk's result follows."""

    kind = "shared-writes"


@dataclass(frozen=True)
class Ping(Message):
    """The pool tests a connection: sending fails if it is broken. There is no answer."""

    kind = "ping"


@dataclass(frozen=True)
class Reset(Message):
    """The worker is to drop all that it holds, and send `Ready` again."""

    kind = "reset"


@dataclass(frozen=True)
class EndCall(Message):
    """The call is over, so the worker can free its arguments."""

    kind = "end"
    # The pool is closing, and the worker is to exit.
    final: bool = False


@dataclass(frozen=True)
class ShareOut(Message):
    """A relay is to share the chunks that follow on this lane among these of its workers."""

    kind = "share-out"
    # These are packed, since the pool sends them to every node in every call.
    lanes: bytes
    # The expected time of one iteration, and the limits of a worker's range.
    iteration_s: NonNegative
    min_size: int
    max_size: int


@dataclass(frozen=True)
class Gone(Message):
    """A relay has lost the worker on this lane, or a worker is leaving."""

    kind = "gone"
    # Whether it was recalled, and has answered every chunk that it has begun.
    is_clean: bool = False


# The messages that each side accepts, beside the compiled ones.
FROM_WORKER = (Ready, Failure, Initialized, AuditReport, Forwarded, SharedWrites, Gone)
TO_WORKER = (
    StoreConstant,
    DropConstant,
    Items,
    Settings,
    UserModules,
    Initialize,
    BeginAudit,
    EndAudit,
    SharedContents,
    Ping,
    Reset,
    EndCall,
    ShareOut,
)
