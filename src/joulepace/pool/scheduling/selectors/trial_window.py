"""Defines the trial window, which is the series of calls for which a selector's choice stands."""

import math
from typing import NamedTuple


class TrialWindow(NamedTuple):
    """Limits a series of calls under one choice, which the selector gets as one `Run`.

    One quick call says little, and asking a selector after each would slow the loop down. The
    window ends when either limit is reached.
    """

    max_calls: float = 1
    max_s: float = math.inf
