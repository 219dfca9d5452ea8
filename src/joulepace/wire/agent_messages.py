"""The control channel: what agents and clients say to the controller, and what it answers."""

from dataclasses import dataclass
from typing import Annotated

from joulepace.common.schema import FieldError, Name, NonNegative, Share, Text, between, whole
from joulepace.wire.codec import Message
from joulepace.wire.node_info import Amount, Basis, Freqs, Hardware, Khz, Reading
from joulepace.wire.pool_messages import Loan, LoanReport
from joulepace.wire.timeouts import DEFAULT_TIMEOUTS, Timeouts

# An agent reports at least this often, and the controller answers at about the same pace.
HEARTBEAT_S = 1.0
# After this much silence, an agent restores its board and the controller calls a node offline.
SILENCE_S = 6.0


@dataclass(frozen=True)
class ClusterInfo:
    name: Name
    cpus: tuple[int, ...]
    freqs_khz: Freqs
    # The frequencies that a policy picks from by default. None: hold this cluster at its top.
    actions_khz: Freqs | None


@dataclass(frozen=True)
class Hello(Message):
    kind = "hello"
    name: Name
    # The same for agents that cannot be alive together, so that a restart is not a duplicate.
    seat: Name
    # New at every start. Energy counts from zero within a run.
    run: Name
    board: Text
    basis: Basis | None
    clusters: tuple[ClusterInfo, ...]
    # How many it offers for loops.
    workers: Annotated[int, whole(0, 1024)] = 0
    # The node whose meter feeds it. It then reports no energy, and that node's word is taken.
    metered_by: Name | None = None
    # Only from an agent that offers workers.
    hardware: Hardware | None = None
    # The version of the chunk protocol that its workers speak. The first release sends none.
    chunk_protocol: int = 1

    def __post_init__(self) -> None:
        kinds = self.hardware.kinds if self.hardware else ()
        places = sorted(place for kind in kinds for place in kind.clusters)
        if kinds and places != list(range(len(self.clusters))):
            raise FieldError("its kinds must hold each cluster once", "hardware")


@dataclass(frozen=True)
class RailReport:
    name: Name
    power_w: Amount | None
    energy_j: Amount | None
    # False for a rail that lies inside another, and is left out of the total.
    counted: bool = True


@dataclass(frozen=True)
class MeterReport:
    """A meter's channel that feeds another node. Its energy counts from the sender's start."""

    node: Name
    power_w: Amount | None
    energy_j: Amount | None
    refresh_s: Amount


@dataclass(frozen=True)
class Report(Message):
    """None always means "no reading". Frequencies and utilisation come one per cluster."""

    kind = "report"
    power_w: Amount | None
    energy_j: Amount | None
    gap_s: NonNegative
    rails: tuple[RailReport, ...]
    freqs_khz: tuple[Khz | None, ...]
    utilisation: tuple[Share | None, ...]
    temperature_c: float | None
    leased: bool
    problems: tuple[Text, ...]
    loans: tuple[LoanReport, ...] = ()
    # How often the slowest counted sensor has a new reading.
    refresh_s: Amount = 0.0
    metered: tuple[MeterReport, ...] = ()

    def reading(self, node: str, span_s: float) -> Reading:
        problem = self.problems[-1] if self.problems else None
        return Reading(node, self.power_w, span_s, self.refresh_s, self.leased, problem)


@dataclass(frozen=True)
class Goodbye(Message):
    kind = "goodbye"


@dataclass(frozen=True)
class Orders(Message):
    """Accepts a `Hello`, and then serves as the controller's heartbeat."""

    kind = "orders"
    # One per cluster, held for `silence_s` unless renewed. None gives the board back.
    freqs_khz: tuple[Khz, ...] | None
    report_s: Annotated[float, between(0.01, 1)]
    # None: leave the workers as they are.
    loans: tuple[Loan, ...] | None = None
    timeouts: Timeouts = DEFAULT_TIMEOUTS

    @property
    def report_period_s(self) -> float:
        """The time between an agent's reports, which are also its heartbeat."""
        return min(self.report_s, self.timeouts.heartbeat_s)


@dataclass(frozen=True)
class Rejoin(Message):
    """The controller does not know this connection: send `Hello` again."""

    kind = "rejoin"


@dataclass(frozen=True)
class Refused(Message):
    kind = "refused"
    reason: Text
