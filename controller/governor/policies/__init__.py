"""The table of policies."""

from collections.abc import Callable
from functools import partial
from random import Random

from joulepace.controller.governor.policies.base import Policy, PolicyConfig
from joulepace.controller.governor.policies.feedback import Pegasus, Pid
from joulepace.controller.governor.policies.model.policy import ModelPolicy
from joulepace.controller.governor.policies.q_learning import QLearner

POLICIES: dict[str, Callable[[PolicyConfig, Random], Policy]] = {
    "model": lambda task, rng: ModelPolicy(task),
    "isit-tql": partial(QLearner, borrows=True, probes=True),
    "itlt": partial(QLearner, borrows=True),
    "islt": partial(QLearner, probes=True),
    "aes": QLearner,
    "ce": partial(QLearner, counter=True),
    "pid": lambda task, rng: Pid(task),
    "pegasus": lambda task, rng: Pegasus(task),
    "performance": lambda task, rng: Policy(task),
}
