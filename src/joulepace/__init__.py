"""Spend no more energy and time than the work needs.

The names in `__all__`, with `qtm.run` and `qtm.Result`, are the whole Python interface. They load
on first use, so that the agent never pays for NumPy.
"""

import importlib
from typing import TYPE_CHECKING

from joulepace import _former_modules

if TYPE_CHECKING:
    from joulepace import qtm as qtm
    from joulepace.agent.measurement import Measurement, measure
    from joulepace.common.errors import InputError, JoulepaceError, WorkerError
    from joulepace.pool.joblib_backend import register_joblib
    from joulepace.pool.loop import Loop
    from joulepace.pool.pool import Pool
    from joulepace.pool.scheduling.selectors.base import Run, Selector
    from joulepace.pool.scheduling.techniques.base import Technique, Timing, Turn
    from joulepace.pool.stats import LoopStats, PoolStats

__all__ = [
    "InputError",
    "JoulepaceError",
    "Loop",
    "LoopStats",
    "Measurement",
    "Pool",
    "PoolStats",
    "Run",
    "Selector",
    "Technique",
    "Timing",
    "Turn",
    "WorkerError",
    "measure",
    "register_joblib",
]

_MODULES = {
    "InputError": "joulepace.common.errors",
    "JoulepaceError": "joulepace.common.errors",
    "Loop": "joulepace.pool.loop",
    "LoopStats": "joulepace.pool.stats",
    "Measurement": "joulepace.agent.measurement",
    "Pool": "joulepace.pool.pool",
    "PoolStats": "joulepace.pool.stats",
    "Run": "joulepace.pool.scheduling.selectors.base",
    "Selector": "joulepace.pool.scheduling.selectors.base",
    "Technique": "joulepace.pool.scheduling.techniques.base",
    "Timing": "joulepace.pool.scheduling.techniques.base",
    "Turn": "joulepace.pool.scheduling.techniques.base",
    "WorkerError": "joulepace.common.errors",
    "measure": "joulepace.agent.measurement",
    "register_joblib": "joulepace.pool.joblib_backend",
}

_former_modules.install()


def __getattr__(name: str) -> object:
    if name == "qtm":
        return importlib.import_module("joulepace.qtm")
    if name not in _MODULES:
        raise AttributeError(f"module 'joulepace' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "qtm"]
