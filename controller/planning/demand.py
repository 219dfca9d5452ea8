"""Learns what one service needs: how many requests will come, and how many a node can take."""

from collections import deque
from collections.abc import Mapping, Sequence
from statistics import median

from joulepace.controller.governor.interval import NodeView
from joulepace.controller.governor.policies.base import Unqueued
from joulepace.controller.governor.traffic import LatencyTarget, Sample
from joulepace.controller.planning.costs import RequestCosts
from joulepace.controller.planning.forecast import LoadForecast
from joulepace.controller.planning.queueing import max_utilisation

# The times of unqueued requests are a median over so many good intervals. An overload skews them.
UNQUEUED_INTERVALS = 45
# The queueing formula is corrected by a factor, within these bounds.
MIN_CORRECTION = 0.02
MAX_CORRECTION = 1.15
# A miss between these shares of the predicted capacity shows that the formula promises too much.
# Below them it is more likely bad luck, unless it is the second in so many intervals.
SUSPECT_PRESSURES = (0.6, 1.0)
REPEAT_INTERVALS = 4
# The factor falls by these shares after a miss and after a repeated one.
MISS_CUT = 0.05
REPEATED_MISS_CUT = 0.25
# Up to 1, it grows by the first share in each interval that meets the target. It grows by the
# second, and beyond 1, if the load was above the predicted capacity.
RECOVERY = 0.0005
PROVEN_GROWTH = 0.01


class ServiceDemand:
    """The demand joins a service's forecast, its costs and a queueing formula.

    The formula knows only cores, so a service that runs out of something else, such as workers or
    its database, misses earlier than it says. Such misses lower a correction, until they stop.
    """

    def __init__(self, target: LatencyTarget, interval_s: float) -> None:
        self.forecast = LoadForecast(interval_s)
        self.costs = RequestCosts()
        self.interval_s = interval_s
        # By Little's law, this many requests were open on the mean in the last sample.
        self.open_requests = 0.0
        self._target = target
        self._unqueued: Unqueued | None = None
        self._recent_unqueued: deque[Unqueued] = deque(maxlen=UNQUEUED_INTERVALS)
        self._correction = 1.0
        self._cores: dict[str, int] = {}
        self._capacities_rps: dict[tuple[str, int], float] = {}
        self._ahead_s = interval_s
        self._in_flight = 0
        self._peak_pressure = 0.0
        self._was_overloaded = False
        self._recent_misses: deque[bool] = deque(maxlen=REPEAT_INTERVALS)

    @property
    def is_known(self) -> bool:
        """Return whether it can say how many nodes would meet the target. No number may."""
        is_reachable = self._unqueued and self._unqueued.statistic_ms < self._target.target_ms
        return bool(is_reachable and self.costs.by_make)

    def set_target(self, target: LatencyTarget) -> None:
        """Plan for another target from now on."""
        self._target = target
        self._capacities_rps = {}

    def set_lead_time(self, boot_s: float) -> None:
        """Note how long a parked node takes to serve again."""
        self._ahead_s = boot_s + self.interval_s / 2

    def peak_rps(self, headroom: float) -> float:
        """Return the rate that the serving nodes must be able to carry at full speed."""
        forecast = self.forecast
        backlog_rps = self._in_flight / self._ahead_s
        return max(forecast.peak_rps(self._ahead_s), headroom * forecast.level_rps) + backlog_rps

    def work_share(self, make: str) -> float:
        """Return the share of a node's CPU time at full speed that one request a second takes."""
        return self._cost_s(make) / self._cores.get(make, 1)

    def capacity_rps(self, make: str, nodes: int) -> float:
        """Return the rate at which one of so many nodes meets the target at full speed."""
        key = make, nodes
        if key not in self._capacities_rps:
            assert self._unqueued
            mean_ms, statistic_ms, variability = self._unqueued
            slowness = self.costs.slowness(make)
            unqueued = Unqueued(mean_ms * slowness, statistic_ms * slowness, variability)
            cores = self._cores.get(make, 1)
            # Other work may inflate the cost, but no request holds a core longer than it lasts.
            cost_s = min(self._cost_s(make), unqueued.mean_ms / 1000)
            limit = max_utilisation(self._target, unqueued, cost_s, cores, nodes)
            self._capacities_rps[key] = self._correction * limit / self.work_share(make)
        return self._capacities_rps[key]

    def observe(
        self,
        sample: Sample,
        span_s: float,
        nodes: Sequence[NodeView],
        served: Mapping[str, int],
        unix_s: float,
    ) -> None:
        """Take a sample of the serving nodes, and the balancer's count of requests for each."""
        self.forecast.observe(sample.arrivals, span_s, unix_s)
        self.costs.observe(nodes, sample.traffic.answered, span_s, served)
        self.open_requests = sample.traffic.answered_total_ms / 1000 / span_s
        self._in_flight = sample.in_flight
        makes = [node.make for node in nodes]
        self._cores.update(
            (make, max(node.cores, 1)) for make, node in zip(makes, nodes, strict=True)
        )
        if self.is_known and nodes:
            capacity_rps = sum(self.capacity_rps(make, len(nodes)) for make in makes)
            self._peak_pressure = max(self._peak_pressure, self.forecast.present_rps / capacity_rps)

    def end_interval(
        self, missed: bool, is_own_doing: bool, unqueued: Unqueued | None, unix_s: float
    ) -> None:
        """Learn from an interval. It `is_own_doing` if the plan had a part in its outcome."""
        self.forecast.end_interval(self._ahead_s, unix_s, lacked_nodes=missed and is_own_doing)
        self._correct(missed if is_own_doing else None)
        if unqueued and not missed:
            self._recent_unqueued.append(unqueued)
        if unqueued and self._recent_unqueued:
            unqueued = Unqueued(*map(median, zip(*self._recent_unqueued, strict=True)))
        self._unqueued = unqueued
        self._capacities_rps = {}
        self._peak_pressure = 0.0

    def _cost_s(self, make: str) -> float:
        """Return a make's cost. One that has not served yet is taken to be as slow as any."""
        return self.costs.by_make.get(make) or max(self.costs.by_make.values())

    def _correct(self, missed: bool | None) -> None:
        least, most = SUSPECT_PRESSURES
        # A queue that an overload has left behind is no fault of the formula.
        is_suspect = bool(missed) and self._peak_pressure < most and not self._was_overloaded
        self._was_overloaded = bool(missed) and self._peak_pressure >= most
        if is_suspect and any(self._recent_misses):
            self._correction *= 1 - REPEATED_MISS_CUT
        elif is_suspect and self._peak_pressure > least:
            self._correction *= 1 - MISS_CUT
        elif missed is False and self._peak_pressure > most:
            self._correction *= 1 + PROVEN_GROWTH
        elif not missed and self._correction < 1:
            self._correction *= 1 + RECOVERY
        self._correction = min(max(self._correction, MIN_CORRECTION), MAX_CORRECTION)
        self._recent_misses.append(is_suspect)
