"""What an agent tells the processes that it starts for a pool, on their standard input."""

from dataclasses import dataclass

from joulepace.wire.codec import Message
from joulepace.wire.keys import Identity
from joulepace.wire.timeouts import DEFAULT_TIMEOUTS, Timeouts
from joulepace.worker.protocol.messages import Ready

# A greeting takes less than this, and is repeated this often until the pool answers.
GREETING_BYTES = 1 << 16
GREETING_RETRY_S = 5.0
# A worker that is recalled has this long to finish its chunks and to send their rows.
LEAVING_S = 60.0


@dataclass(frozen=True)
class MockCoreSpec:
    """The core of a mock board whose speed a worker imitates."""

    # The board's open register file, which the worker's user may not be allowed to open itself.
    descriptor: int
    cluster: int
    freqs_khz: tuple[int, ...]
    top_speed: float


@dataclass(frozen=True, kw_only=True)
class LentConfig(Message):
    """What every process of an agent's is told."""

    # On this socket it sends a byte when it has started, and gets the agent's messages.
    agent_fd: int = -1
    # Whether it is to take idle priority once it has started.
    is_idle: bool = False


@dataclass(frozen=True)
class Recall(Message):
    """An agent asks that a worker finish the chunks that it holds, and then leave."""

    kind = "recall"
    token: str


@dataclass(frozen=True)
class WorkerConfig(LentConfig):
    """An agent tells its only worker which pool to connect to."""

    kind = "invitation"
    endpoint: str
    identity: Identity
    greeting: Ready
    mock: MockCoreSpec | None = None
    timeouts: Timeouts = DEFAULT_TIMEOUTS


@dataclass(frozen=True)
class RelayConfig(LentConfig):
    """An agent with several workers tells a new relay which pool to connect to."""

    kind = "relay"
    endpoint: str
    identity: Identity
    timeouts: Timeouts = DEFAULT_TIMEOUTS


@dataclass(frozen=True)
class RelayedConfig(LentConfig):
    """An agent tells a new worker that its channel leads to a relay."""

    kind = "relayed"
    mock: MockCoreSpec | None = None
