"""The table of policies."""

from collections.abc import Callable
from functools import partial
from random import Random

from joulepace.controller.governor.feedback import Pegasus, Pid
from joulepace.controller.governor.model.policy import ModelPolicy
from joulepace.controller.governor.policy import Policy, Task
from joulepace.controller.governor.q_learner import QLearner

POLICIES: dict[str, Callable[[Task, Random], Policy]] = {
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
