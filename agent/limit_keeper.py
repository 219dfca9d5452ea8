"""Keeps a node to its power limit, with or without a controller."""

import logging
import math
from typing import Protocol

from joulepace.agent.ceiling import Ceiling
from joulepace.agent.lease import Lease
from joulepace.agent.stored_limit import STRICTEST, StoredLimit, next_to_store
from joulepace.common.errors import InputError
from joulepace.wire.agent_messages import Orders
from joulepace.wire.power_limit import LimitReport, PowerLimit
from joulepace.wire.power_limiter import STEP_S, NodeState, PowerLimiter
from joulepace.wire.timeouts import DEFAULT_TIMEOUTS

log = logging.getLogger(__name__)

# The controller passes on a meter's reading about this often, and after so long it is too old.
METERED_STEP_S = 1.0
MAX_METERED_AGE_S = 2.5
# The ceiling is checked this often, in case another program has moved it.
CHECK_EVERY_S = 1.0


class Gauge(Protocol):
    """What a keeper needs to know about its node."""

    refresh_s: float
    lowest_speed: float

    def take(self, span_s: float, has_batch: bool) -> NodeState:
        """Return what the node has done since the last call."""

    def restart(self) -> None:
        """Begin anew, so that the next `take` is about the present."""


class LimitKeeper:
    """Runs a `PowerLimiter` on the node's readings, and sets the ceiling that it asks for.

    A limit begins with orders, or at the start with a file from an earlier run. It ends on
    `Orders.lifts_limit`, or when `joulepace restore` has removed that file.
    """

    def __init__(self, ceiling: Ceiling, lease: Lease, gauge: Gauge, now_s: float) -> None:
        """Take up the limit that is on disk, if any. `ceiling` must have been recovered."""
        self._ceiling = ceiling
        self._file = ceiling.limit_file
        self._lease = lease
        self._gauge = gauge
        self._timeouts = DEFAULT_TIMEOUTS
        self._limiter: PowerLimiter | None = None
        self._budget = ""
        self._is_metered = False
        self._metered_w: float | None = None
        self._period_s = max(STEP_S, gauge.refresh_s)
        self._stored: StoredLimit | None = None
        self._file_problem: str | None = None
        self._set_khz: list[int] = []
        self._ordered_s = self._check_due_s = self._store_due_s = -math.inf
        self._stored_s = self._stepped_s = self._watched_s = now_s
        self._step_due_s = now_s + self._period_s
        self._problems: list[str] = []
        self._resume()

    @property
    def max_w(self) -> float:
        """The limit, which is infinite while none stands."""
        return self._limiter.max_w if self._limiter else math.inf

    @property
    def batch_share(self) -> float | None:
        """The share of the time for which workers may run, or None without a limit."""
        return self._limiter.batch_share if self._limiter else None

    @property
    def problems(self) -> list[str]:
        return [*self._problems, *self._ceiling.problems]

    def report(self) -> LimitReport | None:
        return self._limiter.report() if self._limiter else None

    def on_orders(self, orders: Orders, now_s: float) -> None:
        """Take up the limit in valid orders, or lift the standing one."""
        self._notice_restore()
        self._timeouts = orders.timeouts
        if orders.limit:
            self._take_limit(orders.limit, now_s)
        elif orders.lifts_limit and self._limiter:
            self._lift("the controller")

    def on_time(self, now_s: float, has_batch: bool) -> float:
        """Do what is due, and return the time at which to call again."""
        self._notice_restore()
        if not self._limiter:
            if self._ceiling.needs_lifting and now_s >= self._check_due_s:
                self._check_due_s = now_s + CHECK_EVERY_S
                self._ceiling.lift()
            return math.inf
        if now_s - self._watched_s >= self._timeouts.silence_s:
            # After a freeze, the ceiling that shows may be the watchdog's, and is not the user's.
            self._set_ceiling(self._limiter.speed_share, now_s, heeds_user=False)
        if now_s - self._watched_s >= self._timeouts.heartbeat_s / 2:
            self._watched_s = now_s
            self._lease.renew_watchdog(self._timeouts)
        if now_s >= self._step_due_s:
            self._step(self._limiter, self._read(now_s, has_batch), now_s)
        return min(self._step_due_s, now_s + STEP_S)

    def close(self, now_s: float) -> None:
        """Leave the board under the safe ceiling, since nothing will watch its power any more."""
        self._notice_restore()
        if self._limiter:
            was_frozen = now_s - self._watched_s >= self._timeouts.silence_s
            self._set_ceiling(self._limiter.safe_speed_share, now_s, heeds_user=not was_frozen)
            self._store(self._limiter, now_s, is_last=True)
            log.warning(
                "the ceiling of the budget %s stays until `joulepace restore`", self._budget
            )

    def _resume(self) -> None:
        try:
            self._stored = self._file.load()
        except InputError as error:
            self._stored = STRICTEST
            self._file_problem = f"{error}; so the lowest frequency is held"
        if stored := self._stored:
            log.info("keeping to %.3g W of the budget %s, as before", stored.max_w, stored.budget)
            self._budget, self._is_metered = stored.budget, stored.is_metered
            lowest_speed = self._gauge.lowest_speed
            self._limiter = PowerLimiter(stored.max_w, lowest_speed, stored.safe_speed_share)

    def _take_limit(self, limit: PowerLimit, now_s: float) -> None:
        self._budget = limit.budget
        self._ordered_s = now_s
        self._metered_w = limit.metered_w
        self._is_metered = limit.metered_w is not None
        self._period_s = max(STEP_S, self._gauge.refresh_s)
        if self._is_metered:
            # A second step on the same reading would correct the same excess twice.
            self._period_s = max(METERED_STEP_S, limit.meter_refresh_s)
        if self._limiter:
            self._limiter.set_limit(limit.max_w)
            self._store(self._limiter, now_s)
            return
        log.info("keeping to %.3g W of the budget %s", limit.max_w, limit.budget)
        self._gauge.restart()
        self._stepped_s = self._watched_s = now_s
        self._lease.renew_watchdog(self._timeouts)
        state = self._read(now_s, has_batch=False)
        is_within = state.power_w is not None and state.power_w <= limit.max_w
        self._limiter = PowerLimiter(limit.max_w, self._gauge.lowest_speed, float(is_within))
        # Before its first reading, the limiter would take the share that it starts at to be safe.
        self._step(self._limiter, state, now_s)

    def _read(self, now_s: float, has_batch: bool) -> NodeState:
        state = self._gauge.take(now_s - self._stepped_s, has_batch)
        self._stepped_s = now_s
        if not self._is_metered:
            return state
        is_fresh = now_s - self._ordered_s <= min(MAX_METERED_AGE_S, self._timeouts.silence_s)
        return state._replace(power_w=self._metered_w if is_fresh else None)

    def _step(self, limiter: PowerLimiter, state: NodeState, now_s: float) -> None:
        limiter.step(state)
        # The loss of a slow sensor is noticed as soon as that of a fast one.
        self._step_due_s = now_s + (STEP_S if state.power_w is None else self._period_s)
        has_moved = self._ceiling.freqs_khz(limiter.speed_share) != self._set_khz
        if has_moved and self._is_metered:
            # The meter must see the new ceiling, and the controller pass that on. An earlier step
            # would correct the same error again, and teach the limiter a wrong slope.
            self._step_due_s += METERED_STEP_S + STEP_S
        if has_moved or now_s >= self._check_due_s:
            self._set_ceiling(limiter.speed_share, now_s)
        self._store(limiter, now_s)
        self._update_problems(limiter, now_s)

    def _set_ceiling(self, speed_share: float, now_s: float, heeds_user: bool = True) -> None:
        freqs_khz = self._ceiling.freqs_khz(speed_share)
        self._check_due_s = now_s + CHECK_EVERY_S
        if freqs_khz == self._set_khz:
            self._ceiling.set(speed_share, heeds_user)
            return
        self._set_khz = freqs_khz
        with self._lease.interrupted():
            self._ceiling.set(speed_share, heeds_user)

    def _store(self, limiter: PowerLimiter, now_s: float, is_last: bool = False) -> None:
        # A damaged or newer file is left as it is, until the controller gives a limit again.
        if (
            self._stored is STRICTEST and self._ordered_s == -math.inf
        ) or now_s < self._store_due_s:
            return
        current = StoredLimit(
            self._budget, limiter.max_w, limiter.safe_speed_share, self._is_metered
        )
        record = next_to_store(
            self._stored, current, math.inf if is_last else now_s - self._stored_s
        )
        # The file may have been removed just now, and writing it would undo that.
        if not record or (self._stored and self._file.is_gone()):
            return
        try:
            self._file.store(record)
        except OSError as error:
            self._store_due_s = now_s + CHECK_EVERY_S
            self._file_problem = (
                f"cannot write {self._file.path}: {error.strerror}, so the power limit would not "
                "outlast a restart"
            )
        else:
            self._stored, self._stored_s, self._file_problem = record, now_s, None

    def _notice_restore(self) -> None:
        if self._stored and self._file.is_gone():
            self._lift("`joulepace restore`")

    def _lift(self, by_whom: str) -> None:
        self._limiter = self._stored = self._file_problem = None
        self._set_khz, self._problems = [], []
        try:
            self._file.remove()
        except OSError as error:
            self._problems = [
                f"cannot remove {self._file.path}: {error.strerror}, so the power limit would "
                "return at a restart"
            ]
        with self._lease.interrupted():
            self._ceiling.lift()
        log.info("%s has lifted the limit of the budget %s", by_whom, self._budget)

    def _update_problems(self, limiter: PowerLimiter, now_s: float) -> None:
        problems = [self._file_problem] if self._file_problem else []
        if limiter.is_blind:
            problems.append(
                f"it has no power reading, so it holds a safe ceiling for the budget {self._budget}"
            )
        if now_s - self._ordered_s >= self._timeouts.silence_s:
            problems.append(
                f"it keeps to its last limit of {limiter.max_w:.3g} W without a controller that "
                f"renews the budget {self._budget}; `joulepace restore` on the node lifts it"
            )
        for problem in problems:
            if problem not in self._problems:
                log.warning("%s", problem)
        self._problems = problems
