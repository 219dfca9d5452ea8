"""Holds the `performance` policy, against which savings are measured."""

from joulepace.controller.governor.policies.base import Decision, Policy


class Performance(Policy):
    """This policy always runs the highest frequency."""

    def best_known(self, load: float) -> Decision:
        return Decision(self.config.top, "full speed")
