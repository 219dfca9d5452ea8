"""Which fault strikes where, when and for how long. It follows from the seed alone."""

from dataclasses import dataclass
from random import Random

SERVICES = {"idled": ("web1", "web2"), "powered": ("web3", "web4")}
GOVERNED = tuple(node for nodes in SERVICES.values() for node in nodes)
LENT = ("calc1", "calc2", "calc3")
AGENTS = (*GOVERNED, *LENT)
# These boards are trees of ordinary files, and the others are mocks.
TREES = ("web3", "calc2", "local")
BORROWERS = ("paced", "plain")
PROGRAMS = (*BORROWERS, "local")

# A round deals each card once: a kind of fault, and the hosts of which one gets it.
DECK = (
    *[
        (kind, hosts)
        for kind in ("kill", "freeze", "partition")
        for hosts in (("controller",), GOVERNED, LENT, BORROWERS)
    ],
    *[(kind, hosts) for kind in ("kill", "freeze") for hosts in (("haproxy",), ("local",))],
    *[(kind, hosts) for kind in ("kill-worker", "freeze-worker") for hosts in (LENT, ("local",))],
    ("kill-companion", ("local",)),
    ("freeze-companion", ("local",)),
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
)
# The mean time between two faults. They last longer than that, so they overlap.
GAP_S = 1.0
# Brief, about as long as a lease, and long enough to show a lease that does not end.
SPANS_S = ((0.1, 3.0), (5.0, 8.0), (11.5, 13.0))
SPAN_WEIGHTS = (5, 2, 3)
BLINK_S = (0.05, 1.0)


@dataclass(frozen=True)
class Fault:
    number: int
    kind: str
    host: str
    # From the start of its round.
    at_s: float
    lasts_s: float
    # From 0 to 1. It picks the variant, such as which worker or how far a clock jumps.
    dice: float

    def __str__(self):
        return f"#{self.number} {self.kind} {self.host} for {self.lasts_s:.1f} s"

    def pick(self, choices):
        return choices[int(self.dice * len(choices))]


def _is_outage(card):
    kind, hosts = card
    is_central = hosts in (("controller",), ("haproxy",))
    return is_central and kind in ("kill", "terminate", "freeze", "partition")


def rounds(seed, count):
    """Lists of faults. A smaller count gives the beginning of the same plan."""
    rng = Random(seed)
    for first in range(0, count, len(DECK)):
        faults, at_s, cards = [], 0.0, rng.sample(DECK, len(DECK))
        # Without its centre a rack has few leases to lose. So two rounds in three have only one
        # long outage there, at the end.
        is_storm = first // len(DECK) % 3 == 2
        if not is_storm:
            cards.append(cards.pop(cards.index(next(filter(_is_outage, cards)))))
        for number, card in enumerate(cards, first + 1):
            (kind, hosts), [span_s] = card, rng.choices(SPANS_S, SPAN_WEIGHTS)
            if _is_outage(card) and not is_storm:
                span_s = SPANS_S[-1] if card is cards[-1] else BLINK_S
            host, lasts_s = rng.choice(hosts), rng.uniform(*span_s)
            faults.append(Fault(number, kind, host, at_s, lasts_s, rng.random()))
            at_s += rng.uniform(0, 2 * GAP_S)
        yield faults[: count - first]
