"""How long a selector's choice stands."""

import math
from typing import NamedTuple


class TrialWindow(NamedTuple):
    """The limits of a series of calls under one choice, which the selector gets as one `Run`.

    The window ends when either limit is reached.
    """

    max_calls: float = 1
    max_s: float = math.inf
