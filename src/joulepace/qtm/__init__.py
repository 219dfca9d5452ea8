"""The quantum trajectory method in one or two dimensions, on the public `Pool`."""

from joulepace.qtm.runner import run

__all__ = ["run"]
