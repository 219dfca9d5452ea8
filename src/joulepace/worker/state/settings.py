"""Gives a worker the settings of the caller's interpreter, from `pool/shipping/settings.py`."""

import contextlib
import decimal
import locale
import logging
import os
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from joulepace.worker.state.forwarding import Forwarder


class SettingsApplier:
    """Applies each setting when the caller changes it, so what an initializer has set stays."""

    def __init__(self, forwarder: Forwarder, own_environ: dict[str, str], is_local: bool) -> None:
        """Put a variable that the caller no longer sets back to its value in `own_environ`."""
        self._applied: dict[str, Any] = {}
        self._own_environ = own_environ
        self._given_environ = dict(os.environ) if is_local else {}
        self._appliers: dict[str, Callable[[Any], object]] = {
            "directory": os.chdir,
            "path": lambda path: sys.path.__setitem__(slice(None), path),
            "argv": lambda argv: setattr(sys, "argv", argv),
            "environ": self._set_environ,
            "time_zone": lambda _: time.tzset(),
            "locale": _set_locale,
            "recursion_limit": sys.setrecursionlimit,
            "max_digits": sys.set_int_max_str_digits,
            "float_errors": _set_float_errors,
            "print_options": _set_print_options,
            "decimal": _set_decimal,
            "log_levels": _set_log_levels,
            "warning_filters": forwarder.set_filters,
        }
        self._undone: Collection[str] = self._appliers.keys()

    def apply(self, settings: Mapping[str, Any]) -> None:
        """Apply those of the settings that differ from the last ones."""
        for name, value in settings.items():
            if self._applied.get(name) != value:
                self._appliers[name](value)
                self._applied[name] = value

    def keep_own(self) -> None:
        """Note that an initializer has run, whose settings are to outlast later imports."""
        self._undone = ("warning_filters",)

    @contextlib.contextmanager
    def despite_imports(self) -> Iterator[None]:
        """Undo what modules set as they load in a block, since the caller may have changed it."""
        module_count = len(sys.modules)
        environ = {name: os.environ[name] for name in self._given_environ if name in os.environ}
        yield
        if len(sys.modules) != module_count:
            os.environ.update(environ.items() - os.environ.items())
            for name in self._applied.keys() & self._undone:
                self._appliers[name](self._applied[name])

    def _set_environ(self, environ: dict[str, str]) -> None:
        for name in self._given_environ.keys() - environ.keys():
            if name in self._own_environ:
                os.environ[name] = self._own_environ[name]
            else:
                os.environ.pop(name, None)
        os.environ.update(environ.items() - self._given_environ.items())
        self._given_environ = environ


def _set_locale(name: str) -> None:
    # Another machine may lack it.
    with contextlib.suppress(locale.Error):
        locale.setlocale(locale.LC_ALL, name)


def _set_float_errors(actions: dict[str, Any]) -> None:
    # The caller's own handler cannot be called from here.
    np.seterr(**{kind: "warn" if act in ("call", "log") else act for kind, act in actions.items()})


def _set_print_options(options: dict[str, Any]) -> None:
    known = np.get_printoptions()
    np.set_printoptions(**{name: value for name, value in options.items() if name in known})


def _set_decimal(fields: dict[str, Any]) -> None:
    traps = [getattr(decimal, name) for name in fields["traps"]]
    arguments: dict[str, Any] = {**fields, "traps": traps}
    decimal.setcontext(decimal.Context(**arguments))


def _set_log_levels(levels: dict[str, Any]) -> None:
    for name in levels["loggers"].keys() | logging.root.manager.loggerDict.keys():
        logging.getLogger(name).setLevel(levels["loggers"].get(name, logging.NOTSET))
    logging.root.setLevel(levels["root"])
    logging.disable(levels["disabled"])
