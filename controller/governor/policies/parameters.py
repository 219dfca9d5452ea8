"""`[service.learning]`, with the ISIT-TQL paper's defaults. See docs/configuration.md."""

from dataclasses import dataclass
from typing import Annotated, Literal

from joulepace.common.schema import Rule, Share, between, whole

Rate = Annotated[float, Rule("a number above 0, up to 1", lambda value: 0 < value <= 1)]
Discount = Annotated[float, Rule("a number from 0 to below 1", lambda value: 0 <= value < 1)]
Scale = Annotated[float, between(1e-6, 1e6)]
Count = Annotated[int, whole(1, 100)]


@dataclass(frozen=True)
class LearningSettings:
    alpha: Rate = 0.3
    gamma: Discount = 0.4
    # Reward
    beta0: Scale = 10.0
    beta1: Scale = 1.0
    slack_unit: Literal["ms", "s", "fraction"] = "ms"
    slack_floor: Annotated[float, between(0.001, 1)] = 0.1
    # States
    bin_growth: Share = 0.2
    # CE
    theta: Scale = 3.0
    # AES
    tau: Scale = 1.5
    sigma: Scale = 10.0
    delta: Rate | None = None
    initial_epsilon: Share = 1.0
    # ITLT
    s_dst: Count = 2
    s_min: Count = 1
    c_epsilon: Share = 0.4
    theta_low: Scale = 1.0
    theta_high: Scale = 1.0
    one_sided_donors: bool = False
    # ISLT
    a_min: Count = 5
    a_skip: Annotated[int, whole(0, 100)] = 1
    n_times: Count = 2
