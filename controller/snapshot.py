"""What the status page and the metrics show. Nothing in it changes, so any thread may read it."""

from collections.abc import Mapping
from dataclasses import dataclass

from joulepace.controller.governor.cycle import Interval
from joulepace.controller.governor.interval import LoadSignal
from joulepace.controller.governor.policies.heat_map import HeatMap
from joulepace.wire.node_info import Basis
from joulepace.wire.status import Status


@dataclass(frozen=True)
class ServiceTotals:
    """Since the controller started. Intervals count as met or missed if they had a latency."""

    met: int = 0
    missed: int = 0
    requests: int = 0
    failed: int = 0

    def after(self, interval: Interval) -> "ServiceTotals":
        latency_ms = interval.latency_ms
        return ServiceTotals(
            self.met + (latency_ms is not None and latency_ms <= interval.target_ms),
            self.missed + (latency_ms is not None and latency_ms > interval.target_ms),
            self.requests + interval.requests,
            self.failed + interval.failed,
        )


@dataclass(frozen=True)
class ServiceDetail:
    interval_s: float
    signal: LoadSignal
    tally: ServiceTotals
    heat_map: HeatMap | None
    # Whether its policy decides at every sample, so that an interval has no one frequency.
    is_fast: bool


@dataclass(frozen=True)
class Snapshot:
    unix_s: float
    status: Status
    details: Mapping[str, ServiceDetail]
    # By node and basis, for every node that the state file knows.
    saved_energy_j: Mapping[tuple[str, Basis], float]
