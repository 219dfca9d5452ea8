"""What an agent tells a worker that it starts for a pool on another machine."""

from dataclasses import dataclass

from joulepace.wire.codec import Message
from joulepace.wire.keys import Identity
from joulepace.wire.timeouts import DEFAULT_TIMEOUTS, Timeouts
from joulepace.worker.protocol.messages import Ready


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
    """An agent tells a new worker which pool to serve. It arrives on standard input."""

    kind = "invitation"
    endpoint: str
    identity: Identity
    greeting: Ready
    mock: MockCoreSpec | None = None
    timeouts: Timeouts = DEFAULT_TIMEOUTS
