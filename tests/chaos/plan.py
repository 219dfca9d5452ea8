"""Plans which fault hits which host, when and for how long, from the seed alone."""

from dataclasses import dataclass
from random import Random

IDLED = ("web1", "web2")
# These nodes are of three makes, serve two services, and are powered off when they are spare.
SHARED = ("app1", "app2", "app3")
SERVICES = {"idled": IDLED, "shop": SHARED, "blog": SHARED}
# The budget covers all of these.
GOVERNED = (*IDLED, *SHARED)
# These two draw the most, so one is usually off and the other has a worker beside its services.
WITH_IDLE_WORKERS = ("app1", "app2")
# This node has a smart plug, as its wall meter.
PLUGGED = "web1"
LENT = ("calc1", "calc2", "calc3")
AGENTS = (*GOVERNED, *LENT)
# These boards are trees of ordinary files, and the others are mocks.
TREES = ("app1", "calc2", "local")
BORROWERS = ("paced", "plain")
PROGRAMS = (*BORROWERS, "local")

# A round has each of these once. Each is a kind of fault, and the hosts of which one gets it.
FAULT_TYPES = (
    *[
        (kind, hosts)
        for kind in ("kill", "freeze", "partition")
        for hosts in (("controller",), GOVERNED, LENT, BORROWERS)
    ],
    *[(kind, hosts) for kind in ("kill", "freeze") for hosts in (("haproxy",), ("local",))],
    *[(kind, hosts) for kind in ("kill-worker", "freeze-worker") for hosts in (LENT, ("local",))],
    ("kill-local-agent", ("local",)),
    ("freeze-local-agent", ("local",)),
    ("kill-all", (*AGENTS, "local")),
    ("terminate", ("controller",)),
    ("terminate", AGENTS),
    ("reload", ("haproxy",)),
    ("reload", ("haproxy", "controller")),
    ("jump-clock", ("controller",)),
    ("jump-clock", (*AGENTS, *PROGRAMS)),
    ("lose-sensor", TREES),
    ("fill-disk", ("controller",)),
    ("fill-disk", (*AGENTS, "local")),
    *[("lossy-link", hosts) for hosts in (("controller",), GOVERNED, (*LENT, *BORROWERS))],
    ("slow-link", ("controller", *AGENTS, *BORROWERS)),
    *[
        (kind, ("controller",))
        for kind in ("cut-budget", "raise-budget", "garble-budget", "drop-service", "drop-node")
    ],
    ("fail-wake", ("controller",)),
    ("mute-plug", (PLUGGED,)),
)
# Faults last longer than the gap between them, so they overlap.
MEAN_GAP_S = 1.0
# A fault is brief, about as long as a lease, or long enough to show a lease that does not end.
DURATION_RANGES_S = ((0.1, 3.0), (5.0, 8.0), (11.5, 13.0))
DURATION_WEIGHTS = (5, 2, 3)
BRIEF_OUTAGE_S = (0.05, 1.0)
# These show little until the controller has acted on them, so they are never brief.
LASTING_KINDS = ("cut-budget", "garble-budget", "fail-wake")


@dataclass(frozen=True)
class Fault:
    """One planned fault."""

    number: int
    kind: str
    host: str
    # This counts from the start of its round.
    start_s: float
    duration_s: float
    # This number from 0 to 1 picks the details, such as which worker or how far a clock jumps.
    variant: float

    def __str__(self):
        return f"#{self.number} {self.kind} {self.host} for {self.duration_s:.1f} s"

    def pick(self, choices):
        """Choose one of `choices` by the fault's variant."""
        return choices[int(self.variant * len(choices))]


def _is_outage(fault_type):
    """Return whether a type of fault takes away the controller or HAProxy."""
    kind, hosts = fault_type
    is_central = hosts in (("controller",), ("haproxy",))
    return is_central and kind in ("kill", "terminate", "freeze", "partition")


def rounds(seed, count):
    """Yield each round's faults, `count` in all. A smaller count gives the same plan's start."""
    rng = Random(seed)
    for first in range(0, count, len(FAULT_TYPES)):
        faults = []
        start_s = 0.0
        fault_types = rng.sample(FAULT_TYPES, len(FAULT_TYPES))
        # Without the controller or HAProxy there are few leases to lose. So two rounds in three
        # have only one long outage of those, at the end.
        allows_long_outages = first // len(FAULT_TYPES) % 3 == 2
        if not allows_long_outages:
            first_outage = next(filter(_is_outage, fault_types))
            fault_types.remove(first_outage)
            fault_types.append(first_outage)
        for number, fault_type in enumerate(fault_types, first + 1):
            kind, hosts = fault_type
            [range_s] = rng.choices(DURATION_RANGES_S, DURATION_WEIGHTS)
            if kind in LASTING_KINDS and range_s == DURATION_RANGES_S[0]:
                range_s = DURATION_RANGES_S[-1]
            if _is_outage(fault_type) and not allows_long_outages:
                range_s = DURATION_RANGES_S[-1] if fault_type is fault_types[-1] else BRIEF_OUTAGE_S
            host = rng.choice(hosts)
            duration_s = rng.uniform(*range_s)
            faults.append(Fault(number, kind, host, start_s, duration_s, rng.random()))
            start_s += rng.uniform(0, 2 * MEAN_GAP_S)
        yield faults[: count - first]
