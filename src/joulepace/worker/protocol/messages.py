"""The messages of the chunk protocol, between a pool and its workers.

The protocol follows Table 3.1 of Dhandayuthapani (2004). A pool sends code, so it runs only between
a user's own processes, or under keys. The three messages that go with every chunk are compiled, in
`_packets`. This module does not import them, because an agent imports it and has no NumPy.
"""

import sys
from dataclasses import dataclass

from joulepace.common.schema import Name, Text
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
class Environment(Message):
    """The payload holds the caller's working directory, `sys.path` and NumPy error settings."""

    kind = "surroundings"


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
class ModuleGlobals(Message):
    """The payload holds global variables of the user's modules, as the caller has them."""

    kind = "settings"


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


# The messages that each side accepts, beside the compiled ones.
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
