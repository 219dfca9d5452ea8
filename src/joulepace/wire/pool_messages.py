"""The messages with which a program borrows workers and stores profiles at the controller.

A program sends an `Offer` of work in a `Borrow`. The controller passes it on to the agents as a
`Loan`, and their workers then connect straight to the program. All of it is data, never code.
"""

import re
from dataclasses import dataclass, field, replace
from typing import Annotated

from joulepace.common.schema import Name, Rule, Text, whole
from joulepace.learning.profiles import MAX_PROFILES, LoopProfile
from joulepace.wire.codec import Message
from joulepace.wire.key_format import Z85, sign
from joulepace.wire.node_info import Freqs, LentNode, Reading
from joulepace.wire.timeouts import DEFAULT_TIMEOUTS, Timeouts

# A pool and its workers must agree in this version, since pickles between them name our modules.
CHUNK_PROTOCOL = 4
MAX_TOKENS = 1024
# How often a node reports while it has a program's workers, and while that program steers it.
LENT_REPORT_S = 0.25
STEERED_REPORT_S = 0.1

WorkerCount = Annotated[int, whole(1, 1024)]
LoopName = Annotated[
    str, Rule("1 to 200 printable characters", lambda s: 0 < len(s) <= 200 and s.isprintable())
]
Host = Annotated[str, Rule("a host", re.compile(r"[A-Za-z0-9_.:-]{1,255}").fullmatch)]
# A token names one worker process.
Tokens = Annotated[
    tuple[Name, ...], Rule(f"up to {MAX_TOKENS}", lambda tokens: len(tokens) <= MAX_TOKENS)
]


@dataclass(frozen=True)
class Offer:
    """Says where a program's dispatcher waits for workers, and with which keys."""

    # Each dispatcher has a new id.
    id: Name
    # None means the controller's machine, under whatever address an agent knows that by.
    host: Host | None
    port: Annotated[int, whole(1, 65535)]
    dispatcher_key: Z85
    # The workers' key pair. It is None where the control channel has no keys, and so can keep no
    # secret. Both sides then derive their keys from the user's private key.
    worker_public: Z85 | None = None
    worker_secret: Z85 | None = field(default=None, repr=False)
    # All agents get the same key pair, so a worker proves its node with this. The program's own
    # seal goes no further than the controller, and each agent gets the one from `for_node`.
    seal: bytes = field(default=b"", repr=False)

    def for_node(self, node: str) -> "Offer":
        """Return the offer with a seal that is valid for one node only."""
        return replace(self, seal=sign(self.seal, node))


@dataclass(frozen=True)
class Loan:
    """Tells an agent how many workers to run for one program."""

    offer: Offer
    workers: WorkerCount
    # The workers that the program wants replaced.
    dismissed: Tokens = ()


@dataclass(frozen=True)
class Death:
    """Says that a worker process has ended, and how."""

    token: Name
    how: Text


@dataclass(frozen=True)
class LoanReport:
    """What an agent reports about the workers of one loan."""

    # The id of the loan's offer.
    id: Name
    # Only the latest deaths are listed.
    deaths: tuple[Death, ...] = ()
    problem: Text | None = None


@dataclass(frozen=True)
class Borrow(Message):
    """Asks for workers. A program repeats it at each heartbeat for as long as it wants them."""

    kind = "borrow"
    # None asks for `Lent` and no workers. It also gives back what this connection has borrowed.
    offer: Offer | None
    # The most workers that it wants, or None for all that it can get.
    most: WorkerCount | None = None
    dismissed: Tokens = ()
    # For each node that it wants to steer, a frequency for each kind of core.
    freqs_khz: dict[Name, Freqs] = field(default_factory=dict)
    # The version of the chunk protocol that the program speaks. The first release sends none.
    chunk_protocol: int = 1


@dataclass(frozen=True)
class Lent(Message):
    """Tells a program how many workers it has. It is also the controller's heartbeat."""

    kind = "lent"
    workers: int
    # The workers that all agents together offer. A borrower is told only of those that speak its
    # chunk protocol.
    offered: int
    # The address that the controller listens on.
    host: Host
    deaths: tuple[Death, ...] = ()
    # Why nodes give it no workers: their agent cannot start any, or runs another release.
    problems: tuple[Text, ...] = ()
    timeouts: Timeouts = DEFAULT_TIMEOUTS
    # Why it must wait for now: its workers are held back, or all that it could have are parked.
    waits: tuple[Text, ...] = ()


@dataclass(frozen=True)
class LentNodes(Message):
    """Tells a program where its workers are, at its first request and whenever that changes."""

    kind = "lent-nodes"
    nodes: tuple[LentNode, ...]


@dataclass(frozen=True)
class Readings(Message):
    """Passes the power readings of its nodes on to a program."""

    kind = "readings"
    readings: tuple[Reading, ...]


@dataclass(frozen=True)
class Profiles(Message):
    """Carries a loop's profiles. The controller stores a program's, and answers with all it has."""

    kind = "lessons"
    loop: LoopName
    lessons: Annotated[
        tuple[LoopProfile, ...],
        Rule(f"up to {MAX_PROFILES}", lambda items: len(items) <= MAX_PROFILES),
    ] = ()
    # Whether the program wants no answer.
    is_quiet: bool = False
