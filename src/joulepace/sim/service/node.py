"""Simulates one board apart from its requests: its power switch, its heat and its power limit."""

import bisect
import math
from dataclasses import dataclass

from joulepace.hal.mock import HEATING_C_PER_W, IDLE_C, THERMAL_LAG_S
from joulepace.sim.service.boards import SimBoard
from joulepace.wire.power_limiter import PowerLimiter

# The mainline device tree's first trip point takes two steps down at 70 C, until it is 10 C cooler.
TRIP_C = 70.0
RELEASE_C = 60.0
THROTTLED_STEPS = 2
# The rest are assumptions. A board in a rack runs this much warmer than one in the open.
RACK_RISE_C = 3.0
SHUTDOWN_S = 10.0
# Leakage adds this for each degree above idle.
LEAKAGE_W_PER_C = 0.004


@dataclass
class SimNode:
    """This is the state of one simulated board, apart from the requests that the engine holds."""

    name: str
    board: SimBoard
    # This multiplies the workload's costs.
    slowness: float
    # These are its weights in each service's balancer, which are 0 while it is out of service.
    weights: tuple[int, ...]
    # It is off or shutting down while this is infinite, and otherwise boots until then.
    up_at_s: float = 0.0
    down_at_s: float = 0.0
    temperature_c: float = IDLE_C + RACK_RISE_C
    throttled: bool = False
    # A lost node is off for good.
    lost: bool = False
    in_flight: int = 0
    # These say whether it has the workers of a loop, and whether those are paused.
    has_batch: bool = False
    is_batch_paused: bool = False
    limiter: PowerLimiter | None = None

    @property
    def leakage_w(self) -> float:
        return LEAKAGE_W_PER_C * (self.temperature_c - IDLE_C) if self.board.heats else 0.0

    @property
    def cap_index(self) -> int:
        """Return the index of the highest frequency that heat and its power limit allow."""
        freqs_khz = self.board.freqs_khz
        index = len(freqs_khz) - 1
        if self.throttled:
            index = max(index - THROTTLED_STEPS, 0)
        if self.limiter:
            ceiling_khz = freqs_khz[0] + self.limiter.speed_share * (freqs_khz[-1] - freqs_khz[0])
            index = min(index, bisect.bisect_right(freqs_khz, ceiling_khz) - 1)
        return index

    @property
    def batch_share(self) -> float:
        """Return the share of the idle CPU time that batch work takes."""
        if not self.has_batch or self.is_batch_paused:
            return 0.0
        return self.limiter.batch_share if self.limiter else 1.0

    def set_weight(self, service: int, weight: int) -> None:
        """Set its weight in one service's balancer."""
        self.weights = (*self.weights[:service], weight, *self.weights[service + 1 :])

    def set_in_flight(self, requests: int) -> None:
        """Note how many requests it is running or has queued."""
        self.in_flight = requests

    def set_batch(self, has_batch: bool, is_paused: bool) -> None:
        """Start or end the workers of a loop that never runs out of work."""
        self.has_batch = has_batch
        self.is_batch_paused = is_paused

    def set_limit(self, max_w: float) -> None:
        """Have it keep to a share of a budget, as its agent would."""
        freqs_khz = self.board.freqs_khz
        self.limiter = self.limiter or PowerLimiter(max_w, freqs_khz[0] / freqs_khz[-1], 1.0)
        self.limiter.set_limit(max_w)

    def power_off(self, now_s: float, for_good: bool = False) -> None:
        """Shut it down. A node that is lost goes dark at once."""
        if self.up_at_s < math.inf:
            self.down_at_s = now_s if for_good else now_s + SHUTDOWN_S
        self.up_at_s = math.inf
        self.lost = self.lost or for_good

    def wake(self, now_s: float) -> None:
        """Start booting once it has shut down, unless it is lost, up or booting already."""
        if not self.lost:
            self.up_at_s = min(self.up_at_s, max(now_s, self.down_at_s) + self.board.boot_s)

    def down_w(self, now_s: float) -> float:
        """Return its power while it is not up."""
        is_off = self.up_at_s == math.inf and now_s >= self.down_at_s
        return self.board.off_w if is_off else self.board.booting_w

    def slow_down(self, factor: float) -> None:
        """Multiply the cost of its requests."""
        self.slowness *= factor

    def heat(self, rails_w: float, span_s: float) -> None:
        """Move its temperature towards that at which this power settles, and throttle if hot."""
        if not self.board.heats:
            return
        settled_c = IDLE_C + RACK_RISE_C + HEATING_C_PER_W * rails_w
        share = -math.expm1(-span_s / THERMAL_LAG_S)
        self.temperature_c += (settled_c - self.temperature_c) * share
        self.throttled = self.temperature_c >= (RELEASE_C if self.throttled else TRIP_C)
