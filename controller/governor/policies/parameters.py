"""Defines the Q-learners' parameters, which docs/configuration.md describes."""

from dataclasses import dataclass
from typing import Annotated, Literal

from joulepace.common.schema import Rule, Share, between, whole

Rate = Annotated[float, Rule("a number above 0, up to 1", lambda value: 0 < value <= 1)]
Discount = Annotated[float, Rule("a number from 0 to below 1", lambda value: 0 <= value < 1)]
Scale = Annotated[float, between(1e-6, 1e6)]
Count = Annotated[int, whole(1, 100)]


@dataclass(frozen=True)
class LearningSettings:
    """These are the keys of `[service.learning]`, with the ISIT-TQL paper's names and defaults."""

    # These are the learning rate and the discount factor.
    alpha: Rate = 0.3
    gamma: Discount = 0.4
    # These shape the reward.
    beta0: Scale = 10.0
    beta1: Scale = 1.0
    slack_unit: Literal["ms", "s", "fraction"] = "ms"
    slack_floor: Annotated[float, between(0.001, 1)] = 0.1
    # Each state's range of load is wider than the last by this share.
    bin_growth: Share = 0.2
    # This sets how slowly CE's exploration decays.
    theta: Scale = 3.0
    # These set the softmax and the adaptive exploration of AES and the learners built on it.
    tau: Scale = 1.5
    sigma: Scale = 10.0
    delta: Rate | None = None
    initial_epsilon: Share = 1.0
    # These say which neighbours ITLT borrows from, and how it weights them.
    s_dst: Count = 2
    s_min: Count = 1
    c_epsilon: Share = 0.4
    theta_low: Scale = 1.0
    theta_high: Scale = 1.0
    one_sided_donors: bool = False
    # These say which actions ISLT probes, and how often.
    a_min: Count = 5
    a_skip: Annotated[int, whole(0, 100)] = 1
    n_times: Count = 2
