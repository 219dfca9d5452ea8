"""Runs the quantum trajectory method (QTM) in 1-D or 2-D, on the public `Pool`.

`run` propagates a wave packet and returns a `Result`. docs/qtm.md states the method.
"""

from joulepace.qtm.result import Result
from joulepace.qtm.runner import run

__all__ = ["Result", "run"]

# Reprs, pickles and documentation then name the public path, which does not change.
Result.__module__ = __name__
