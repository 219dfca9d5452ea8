"""The table of policies."""

from collections.abc import Callable
from functools import partial
from random import Random

from joulepace.controller.governor.policy import Policy, Task
from joulepace.controller.governor.q_learner import QLearner

POLICIES: dict[str, Callable[[Task, Random], Policy]] = {
    "isit-tql": partial(QLearner, borrows=True, probes=True),
    "itlt": partial(QLearner, borrows=True),
    "islt": partial(QLearner, probes=True),
    "aes": QLearner,
    "ce": partial(QLearner, counter=True),
    "performance": lambda task, rng: Policy(task),
}
