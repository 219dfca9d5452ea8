"""Learns the CPU time that a service's requests take on each make of node."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from joulepace.controller.governor.interval import NodeView
from joulepace.controller.governor.policies.model.rule_planner import CLOCK_EXPONENT

# A cost is a mean over about so many samples, or so many requests if those take longer.
MEMORY_SAMPLES = 40
MEMORY_REQUESTS = 200
MAX_MEMORY_SAMPLES = 2000
# It counts once it rests on this many requests.
MIN_REQUESTS = 20
# No request is taken to be cheaper than this, so that a capacity is always finite.
MIN_COST_S = 1e-5


@dataclass
class _Sums:
    core_s: float = 0.0
    requests: float = 0.0


class RequestCosts:
    """The costs are a request's core seconds at the top frequency, by make.

    Other work on a node is counted in, unless another service accounts for it, so a capacity errs
    on the low side.
    """

    def __init__(self) -> None:
        self.by_make: dict[str, float] = {}
        self._sums: defaultdict[str, _Sums] = defaultdict(_Sums)

    def slowness(self, make: str) -> float:
        """Return how many times as long a request takes on a make as on the fastest."""
        if len(self.by_make) < 2 or make not in self.by_make:
            return 1.0
        # As with a slower clock, a part of a request's time is waiting, which does not grow.
        return math.pow(self.by_make[make] / min(self.by_make.values()), CLOCK_EXPONENT)

    def observe(
        self, nodes: Sequence[NodeView], requests: int, span_s: float, served: Mapping[str, int]
    ) -> None:
        """Take a sample of the serving nodes. `served` says how the balancer shared the requests.

        If it is empty, the makes cannot be told apart, and all get the same cost.
        """
        if not (requests and all(node.leased and node.utilisation is not None for node in nodes)):
            return
        core_s: defaultdict[str, float] = defaultdict(float)
        counts: defaultdict[str, float] = defaultdict(float)
        for node in nodes:
            busy_cores = (node.utilisation or 0.0) * node.cores * node.cpu_share
            core_s[node.make] += busy_cores * span_s * node.speed**CLOCK_EXPONENT
            counts[node.make] += served.get(node.name, 0)
        shares = counts if any(counts.values()) else core_s
        total = sum(shares.values())
        changes = [
            self._learn(make, core_s[make], requests * (shares[make] / total if total else 1.0))
            for make in core_s
        ]
        # A deploy that makes requests dearer does so on the makes that are switched off too.
        for make in self.by_make.keys() - core_s.keys() if changes else ():
            change = fmean(changes)
            self.by_make[make] *= change
            self._sums[make].core_s *= change

    def _learn(self, make: str, core_s: float, requests: float) -> float:
        """Update one make's cost, and return the factor by which it has changed."""
        sums = self._sums[make]
        forgotten = min(1 / MEMORY_SAMPLES, max(requests / MEMORY_REQUESTS, 1 / MAX_MEMORY_SAMPLES))
        sums.core_s = (1 - forgotten) * sums.core_s + core_s
        sums.requests = (1 - forgotten) * sums.requests + requests
        if sums.requests < MIN_REQUESTS:
            return 1.0
        cost_s = max(sums.core_s / sums.requests, MIN_COST_S)
        change = cost_s / self.by_make.get(make, cost_s)
        self.by_make[make] = cost_s
        return change
