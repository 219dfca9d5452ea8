"""What an agent tells the processes that it starts for a pool, on their standard input."""

from dataclasses import dataclass

from joulepace.wire.codec import Message
from joulepace.wire.keys import Identity
from joulepace.wire.timeouts import DEFAULT_TIMEOUTS, Timeouts
from joulepace.worker.protocol.messages import Ready

# A greeting takes less than this, and is repeated this often until the pool answers.
GREETING_BYTES = 1 << 16
GREETING_RETRY_S = 5.0


@dataclass(frozen=True)
class MockCoreSpec:
    """The core of a mock board whose speed a worker imitates."""

    # The board's open register file, which the worker's user may not be allowed to open itself.
    descriptor: int
    cluster: int
    freqs_khz: tuple[int, ...]
    top_speed: float


@dataclass(frozen=True)
class WorkerConfig(Message):
    """An agent tells its only worker which pool to connect to."""

    kind = "invitation"
    endpoint: str
    identity: Identity
    greeting: Ready
    mock: MockCoreSpec | None = None
    timeouts: Timeouts = DEFAULT_TIMEOUTS


@dataclass(frozen=True)
class RelayConfig(Message):
    """An agent with several workers tells a new relay which pool to connect to."""

    kind = "relay"
    endpoint: str
    identity: Identity
    timeouts: Timeouts = DEFAULT_TIMEOUTS


@dataclass(frozen=True)
class RelayedConfig(Message):
    """An agent tells a new worker that its channel leads to a relay."""

    kind = "relayed"
    mock: MockCoreSpec | None = None
