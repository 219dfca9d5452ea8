"""The status of a controller, and the message that asks for it."""

from dataclasses import dataclass
from typing import Literal

from joulepace.common.schema import Name, Text
from joulepace.wire.agent_messages import RailReport
from joulepace.wire.codec import Message
from joulepace.wire.job_messages import JobStatus
from joulepace.wire.node_info import Basis


@dataclass(frozen=True)
class StatusQuery(Message):
    kind = "status-query"


@dataclass(frozen=True)
class NodeStatus:
    name: Name
    online: bool
    service: Name | None = None
    board: Text | None = None
    basis: Basis | None = None
    power_w: float | None = None
    energy_j: float | None = None
    gap_s: float | None = None
    rails: tuple[RailReport, ...] = ()
    freqs_khz: tuple[int | None, ...] = ()
    asked_khz: tuple[int, ...] | None = None
    utilisation: tuple[float | None, ...] = ()
    temperature_c: float | None = None
    leased: bool = False
    # Offered for loops, and how many of those are lent out.
    workers: int = 0
    workers_lent: int = 0
    problems: tuple[Text, ...] = ()
    # The names that go with `freqs_khz`.
    clusters: tuple[Name, ...] = ()
    # Whether it stays below the frequency that was asked for. None while none is.
    throttled: bool | None = None


@dataclass(frozen=True)
class LearnedState:
    load: Literal["connections", "requests"]
    load_from: float
    load_to: float
    # None until the probes are done.
    freq_khz: int | None
    visits: int
    origin: Text


@dataclass(frozen=True)
class ServiceStatus:
    """`load`, `latency_ms` and `requests` describe the last interval."""

    name: Name
    policy: Text
    statistic: Text
    target_ms: float
    mode: Text
    reason: Text
    freq_khz: int | None
    load: float | None
    latency_ms: float | None
    requests: int | None
    intervals: int
    qsr: float | None
    learned: tuple[LearnedState, ...]
    # The phase of each node that is out of service by our doing.
    parked: dict[Name, Text]
    problems: tuple[Text, ...]


@dataclass(frozen=True)
class Status(Message):
    kind = "status"
    nodes: tuple[NodeStatus, ...]
    services: tuple[ServiceStatus, ...]
    dropped_messages: dict[Name, int]
    problems: tuple[Text, ...]
    runs: tuple[JobStatus, ...] = ()
