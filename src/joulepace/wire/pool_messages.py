"""How a program borrows workers through the controller, and what it leaves there. Data only."""

import re
from dataclasses import dataclass, field, replace
from typing import Annotated

from joulepace.common.schema import Name, Rule, Text, whole
from joulepace.learning.profiles import MAX_PROFILES, LoopProfile
from joulepace.wire.codec import Message
from joulepace.wire.keys import Z85, sign
from joulepace.wire.node_info import Freqs, LentNode, Reading
from joulepace.wire.timeouts import DEFAULT_TIMEOUTS, Timeouts

# A pool and its workers must agree in this version, since pickles between them name our modules.
CHUNK_PROTOCOL = 2
MAX_TOKENS = 1024
# How often a node reports while it has a program's workers, and while that program steers it.
LENT_REPORT_S = 0.25
STEERED_REPORT_S = 0.1

WorkerCount = Annotated[int, whole(1, 1024)]
LoopName = Annotated[
    str, Rule("1 to 200 printable characters", lambda s: 0 < len(s) <= 200 and s.isprintable())
]
Host = Annotated[str, Rule("a host", re.compile(r"[A-Za-z0-9_.:-]{1,255}").fullmatch)]
Tokens = Annotated[
    tuple[Name, ...], Rule(f"up to {MAX_TOKENS}", lambda all: len(all) <= MAX_TOKENS)
]


@dataclass(frozen=True)
class Offer:
    """Where a program's dispatcher waits for workers."""

    # New for each dispatcher.
    id: Name
    # None: on the controller's machine, under whatever address an agent knows that by.
    host: Host | None
    port: Annotated[int, whole(1, 65535)]
    dispatcher_key: Z85
    # The workers' key pair. None where the control channel has no keys and so keeps no secret: both
    # sides then derive theirs from the user's private key.
    worker_public: Z85 | None = None
    worker_secret: Z85 | None = field(default=None, repr=False)
    # All agents get the same key pair, so this is what shows whose a worker is. The program's own
    # goes no further than the controller, and an agent gets that of `for_node`.
    seal: bytes = field(default=b"", repr=False)

    def for_node(self, node: str) -> "Offer":
        return replace(self, seal=sign(self.seal, node))


@dataclass(frozen=True)
class Loan:
    """An agent's part of an offer."""

    offer: Offer
    workers: WorkerCount
    # The processes that are to be replaced.
    dismissed: Tokens = ()


@dataclass(frozen=True)
class Death:
    token: Name
    how: Text


@dataclass(frozen=True)
class LoanReport:
    id: Name
    # The latest ones.
    deaths: tuple[Death, ...] = ()
    problem: Text | None = None


@dataclass(frozen=True)
class Borrow(Message):
    """Sent each second, for as long as the workers are wanted."""

    kind = "borrow"
    # None asks for `Lent` and no workers. It also gives back what this connection has borrowed.
    offer: Offer | None
    most: WorkerCount | None = None
    dismissed: Tokens = ()
    # For each node that it wants to steer, a frequency for each kind of core.
    freqs_khz: dict[Name, Freqs] = field(default_factory=dict)
    # The version of the chunk protocol that the program speaks. The first release sends none.
    chunk_protocol: int = 1


@dataclass(frozen=True)
class Lent(Message):
    kind = "lent"
    workers: int
    # Of all agents, for all programs.
    offered: int
    # The address that the controller listens on.
    host: Host
    deaths: tuple[Death, ...] = ()
    # Each of an agent that has been asked, and starts no worker.
    problems: tuple[Text, ...] = ()
    timeouts: Timeouts = DEFAULT_TIMEOUTS


@dataclass(frozen=True)
class LentNodes(Message):
    """Where a program's workers are. Sent when that changes, and at a program's first call."""

    kind = "lent-nodes"
    nodes: tuple[LentNode, ...]


@dataclass(frozen=True)
class Readings(Message):
    kind = "readings"
    readings: tuple[Reading, ...]


@dataclass(frozen=True)
class Profiles(Message):
    """From a program, these are stored. The answer is all that is known of the loop."""

    kind = "lessons"
    loop: LoopName
    lessons: Annotated[
        tuple[LoopProfile, ...], Rule(f"up to {MAX_PROFILES}", lambda all: len(all) <= MAX_PROFILES)
    ] = ()
    # No answer is wanted.
    is_quiet: bool = False
