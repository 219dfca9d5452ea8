"""Hands the log records and warnings that workers forward to this process's own handlers."""

import contextlib
import io
import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from joulepace.worker.payloads import remote_errors, safe
from joulepace.worker.protocol.frames import Frames
from joulepace.worker.state.forwarding import describe_handler, handlers_of

# Python shows a warning once for each place, and notes that in the module where the place is.
_REGISTRY_OF_OTHER_MODULES: dict[Any, Any] = {}


def handle_forwarded(frames: Frames) -> None:
    """Act on the payload of a `Forwarded` message."""
    for item in safe.unpack(frames):
        if "record" in item:
            _handle(logging.makeLogRecord(item["record"]), item["handled_by"])
        else:
            _warn(item["warning"], item["classes"], item["place"])


@contextlib.contextmanager
def silence() -> Iterator[None]:
    """Drop what this thread logs, and what is printed or warned of, while a chunk is repeated."""
    thread = threading.get_ident()
    loggers = [logging.root, *list(logging.root.manager.loggerDict.values())]
    handlers = {handler for logger in loggers for handler in getattr(logger, "handlers", ())}
    handlers.add(logging.lastResort or logging.NullHandler())

    def is_from_other_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    with contextlib.ExitStack() as stack:
        for handler in handlers:
            handler.addFilter(is_from_other_thread)
            stack.callback(handler.removeFilter, is_from_other_thread)
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.callback(setattr, warnings, "showwarning", warnings.showwarning)
        warnings.showwarning = lambda *_, **__: None
        yield


def _handle(record: logging.LogRecord, handled_by: list[str]) -> None:
    logger = logging.getLogger(record.name)
    if not handled_by:
        logger.handle(record)
        return
    # A module that sets up a handler as it is imported has done so in the worker too.
    for handler in handlers_of(logger):
        if record.levelno >= handler.level and describe_handler(handler) not in handled_by:
            handler.handle(record)


def _warn(text: str, classes: list[tuple[str, str]], place: dict[str, Any]) -> None:
    category = next(
        (cls for cls in remote_errors.known_classes(classes) if issubclass(cls, Warning)), Warning
    )
    table = getattr(sys.modules.get(place["module"]), "__dict__", None)
    registry = table.setdefault("__warningregistry__", {}) if table else _REGISTRY_OF_OTHER_MODULES
    # The class may need other arguments than a text.
    warning = Warning.__new__(category)
    warning.args = (text,)
    warnings.warn_explicit(warning, category, registry=registry, **place)
