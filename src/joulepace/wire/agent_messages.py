"""The messages between an agent and the controller.

An agent sends `Hello` until it gets `Orders`, then `Report`s, and `Goodbye` when it ends. The
controller sends `Orders`, `Rejoin` or `Refused`. Field names are the keys on the wire.
"""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from joulepace.common.schema import FieldError, Name, NonNegative, Rule, Share, Text, between, whole
from joulepace.wire.codec import Message
from joulepace.wire.node_info import Amount, Basis, Freqs, Hardware, Khz, Reading
from joulepace.wire.pool_messages import Loan, LoanReport
from joulepace.wire.power_limit import LimitReport, PowerLimit
from joulepace.wire.speed_rule import RunQueue, SpeedRule
from joulepace.wire.timeouts import DEFAULT_TIMEOUTS, Timeouts

# This says how a node runs the workers of loops: like any process, only on CPUs that would
# otherwise idle, or not at all for now.
BatchMode = Literal["normal", "idle", "paused"]


def _is_cgroup(path: str) -> bool:
    parts = path.strip("/").split("/")
    return len(path) <= 512 and path.isprintable() and {"", ".", ".."}.isdisjoint(parts)


Cgroup = Annotated[str, Rule('a cgroup\'s path, such as "system.slice/nginx.service"', _is_cgroup)]


@dataclass(frozen=True)
class ClusterInfo:
    """One of a node's clusters, as its `Hello` describes it."""

    name: Name
    cpus: tuple[int, ...]
    freqs_khz: Freqs
    # The frequencies that a policy picks from by default, or None to hold it at its top.
    actions_khz: Freqs | None


@dataclass(frozen=True)
class Hello(Message):
    """An agent's request to join, with all that the controller must know about its node."""

    kind = "hello"
    name: Name
    # Identifies the boot and the state folder, by which a restart is told from a duplicate name.
    seat: Name
    # Identifies one start of the agent. Energy counts from zero at each.
    run: Name
    board: Text
    basis: Basis | None
    clusters: tuple[ClusterInfo, ...]
    # The number of workers that it offers for loops.
    workers: Annotated[int, whole(0, 1024)] = 0
    # The node whose meter feeds it. It then reports no energy, and that node's readings are used.
    metered_by: Name | None = None
    # Only an agent that offers workers sends this.
    hardware: Hardware | None = None
    # The version of the chunk protocol that its workers speak. The first release sends none.
    chunk_protocol: int = 1
    # Whether it can count its runnable tasks, and so follow a `SpeedRule`.
    follows_rules: bool = False
    # Whether it can keep to a `PowerLimit`.
    keeps_limits: bool = False
    # What the board draws beside its own readings, according to its board file.
    unmetered_w: Amount = 0.0
    # Whether it obeys `Orders.pace_s`.
    keeps_pace: bool = False

    def __post_init__(self) -> None:
        kinds = self.hardware.kinds if self.hardware else ()
        indices = sorted(index for kind in kinds for index in kind.clusters)
        if kinds and indices != list(range(len(self.clusters))):
            raise FieldError("its kinds must hold each cluster once", "hardware")


@dataclass(frozen=True)
class RailReport:
    """One rail's mean power since the last report, and its energy since the agent's start."""

    name: Name
    power_w: Amount | None
    energy_j: Amount | None
    # False for a rail that lies inside another, and is left out of the total.
    counted: bool = True


@dataclass(frozen=True)
class MeterReport:
    """The readings of a meter's channel that feeds another node.

    Its energy counts from the sender's start.
    """

    node: Name
    power_w: Amount | None
    energy_j: Amount | None
    refresh_s: Amount


@dataclass(frozen=True)
class Report(Message):
    """An agent's readings and problems, which also serve as its heartbeat.

    None always means "no reading". Frequencies and utilisation come one for each cluster.
    """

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
    # The part of each cluster's utilisation that was niced work.
    niced: tuple[Share | None, ...] = ()
    # While it follows a rule, these cover the time since the last report. The frequency is the mean
    # of what the rule has set, within any cap, weighted by the tasks that ran at it, or by time if
    # there were none.
    run_queue: RunQueue | None = None
    mean_khz: Khz | None = None
    # Heat or a limit holds a steered cluster to this, if that is below the rule's ceiling.
    cap_khz: Khz | None = None
    # The mean number of cores that each of the ordered cgroups has kept busy, if it exists.
    cgroup_cores: dict[Cgroup, Amount] = field(default_factory=dict)
    # The same for the workers of loops. At idle priority they are part of `niced` too.
    batch_cores: Amount = 0.0
    # So many workers are still alive, including any that are ending their last chunk.
    workers_alive: Annotated[int, whole(0, 8192)] = 0
    # This is None unless it keeps to a limit.
    limit: LimitReport | None = None

    def reading(self, node: str, span_s: float) -> Reading:
        """Return the part of this report that a pool needs. It covers the last `span_s` seconds."""
        problem = self.problems[-1] if self.problems else None
        return Reading(node, self.power_w, span_s, self.refresh_s, self.leased, problem)


@dataclass(frozen=True)
class Goodbye(Message):
    """An agent's last message, which says that it is ending on purpose."""

    kind = "goodbye"


@dataclass(frozen=True)
class Orders(Message):
    """The controller's instructions to an agent.

    The first orders accept a `Hello`, and the later ones also serve as the controller's heartbeat.
    """

    kind = "orders"
    # One frequency for each cluster, held for `silence_s` unless renewed. None ends the lease.
    freqs_khz: tuple[Khz, ...] | None
    report_s: Annotated[float, between(0.01, 1)]
    # None leaves the workers as they are.
    loans: tuple[Loan, ...] | None = None
    timeouts: Timeouts = DEFAULT_TIMEOUTS
    # An agent that can, follows this in place of `freqs_khz`, which must be given too. The steered
    # clusters run what the rule gives, and the others are slowed while they have nothing to do.
    rule: SpeedRule | None = None
    # The rule's result is rounded up to one of these, or with None to any of a cluster's own.
    rule_freqs_khz: Freqs | None = None
    # The cgroups whose CPU time it is to report.
    cgroups: tuple[Cgroup, ...] = ()
    batch: BatchMode = "normal"
    # None leaves any limit as it is, so that only `lifts_limit` or the operator can end one.
    limit: PowerLimit | None = None
    lifts_limit: bool = False
    # Some nodes that the controller has switched off, which the agent names if the controller dies.
    off_nodes: tuple[Name, ...] = ()
    # In a large fleet it reports this seldom, and does not answer a mere change of rule or limit.
    pace_s: Annotated[float, between(0.01, 600)] | None = None

    @property
    def report_period_s(self) -> float:
        """The time between an agent's reports, which are also its heartbeat."""
        if self.pace_s:
            return min(self.pace_s, self.timeouts.longest_pace_s)
        return min(self.report_s, self.timeouts.heartbeat_s)


@dataclass(frozen=True)
class Rejoin(Message):
    """Asks an agent to send `Hello` again, since the controller does not know its connection."""

    kind = "rejoin"


@dataclass(frozen=True)
class Refused(Message):
    """Tells any peer that its message was not accepted, and why."""

    kind = "refused"
    reason: Text
