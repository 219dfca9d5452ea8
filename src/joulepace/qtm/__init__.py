"""The quantum trajectory method (QTM) in one or two dimensions, built on the public `Pool`.

`run` propagates a wave packet and returns a `Result`. docs/qtm.md states the method.
"""

from joulepace.qtm.result import Result
from joulepace.qtm.runner import run

__all__ = ["Result", "run"]

# Reprs, pickles and documentation then name the public path, which does not change.
Result.__module__ = __name__
