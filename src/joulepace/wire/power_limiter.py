"""Keeps one node to its `PowerLimit`. It does no I/O, so the agent and the simulator share it."""

from typing import NamedTuple

from joulepace.learning.power_fit import PowerFit, load_of
from joulepace.wire.power_limit import LimitReport, Shed

# The limiter takes a step this often, or as often as a slower sensor has a new reading.
STEP_S = 0.25
# Energy that was left unused may be spent later, up to this many seconds of the limit. That is 1%
# of a 10 s mean.
MAX_CREDIT_S = 0.1
# A limit that falls by this share, to below the mean power of the last second, is a cut.
CUT_SHARE = 0.02
# An excess is paid back within about this time. No more than so many seconds of the limit are owed,
# or a node that could not keep to one limit would be held back long after it was raised.
PAYBACK_S = 1.0
MAX_DEBT_S = 0.3
# In one step it corrects these shares of an excess and of a shortfall.
DOWN_GAIN = 0.7
UP_GAIN = 0.25
# The whole range of frequencies is taken to be worth at least this share of the limit.
MIN_RANGE_SHARE = 0.2
# Without a reading for this many steps, the sensor counts as lost.
BLIND_AFTER_STEPS = 4
# The fits remember about an hour.
MEMORY_STEPS = 15_000
# Their slope counts as measured once the load has varied this much. The safe ceiling then allows
# for work that draws this many times as much as the work that was seen.
MIN_LOAD_STDDEV = 0.05
SAFETY_FACTOR = 1.25
SAFE_SPEED_STEPS = 20


class NodeState(NamedTuple):
    """This is what a node did during one step."""

    power_w: float | None
    # This covers all its CPUs and all work, batch work included.
    busy_share: float
    # This is its frequency over its top frequency.
    speed: float
    # This says whether it has workers of a loop, running or paused.
    has_batch: bool
    span_s: float


class PowerLimiter:
    """The limiter turns a node's readings into a ceiling on its frequency and on its batch work.

    It is a proportional-integral controller on energy. An excess first takes `batch_share` down to
    0, and then `speed_share`. A shortfall gives them back in the opposite order. While there is no
    reading it allows no batch work, and holds `safe_speed_share`.
    """

    def __init__(self, max_w: float, lowest_speed: float, speed_share: float = 0.0) -> None:
        """Start at `speed_share`. `lowest_speed` is the node's lowest frequency over its top."""
        self.max_w = max_w
        # Batch work may have this share of the time that it would otherwise get.
        self.batch_share = 1.0 if speed_share == 1 else 0.0
        # The ceiling lies this far from the lowest frequency to the top.
        self.speed_share = speed_share
        self._lowest_speed = lowest_speed
        self._first_speed_share = speed_share
        self._first_max_w = max_w
        self._credit_j = self._mean_w = 0.0
        self._has_batch = False
        self._steps_without_reading = 0
        # The truth lies between a fixed voltage and one that rises with the frequency.
        self._fits = {exponent: PowerFit(MEMORY_STEPS) for exponent in (1.0, 3.0)}

    @property
    def is_blind(self) -> bool:
        """Return whether the sensor counts as lost."""
        return self._steps_without_reading >= BLIND_AFTER_STEPS

    @property
    def safe_speed_share(self) -> float:
        """Return the highest ceiling under which even a full load should keep to the limit."""
        if not self._fits[1.0].readings:
            return self._first_speed_share if self.max_w >= self._first_max_w else 0.0
        shares = (step / SAFE_SPEED_STEPS for step in range(SAFE_SPEED_STEPS, 0, -1))
        return next((share for share in shares if self._full_load_w(share) <= self.max_w), 0.0)

    def set_limit(self, max_w: float) -> None:
        """Keep to another limit from now on."""
        # What was saved under a higher limit would only delay a cut.
        if max_w < min(self._mean_w, (1 - CUT_SHARE) * self.max_w):
            self._credit_j = min(self._credit_j, 0.0)
        self.max_w = max_w

    def step(self, state: NodeState) -> None:
        """Take one step's readings, and update the two shares."""
        self._has_batch = state.has_batch
        if state.power_w is None:
            self._steps_without_reading += 1
            if self.is_blind:
                self.batch_share = 0.0
                self.speed_share = self.safe_speed_share
            return
        self._steps_without_reading = 0
        for exponent, fit in self._fits.items():
            fit.learn(load_of(state.busy_share, state.speed, exponent), state.power_w)
        self._mean_w += min(state.span_s, 1.0) * (state.power_w - self._mean_w)
        spare_w = self.max_w - state.power_w
        credit_j = min(self._credit_j + spare_w * state.span_s, MAX_CREDIT_S * self.max_w)
        self._credit_j = max(credit_j, -MAX_DEBT_S * self.max_w)
        error_w = spare_w + self._credit_j / max(PAYBACK_S, 4 * state.span_s)
        range_w = max(self._fits[3.0].rise_w, MIN_RANGE_SHARE * self.max_w, 1e-3)
        if error_w < 0:
            self._shed(-DOWN_GAIN * error_w / range_w, state.speed)
        else:
            # Credit excuses a burst, but is no reason to speed up beyond the limit.
            self._give_back(UP_GAIN * max(min(error_w, spare_w), 0.0) / range_w)

    def report(self) -> LimitReport:
        """Describe its state to the controller."""
        shed: Shed = "nothing"
        if self.speed_share < 1:
            shed = "frequency" if self.speed_share > 0 else "everything"
        elif self._has_batch and self.batch_share < 1:
            shed = "batch"
        return LimitReport(self.max_w, shed, self.speed_share, self.is_blind)

    def _shed(self, amount: float, speed: float) -> None:
        if self._has_batch:
            # Batch work that runs at a low frequency is worth less of the range.
            worth = max(speed**2, 0.1)
            left = self.batch_share * worth - amount
            self.batch_share = max(left / worth, 0.0)
            amount = max(-left, 0.0)
        else:
            self.batch_share = 0.0
        self.speed_share = max(self.speed_share - amount, 0.0)

    def _give_back(self, amount: float) -> None:
        beyond = self.speed_share + amount - 1
        self.speed_share = min(self.speed_share + amount, 1.0)
        self.batch_share = min(self.batch_share + max(beyond, 0.0), 1.0)

    def _full_load_w(self, speed_share: float) -> float:
        speed = self._lowest_speed + speed_share * (1 - self._lowest_speed)
        estimates_w = []
        for exponent, fit in self._fits.items():
            load = load_of(1.0, speed, exponent)
            if fit.load_stddev >= MIN_LOAD_STDDEV:
                estimates_w.append(fit.power_w(SAFETY_FACTOR * load))
            else:
                estimates_w.append(fit.proportional_w(load))
        return max(estimates_w)
