"""Shares the agents' workers among the programs that borrow them. No I/O."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from joulepace.controller.fleet import Node
from joulepace.wire.pool_messages import Borrow, Lent, Loan, Offer
from joulepace.wire.timeouts import DEFAULT_TIMEOUTS, Timeouts

# A program that was killed is noticed at once. This is for one that is frozen or cut off.
LAPSE_S = 60.0
MAX_BORROWERS = 100
MAX_DEATHS = 200


@dataclass
class _Borrower:
    route: bytes
    offer: Offer
    wish: Borrow
    heard_s: float
    # Workers, by node.
    shares: Counter[str] = field(default_factory=Counter)


class WorkerAllocator:
    def __init__(self, host: str, timeouts: Timeouts = DEFAULT_TIMEOUTS) -> None:
        self._timeouts = timeouts
        self._host = host
        self._borrowers: dict[str, _Borrower] = {}
        self._offered: Mapping[str, int] = {}
        self._is_stale = False

    @property
    def routes(self) -> list[bytes]:
        return [each.route for each in self._borrowers.values()]

    @property
    def nodes_offering(self) -> int:
        return len(self._offered)

    def on_borrow(self, route: bytes, wish: Borrow, now_s: float) -> bool:
        """Returns whether the agents' orders may have changed."""
        offer = wish.offer
        known = self._borrowers.get(offer.id) if offer else None
        if known and known.offer == offer and known.wish.most == wish.most:
            is_news = known.wish != wish
            # Its connection may be a new one.
            known.route, known.wish, known.heard_s = route, wish, now_s
            return is_news
        is_news = self.release(route)
        if offer and not known and len(self._borrowers) < MAX_BORROWERS:
            self._borrowers[offer.id] = _Borrower(route, offer, wish, now_s)
            is_news = self._is_stale = True
        return is_news

    def release(self, route: bytes) -> bool:
        return self._keep({id: each for id, each in self._borrowers.items() if each.route != route})

    def expire(self, now_s: float) -> bool:
        alive = self._borrowers.items()
        return self._keep({id: each for id, each in alive if now_s - each.heard_s < LAPSE_S})

    def share(self, nodes: Sequence[Node]) -> bool:
        """Equal shares, as far as each is wanted. Returns whether anything was shared anew."""
        offered = {
            node.name: node.hello.workers for node in nodes if node.hello and node.hello.workers
        }
        if offered == self._offered and not self._is_stale:
            return False
        self._offered, self._is_stale = offered, False
        free, due = Counter(offered), self._fair_counts(sum(offered.values()))
        # A worker stays where it is if it can, since moving one costs its chunk and a new start.
        for id, borrower in self._borrowers.items():
            borrower.shares = _take(borrower.shares & free, due[id])
            free -= borrower.shares
        for id, borrower in self._borrowers.items():
            added = _take(free, due[id] - borrower.shares.total())
            borrower.shares += added
            free -= added
        return True

    def loans_for(self, node: str) -> tuple[Loan, ...]:
        return tuple(
            Loan(each.offer.for_node(node), each.shares[node], each.wish.dismissed)
            for each in self._borrowers.values()
            if each.shares[node]
        )

    def holders(self, node: str) -> list[bytes]:
        """The programs that have workers there."""
        return [each.route for each in self._borrowers.values() if each.shares[node]]

    def nodes_of(self, route: bytes) -> list[str]:
        return [
            name
            for each in self._borrowers.values()
            if each.route == route
            for name in +each.shares
        ]

    def wish_for(self, node: str, now_s: float) -> tuple[int, ...] | None:
        """A frequency for each kind of core, if one program has the node and wants to steer it."""
        holders = [each for each in self._borrowers.values() if each.shares[node]]
        if len(holders) != 1 or now_s - holders[0].heard_s > self._timeouts.silence_s:
            return None
        return holders[0].wish.freqs_khz.get(node)

    def answer(self, route: bytes, nodes: Mapping[str, Node]) -> Lent:
        offered = sum(self._offered.values())
        borrower = next((each for each in self._borrowers.values() if each.route == route), None)
        if borrower is None:
            return Lent(0, offered, self._host, timeouts=self._timeouts)
        reports = [
            (name, each)
            for name in borrower.shares
            if (report := nodes[name].report)
            for each in report.loans
            if each.id == borrower.offer.id
        ]
        return Lent(
            sum(borrower.shares.values())
            - sum(borrower.shares[name] for name, each in reports if each.problem),
            offered,
            self._host,
            tuple(death for _, each in reports for death in each.deaths)[-MAX_DEATHS:],
            tuple(each.problem for _, each in reports if each.problem)[:10],
            self._timeouts,
        )

    def _keep(self, borrowers: dict[str, _Borrower]) -> bool:
        is_news = len(borrowers) != len(self._borrowers)
        self._borrowers, self._is_stale = borrowers, self._is_stale or is_news
        return is_news

    def _fair_counts(self, left: int) -> dict[str, int]:
        """One each, in the order of arrival. Of the rest, what some leave goes to the others."""
        counts = {id: int(place < left) for place, id in enumerate(self._borrowers)}
        left -= sum(counts.values())
        wanted = {id: (each.wish.most or left + 1) - 1 for id, each in self._borrowers.items()}
        for served, id in enumerate(sorted(wanted, key=wanted.__getitem__)):
            more = min(wanted[id], -(-left // (len(wanted) - served)))
            counts[id] += more
            left -= more
        return counts


def _take(supply: Counter[str], count: int) -> Counter[str]:
    """Node by node, so that programs share as few nodes as can be."""
    taken: Counter[str] = Counter()
    for node, available in supply.items():
        if count > 0:
            taken[node] = min(available, count)
            count -= taken[node]
    return taken
