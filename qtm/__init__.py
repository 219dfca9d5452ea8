"""The quantum trajectory method in one dimension, on the public `Pool`."""

from joulepace.qtm.runner import run

__all__ = ["run"]
