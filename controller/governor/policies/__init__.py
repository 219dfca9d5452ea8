"""This table names the policies. A new one is a subclass of `base.Policy` and a line here."""

from joulepace.controller.governor.policies.base import Policy
from joulepace.controller.governor.policies.feedback import Pegasus, Pid
from joulepace.controller.governor.policies.model.policy import ModelPolicy
from joulepace.controller.governor.policies.performance import Performance
from joulepace.controller.governor.policies.q_learning import Aes, Ce, IsitTql, Islt, Itlt

POLICIES: dict[str, type[Policy]] = {
    "model": ModelPolicy,
    "isit-tql": IsitTql,
    "itlt": Itlt,
    "islt": Islt,
    "aes": Aes,
    "ce": Ce,
    "pid": Pid,
    "pegasus": Pegasus,
    "performance": Performance,
}


def parking_policies() -> list[str]:
    """Return the names of the policies that can park nodes."""
    return [name for name, policy in POLICIES.items() if policy.can_park]
