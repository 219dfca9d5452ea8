"""Spend no more energy and time than the work needs.

The names in `__all__` and `joulepace.qtm.run` are the whole Python interface. They load on first
use, so that the agent never pays for NumPy.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from joulepace import qtm as qtm
    from joulepace.agent.measurement import measure
    from joulepace.common.errors import InputError, JoulepaceError, WorkerError
    from joulepace.pool.pool import Pool
    from joulepace.pool.scheduling.selectors.base import Selector
    from joulepace.pool.scheduling.techniques.base import Technique

__all__ = [
    "InputError",
    "JoulepaceError",
    "Pool",
    "Selector",
    "Technique",
    "WorkerError",
    "measure",
]

_HOMES = {
    "InputError": "joulepace.common.errors",
    "JoulepaceError": "joulepace.common.errors",
    "Pool": "joulepace.pool.pool",
    "Selector": "joulepace.pool.scheduling.selectors.base",
    "Technique": "joulepace.pool.scheduling.techniques.base",
    "WorkerError": "joulepace.common.errors",
    "measure": "joulepace.agent.measurement",
}


def __getattr__(name: str) -> object:
    if name == "qtm":
        return importlib.import_module("joulepace.qtm")
    if name not in _HOMES:
        raise AttributeError(f"module 'joulepace' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "qtm"]
