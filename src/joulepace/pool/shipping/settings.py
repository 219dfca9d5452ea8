"""Reads the settings of the caller's interpreter, which `worker/state/settings.py` applies."""

import contextlib
import decimal
import functools
import locale
import logging
import operator
import os
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from joulepace.pool.shipping._sender import Snapshot
from joulepace.worker.payloads import safe
from joulepace.worker.process import inheritable_environ
from joulepace.worker.protocol._packets import NO_PAYLOAD, Payload

# Any change of any logger's level empties every logger's cache, and so this one's.
_levels_probe = logging.getLogger(__name__)


class SettingsTracker:
    """Packs the settings anew only when its snapshot says that they may have changed."""

    def __init__(self, shares_machine: bool) -> None:
        self._shares_machine = shares_machine
        self._payload = NO_PAYLOAD

    def capture(self) -> tuple[Payload, Snapshot]:
        """Return the settings, as the same object until they change, and a snapshot of them."""
        snapshot = Snapshot()
        settings = _interpreter_settings(snapshot) | _number_settings(snapshot)
        settings |= _reporting_settings(snapshot)
        if self._shares_machine:
            settings |= _paths(snapshot)
        else:
            # Another machine has its own PATH and HOME, and is not to see our secrets.
            settings["environ"] = dict(settings["environ"].items() - _environ_at_start().items())
        frames = safe.pack(settings)
        if frames != self._payload.frames:
            self._payload = Payload(frames)
        return self._payload, snapshot


def _interpreter_settings(snapshot: Snapshot) -> dict[str, Any]:
    snapshot.expect_same_process_state()
    if "CS_GNU_LIBC_VERSION" not in os.confstr_names:
        # Another C library may put a variable's new value where the old one was.
        _watched(snapshot, os.environ.copy)
    snapshot.expect_entry(vars(time), "tzname", time.tzname)
    return {
        "argv": list(map(str, _watched_list(snapshot, sys, "argv"))),
        "environ": inheritable_environ(),
        "time_zone": time.tzname,
        "locale": locale.setlocale(locale.LC_ALL),
        "recursion_limit": _watched(snapshot, sys.getrecursionlimit),
    }


def _paths(snapshot: Snapshot) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "path": list(map(os.fsdecode, _watched_list(snapshot, sys, "path")))
    }
    # If the directory has been deleted, the workers stay where they are.
    with contextlib.suppress(OSError):
        settings["directory"] = os.fsencode(Path.cwd())
    return settings


def _number_settings(snapshot: Snapshot) -> dict[str, Any]:
    # NumPy 2 keeps these in private variables, which are far faster to read than its functions.
    for module, name, read in (
        ("numpy._core.umath", "_extobj_contextvar", np.geterr),
        ("numpy._core.printoptions", "format_options", np.get_printoptions),
    ):
        variable = getattr(sys.modules.get(module), name, None)
        _watched(snapshot, variable.get if variable else read)
    context = _watched(snapshot, decimal.getcontext)
    fields = {
        name: getattr(context, name) for name in ("prec", "rounding", "Emin", "Emax", "clamp")
    }
    read_fields = operator.attrgetter(*fields, "traps")
    # Traps are a view of their context, which must outlive them.
    snapshot.keep(copy := context.copy())
    snapshot.expect(functools.partial(read_fields, context), read_fields(copy))
    print_options = np.get_printoptions().items()
    return {
        "max_digits": _watched(snapshot, sys.get_int_max_str_digits),
        "float_errors": np.geterr(),
        "print_options": {
            name: value for name, value in print_options if isinstance(value, int | str)
        },
        "decimal": fields | {"traps": [kind.__name__ for kind, on in context.traps.items() if on]},
    }


def _reporting_settings(snapshot: Snapshot) -> dict[str, Any]:
    # A cache that was emptied gets a new mark, so that no older snapshot takes it for its own.
    cache = _levels_probe._cache  # type: ignore[attr-defined]
    snapshot.expect_entry(cache, "mark", cache.setdefault("mark", object()))
    loggers = dict(logging.root.manager.loggerDict)
    levels = {name: getattr(logger, "level", logging.NOTSET) for name, logger in loggers.items()}
    return {
        "log_levels": {
            "root": logging.root.level,
            "disabled": logging.root.manager.disable,
            "loggers": {name: level for name, level in levels.items() if level},
        },
        "warning_filters": [
            (
                action,
                _pattern(text),
                (category.__module__, category.__name__),
                _pattern(module),
                line,
            )
            for action, text, category, module, line in _watched_list(snapshot, warnings, "filters")
        ],
    }


def _pattern(pattern: Any) -> str:
    """Return a filter's pattern as text. Python's own filters have a whole name in its place."""
    if isinstance(pattern, str):
        return f"{pattern}$"
    return "" if pattern is None else str(pattern.pattern)


def _watched(snapshot: Snapshot, read: Any) -> Any:
    value = read()
    snapshot.expect(read, value)
    return value


def _watched_list(snapshot: Snapshot, module: Any, name: str) -> Any:
    value = getattr(module, name)
    snapshot.expect_entry(vars(module), name, value)
    if type(value) is list:
        snapshot.expect_same_items(value)
    return value


@functools.cache
def _environ_at_start() -> dict[str, str]:
    entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}
