"""Decides whether a service's policy or the boards' own governor runs its nodes."""

from random import Random
from typing import Literal

from joulepace.controller.governor.cycle import Interval
from joulepace.controller.governor.safety_net import HandBack, SafetyNet
from joulepace.controller.governor.trial import Assignment, Trial, TrialSettings

Mode = Literal["govern", "watch", "trial"]
# Only this policy has the safety net. The others are there to be compared, as they are published.
DEFAULT_POLICY = "model"


class Supervisor:
    """The supervisor combines a service's mode, its trial and its safety net. It does no I/O.

    Its caller stores each interval under `assignment`, passes it to `on_interval`, and then tells
    the control cycle whether to watch. A hand-back is part of what the policy's arm does, so it
    never changes the assignment: a trial must count the time in which the policy saved nothing.
    """

    def __init__(
        self, interval_s: float, rng: Random, safety_net: SafetyNet | None, last_block: int = 0
    ) -> None:
        """Start in the mode "govern". Blocks are numbered from the one after `last_block`."""
        self._interval_s = interval_s
        self._rng = rng
        self._safety_net = safety_net
        self._last_block = last_block
        self._mode: Mode = "govern"
        self._trial: Trial | None = None
        self._was_watching = False

    @property
    def assignment(self) -> Assignment:
        """Return the arm and the block of the open interval."""
        if self._trial:
            return self._trial.assignment
        return Assignment("baseline" if self._mode == "watch" else "policy")

    @property
    def hand_back(self) -> HandBack | None:
        """Return the hand-back that keeps the policy from the nodes, if there is one."""
        return self._safety_net.hand_back if self._safety_net and self._mode != "watch" else None

    @property
    def is_watching(self) -> bool:
        """Return whether the nodes are to run their own governor."""
        return self.assignment.arm == "baseline" or self.hand_back is not None

    def set_mode(self, mode: Mode, trial: TrialSettings) -> None:
        """Enter a mode. A trial starts a new block, even if one is running."""
        self._mode = mode
        self._trial = None
        if mode == "trial":
            self._trial = Trial(trial, self._interval_s, self._rng, self._last_block)

    def replace_safety_net(self, safety_net: SafetyNet | None) -> None:
        """Judge the policy afresh, since it or its target has changed."""
        self._safety_net = safety_net

    def on_interval(
        self, interval: Interval, now_s: float, is_restricted: bool = True, is_excused: bool = False
    ) -> None:
        """Take in the interval that has just ended, and decide who runs the next.

        The policy `is_restricted` if it had fewer nodes or frequencies than the governor would.
        Otherwise a miss at full speed is not held against it, since no governor is any faster.
        Nor is one that `is_excused` by a budget, which binds the governor too.
        """
        self._last_block = self.assignment.block or self._last_block
        if self._safety_net:
            could_be_faster = is_restricted or not interval.at_full_speed
            if not is_excused and (could_be_faster or self.is_watching or not _missed(interval)):
                self._judge(self._safety_net, interval, now_s)
            self._safety_net.on_time(now_s)
        self._was_watching = interval.asked_khz is None
        if self._trial:
            self._trial.on_interval(interval.duration_s, now_s)

    def _judge(self, safety_net: SafetyNet, interval: Interval, now_s: float) -> None:
        if interval.latency_ms is None:
            return
        missed = _missed(interval)
        if not self.is_watching:
            safety_net.on_policy_interval(missed, now_s)
        # The governor's first interval inherits the policy's queues and parked nodes.
        elif self._was_watching and self.assignment.arm == "baseline":
            safety_net.on_baseline_interval(missed)
        elif self._was_watching:
            safety_net.on_handed_back_interval(missed, now_s)


def _missed(interval: Interval) -> bool:
    return (interval.latency_ms or 0.0) > interval.target_ms
