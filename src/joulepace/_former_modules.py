"""Lets pickles of the first release load, although their classes have moved to other modules.

Programs pickle results and statistics, as `joblib.Memory` does, and a pickle names the module of
each class. The finder here supplies those modules when one is asked for, and costs nothing before.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_LOOPS = "joulepace.controller.loops"
# For each former module, where its classes are. An empty entry is a package on the way to one.
_MOVED: dict[str, dict[str, str]] = {
    _LOOPS: {},
    f"{_LOOPS}.energy": {},
    f"{_LOOPS}.energy.bill": {"NodeEnergy": "joulepace.pool.energy.usage"},
    f"{_LOOPS}.execution": {"LoopTimeoutError": "joulepace.pool.backends.base"},
    f"{_LOOPS}.pool": {"PoolStats": "joulepace"},
    f"{_LOOPS}.scheduler": {"LoopStats": "joulepace"},
    f"{_LOOPS}.selectors": {},
    f"{_LOOPS}.selectors.base": {"Run": "joulepace"},
    f"{_LOOPS}.techniques": {},
    f"{_LOOPS}.techniques.base": {"Timing": "joulepace", "Turn": "joulepace"},
    "joulepace.wire.errors": dict.fromkeys(
        ("InputError", "JoulepaceError", "WorkerError"), "joulepace"
    ),
    "joulepace.wire.schema": {"FieldError": "joulepace.common.schema"},
}


class _FormerModuleFinder:
    """Finds and loads the modules in `_MOVED`, for the import system."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in _MOVED:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for name, home in _MOVED[module.__name__].items():
            setattr(module, name, getattr(importlib.import_module(home), name))


def install() -> None:
    """Add the finder after Python's own, so that it is asked only for modules that do not exist."""
    sys.meta_path.append(_FormerModuleFinder())
