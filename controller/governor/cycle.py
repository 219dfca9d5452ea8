"""The control cycle of one service: samples and the time go in, a frequency comes out.

It decides when an interval ends and whether the policy may learn from it. It does no I/O.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from joulepace.controller.governor.interval import IntervalAccumulator, NodeView
from joulepace.controller.governor.policies.base import (
    Decision,
    IntervalOutcome,
    Observation,
    Policy,
)
from joulepace.controller.governor.traffic import FAILED_TARGETS, LatencyTarget, Sample, Traffic

SAMPLES_PER_INTERVAL = 10
# The most that rounding adds to estimated requests' summed time: 512 ms for each of three averages.
ESTIMATE_ERROR_MS = 1536
# An interval that waits for enough requests is stretched by at most this factor.
MAX_STRETCH = 10

# Only "valid" intervals teach the policy, and a "failing" one that full speed has cured.
Verdict = Literal[
    "valid", "failing", "stuck", "idle", "waking", "reload", "too-few", "nodes-changed", "watched"
]


@dataclass(frozen=True)
class Interval:
    duration_s: float
    verdict: Verdict
    load: float
    requests: int
    failed: int
    latency_ms: float | None
    target_ms: float
    asked_khz: int | None
    ran_khz: int | None
    power_w: float | None
    reason: str


def dead_after_s(interval_s: float) -> float:
    """How long a source may be silent. The floor keeps a busy machine from raising false alarms."""
    return max(interval_s / 2, 1.0)


class ControlCycle:
    def __init__(self, policy: Policy, interval_s: float, watch_only: bool = False) -> None:
        self.policy = policy
        # None until the source has been heard, and again while it is dead.
        self.decision: Decision | None = None
        self._interval_s = interval_s
        self._watch_only = watch_only
        self._window: IntervalAccumulator | None = None
        self._heard_s = self._changed_s = -math.inf
        self._load = 0.0
        self._resting = self._alarmed = False
        # A failing interval, until the next one tells whether its frequency was to blame.
        self._suspect: IntervalOutcome | None = None
        # What this interval's first decision did, if the guard has broken it off.
        self._rescued: IntervalOutcome | None = None

    @property
    def _objective(self) -> LatencyTarget:
        return self.policy.task.objective

    @property
    def freq_khz(self) -> int | None:
        """What the nodes should run at. None leaves them to their own governor."""
        if self.decision is None or self._watch_only:
            return None
        return self.policy.task.freqs_khz[self.decision.action]

    @property
    def is_calm(self) -> bool:
        """Whether the source is alive and requests are being answered."""
        return self.decision is not None and not self._alarmed

    def replace_policy(self, policy: Policy) -> None:
        """Go on at full speed, until the new policy has something to go on."""
        self.policy = policy
        self._suspect = self._rescued = None
        self._resting = False
        if self._window and self.decision:
            self._changed_s = self._heard_s
            self.decision = Decision(policy.task.top, "full speed, as the settings have changed")
            self._open_window(self._heard_s)

    def on_time(self, now_s: float) -> None:
        if self._window and now_s - self._heard_s > dead_after_s(self._interval_s):
            self._window = self.decision = self._suspect = None

    def on_sample(self, sample: Sample, nodes: Sequence[NodeView], now_s: float) -> Interval | None:
        """Returns the interval that this sample has completed, if any."""
        self.on_time(now_s)
        window, before_khz = self._window, self.freq_khz
        span_s, self._heard_s = now_s - self._heard_s, now_s
        if window is None:
            # Its traffic may be of any age, so this sample only starts the clock.
            self._open_window(now_s)
            return None
        # Such a sample counts towards the interval, but tells of the frequency before.
        lagging = now_s - self._changed_s <= sample.lag_s
        window.add(sample, nodes, now_s, lagging)
        serving = [node for node in nodes if node.serving]
        step = Observation(
            sample, span_s, serving, window.traffic, self._left_s(window), self._interval_s
        )
        usable = span_s > 0 and not (sample.broken or self._watch_only)
        if usable and not lagging:
            self.policy.observe(step)
        interval = None
        if self.decision is None:
            # One sample says too little about the load to explore on.
            self._alarmed = False
            self._decide(window, explore=False)
            self._open_window(now_s)
        elif not lagging and (verdict := self._verdict(window, sample)):
            interval = self._close(window, self.decision, verdict)
            self._open_window(now_s)
        elif usable and not self._alarmed and (not lagging or self.policy.is_fast):
            self._adjust(window, step, self.decision, lagging)
        if self.freq_khz != before_khz:
            self._changed_s = now_s
        return interval

    def _open_window(self, now_s: float) -> None:
        self._window = IntervalAccumulator(now_s, self.policy.task.signal)
        self._rescued = None

    def _left_s(self, window: IntervalAccumulator) -> float:
        """Intervals end on multiples of their length, so that others can tell where they lie."""
        due_s = math.ceil(window.start_s / self._interval_s + 0.5) * self._interval_s
        return due_s - window.end_s

    def _adjust(
        self, window: IntervalAccumulator, step: Observation, decision: Decision, lagging: bool
    ) -> None:
        self.decision = self.policy.adjust(step, decision)
        if lagging and self.decision.action < decision.action:
            self.decision = decision
        if self.decision.is_rescue and not decision.is_rescue and window.ran_khz:
            # It was going to miss, even if it had not yet.
            latency_ms = max(
                self._objective.latency_ms(each) or 0.0
                for each in (window.traffic, step.sample.traffic)
            )
            ran_action = self._nearest_action(window.ran_khz)
            self._rescued = IntervalOutcome(
                self._load, decision, ran_action, latency_ms, window.load or 0.0
            )

    def _verdict(self, window: IntervalAccumulator, sample: Sample) -> Verdict | None:
        """None while the interval goes on."""
        traffic = window.traffic
        if self._resting and (traffic.requests or sample.arrivals):
            return "waking"
        # Half a sample early, or jitter would add one to every other interval.
        if self._left_s(window) > self._interval_s * 0.5 / SAMPLES_PER_INTERVAL:
            return None
        if window.broken:
            return "reload"
        if not traffic.requests:
            if self._resting or not window.always_waiting:
                return "idle"
            # Nothing new came, so these may be WebSockets or downloads rather than victims.
            if not window.arrivals:
                return "stuck"
            if window.duration_s <= self._objective.target_ms / 1000:
                return None
        failing = not traffic.requests or self._objective.over_budget(traffic)
        if not failing and self._is_too_rough(traffic):
            return "too-few" if window.duration_s >= MAX_STRETCH * self._interval_s else None
        if self._watch_only:
            return "watched"
        if failing:
            return "failing"
        return "valid" if window.steady_leases else "nodes-changed"

    def _is_too_rough(self, traffic: Traffic) -> bool:
        """Whether an estimate needs more requests. A clear miss does not, and must not go on."""
        if not traffic.estimated or traffic.is_telling:
            return False
        least_total_ms = traffic.estimated_ms - ESTIMATE_ERROR_MS
        return least_total_ms <= self._objective.target_ms * traffic.estimated

    def _close(self, window: IntervalAccumulator, decision: Decision, verdict: Verdict) -> Interval:
        interval = Interval(
            duration_s=window.duration_s,
            verdict=verdict,
            load=self._load if window.load is None else window.load,
            requests=window.traffic.requests,
            failed=window.traffic.failed,
            latency_ms=self._latency_ms(window, verdict),
            target_ms=self._objective.target_ms,
            asked_khz=self.freq_khz,
            ran_khz=window.ran_khz,
            power_w=window.power_w,
            reason=decision.reason,
        )
        self._teach(interval, decision, window)
        self._alarmed = verdict in ("failing", "stuck")
        if verdict == "idle":
            self.decision, self._resting = self.policy.rest(), not self.policy.is_fast
        elif self._alarmed:
            self._load = interval.load
            self.decision = Decision(self.policy.task.top, f"full speed, as requests are {verdict}")
        else:
            # If intervals keep being spoilt, a probe would be repeated for ever.
            self._decide(window, explore=verdict == "valid")
        return interval

    def _latency_ms(self, window: IntervalAccumulator, verdict: Verdict) -> float | None:
        if window.traffic.estimated and verdict in ("waking", "reload", "too-few"):
            # After a reload, or from a handful of requests, an estimate would mislead.
            return None
        if not window.traffic.requests and verdict in ("failing", "watched"):
            # A stuck node logs nothing: requests came, and none was answered.
            return FAILED_TARGETS * self._objective.target_ms
        return self._objective.latency_ms(window.traffic)

    def _teach(self, interval: Interval, decision: Decision, window: IntervalAccumulator) -> None:
        """Failures that full speed does not cure are an outage. Learning from one would rule out
        each frequency in turn, and they would stay ruled out after it.
        """
        suspect, self._suspect = self._suspect, None
        if not (window.steady_leases and interval.ran_khz and interval.latency_ms is not None):
            return
        ran_action = self._nearest_action(interval.ran_khz)
        latency_ms = (
            self._objective.latency_ms(window.after_lag or Traffic()) or interval.latency_ms
        )
        whole = IntervalOutcome(self._load, decision, ran_action, latency_ms, interval.load)
        outcome = self._rescued or whole
        if interval.verdict == "valid":
            if suspect:
                self.policy.learn(suspect)
            self.policy.learn(outcome)
        elif interval.verdict == "failing" and outcome.decision.action != self.policy.task.top:
            self._suspect = outcome

    def _decide(self, window: IntervalAccumulator, explore: bool) -> None:
        if window.load is not None:
            self._load = window.load
        self._resting = False
        choose = self.policy.choose if explore else self.policy.best_known
        self.decision = choose(self._load)

    def _nearest_action(self, freq_khz: int) -> int:
        freqs_khz = self.policy.task.freqs_khz
        return min(range(len(freqs_khz)), key=lambda action: abs(freqs_khz[action] - freq_khz))
