"""The control cycle of one service: samples and the time go in, a frequency comes out.

It decides when an interval ends and whether the policy may learn from it. It does no I/O.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from joulepace.controller.governor.policy import Decision, Outcome, Policy
from joulepace.controller.governor.traffic import Objective, Sample
from joulepace.controller.governor.window import LoadSignal, NodeView, Window

SAMPLES_PER_INTERVAL = 10
# With fewer requests, the mean recovered from HAProxy's averages is mostly rounding error.
MIN_ESTIMATED_REQUESTS = 100
# An interval that waits for that many is stretched by at most this factor.
MAX_STRETCH = 10

# Only "valid" intervals teach the policy.
Verdict = Literal["valid", "idle", "waking", "reload", "too-few", "nodes-changed", "watched"]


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


class Cycle:
    def __init__(
        self,
        policy: Policy,
        objective: Objective,
        interval_s: float,
        signal: LoadSignal = "connections",
        watch_only: bool = False,
    ) -> None:
        self.policy = policy
        # None until the source has been heard, and again while it is dead.
        self.decision: Decision | None = None
        self._objective = objective
        self._interval_s = interval_s
        self._signal = signal
        self._watch_only = watch_only
        self._window: Window | None = None
        self._load = 0.0
        self._resting = False

    @property
    def freq_khz(self) -> int | None:
        """What the nodes should run at. None leaves them to their own governor."""
        if self.decision is None or self._watch_only:
            return None
        return self.policy.task.freqs_khz[self.decision.action]

    def on_time(self, now_s: float) -> None:
        if self._window and now_s - self._window.end_s > dead_after_s(self._interval_s):
            self._window = self.decision = None

    def on_sample(self, sample: Sample, nodes: Sequence[NodeView], now_s: float) -> Interval | None:
        """Returns the interval that this sample has completed, if any."""
        self.on_time(now_s)
        window = self._window
        if window is None:
            # Its traffic may be of any age, so this sample only starts the clock.
            self._window = Window(now_s, self._signal)
            return None
        window.add(sample, nodes, now_s)
        interval = None
        if self.decision is None:
            # One sample says too little about the load to explore on.
            self._decide(window, explore=False)
        elif verdict := self._verdict(window, sample):
            interval = self._close(window, self.decision, verdict)
        else:
            return None
        self._window = Window(now_s, self._signal)
        return interval

    def _verdict(self, window: Window, sample: Sample) -> Verdict | None:
        """None while the interval goes on."""
        traffic = window.traffic
        if self._resting and (traffic.requests or sample.arrivals):
            return "waking"
        # Half a sample early, or jitter would add one to every other interval.
        if window.duration_s < self._interval_s * (1 - 0.5 / SAMPLES_PER_INTERVAL):
            return None
        if window.broken:
            return "reload"
        if not traffic.requests:
            if self._resting or not window.always_waiting:
                return "idle"
            if window.duration_s <= self._objective.target_ms / 1000:
                return None
        too_few = traffic.estimated and traffic.requests < MIN_ESTIMATED_REQUESTS
        if too_few and not self._objective.over_budget(traffic):
            return "too-few" if window.duration_s >= MAX_STRETCH * self._interval_s else None
        if self._watch_only:
            return "watched"
        return "valid" if window.steady_leases and window.ran_khz else "nodes-changed"

    def _close(self, window: Window, decision: Decision, verdict: Verdict) -> Interval:
        latency_ms = self._objective.latency_ms(window.traffic)
        if verdict in ("idle", "waking", "reload", "too-few"):
            # After a reload, or from a handful of requests, an estimate would mislead.
            latency_ms = None if window.traffic.estimated else latency_ms
        elif latency_ms is None:
            # A stuck node logs nothing: its requests have waited for the whole interval.
            latency_ms = window.duration_s * 1000
        load = self._load if window.load is None else window.load
        interval = Interval(
            duration_s=window.duration_s,
            verdict=verdict,
            load=load,
            requests=window.traffic.requests,
            failed=window.traffic.failed,
            latency_ms=latency_ms,
            target_ms=self._objective.target_ms,
            asked_khz=self.freq_khz,
            ran_khz=window.ran_khz,
            power_w=window.power_w,
            reason=decision.reason,
        )
        if verdict == "valid" and latency_ms is not None and window.ran_khz:
            ran_action = self._nearest_action(window.ran_khz)
            self.policy.learn(Outcome(self._load, decision, ran_action, latency_ms, load))
        if verdict == "idle":
            self.decision, self._resting = self.policy.rest(), True
        else:
            # If intervals keep being spoilt, a probe would be repeated for ever.
            self._decide(window, explore=verdict == "valid")
        return interval

    def _decide(self, window: Window, explore: bool) -> None:
        if window.load is not None:
            self._load = window.load
        self._resting = False
        choose = self.policy.choose if explore else self.policy.best_known
        self.decision = choose(self._load)

    def _nearest_action(self, freq_khz: int) -> int:
        freqs_khz = self.policy.task.freqs_khz
        return min(range(len(freqs_khz)), key=lambda action: abs(freqs_khz[action] - freq_khz))
