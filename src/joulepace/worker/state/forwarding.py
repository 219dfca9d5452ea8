"""Sends a worker's log records and warnings to the caller's `pool/backends/relay.py`."""

import logging
import re
import socket
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_PLAIN_TYPES = (str, int, float, bool, bytes, type(None))


class Forwarder:
    """Takes over the logging and the warnings of this process.

    The caller's filters are matched by the names of classes, so that no worker has to import a
    package only because a filter mentions it.
    """

    def __init__(self, send: Callable[[list[dict[str, Any]]], object]) -> None:
        self._send = send
        self._waiting: deque[dict[str, Any]] = deque()
        self._thread = threading.get_ident()
        self._filters: list[Any] = []
        self._own_filters: list[Any] = []
        # A warning is sent once in each chunk, unless the caller wants to see it always.
        self._warned: set[tuple[Any, ...]] = set()
        # This says whether `end_chunk` has anything to do.
        self.has_work = False

    def install(self) -> None:
        """Begin to forward. A record still reaches any handlers that this process has itself."""
        call_handlers = logging.Logger.callHandlers

        def forward(logger: logging.Logger, record: logging.LogRecord) -> None:
            handled_by = [describe_handler(handler) for handler in handlers_of(logger)]
            self._forward(_record_to_data(record, handled_by))
            if handled_by:
                call_handlers(logger, record)

        logging.Logger.callHandlers = forward  # type: ignore[method-assign, assignment]
        warnings.showwarning = self._on_warning

    def set_filters(self, filters: list[Any]) -> None:
        """Follow these filters of the caller's, in place of any that modules have added here."""
        self._filters = filters
        warnings.resetwarnings()
        warnings.simplefilter("always")
        warnings.filters[:0] = self._own_filters  # type: ignore[index]

    def keep_filters(self) -> None:
        """Let the filters that were added since `set_filters` stay, as an initializer's should."""
        catch_all = ("always", None, Warning, None, 0)
        self._own_filters = [entry for entry in warnings.filters if entry != catch_all]

    def end_chunk(self) -> None:
        """Send what the body's other threads have left."""
        self.has_work = False
        self._warned.clear()
        self._flush()

    def _forward(self, item: dict[str, Any]) -> None:
        self._waiting.append(item)
        self.has_work = True
        # A link serves one thread.
        if threading.get_ident() == self._thread:
            self._flush()

    def _flush(self) -> None:
        if self._waiting:
            self._send([self._waiting.popleft() for _ in range(len(self._waiting))])

    def _on_warning(
        self, message: Any, category: type[Warning], filename: str, lineno: int, *_: Any, **__: Any
    ) -> None:
        text, module = str(message), _module_of(filename)
        classes = [(str(cls.__module__), cls.__name__) for cls in category.__mro__]
        action = self._action(text, classes, module, lineno)
        if action == "error":
            raise message if isinstance(message, Warning) else category(message)
        key = text, category, filename, lineno
        if action == "ignore" or (action not in ("always", "all") and key in self._warned):
            return
        self._warned.add(key)
        place = {"filename": filename, "lineno": lineno, "module": module}
        self._forward({"warning": text, "classes": classes, "place": place})

    def _action(self, text: str, classes: list[tuple[str, str]], module: str, lineno: int) -> str:
        for action, text_pattern, category, module_pattern, line in self._filters:
            is_match = category in classes and line in (0, lineno)
            if is_match and re.match(text_pattern, text, re.I) and re.match(module_pattern, module):
                return str(action)
        return "default"


def handlers_of(logger: logging.Logger) -> Iterator[logging.Handler]:
    """Yield the handlers that a record of this logger would reach."""
    yield from logger.handlers
    if logger.propagate and logger.parent:
        yield from handlers_of(logger.parent)


def describe_handler(handler: logging.Handler) -> str:
    """Return a text that is the same for two processes' handlers that write to the same place."""
    stream_name = getattr(getattr(handler, "stream", None), "name", "")
    target = getattr(handler, "baseFilename", stream_name)
    return f"{socket.gethostname()} {type(handler).__name__} {target}"


def _record_to_data(record: logging.LogRecord, handled_by: list[str]) -> dict[str, Any]:
    fields = {
        name: value if type(value) in _PLAIN_TYPES else str(value)
        for name, value in vars(record).items()
        if name not in ("args", "exc_info")
    }
    try:
        fields["msg"] = record.getMessage()
    except Exception as error:
        # Logging never raises for a bad format.
        fields["msg"] = f"{record.msg} (its arguments do not fit: {error})"
    if record.exc_info and not record.exc_text:
        fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
    return {"record": fields, "handled_by": handled_by}


def _module_of(filename: str) -> str:
    """Return the name of the module that a warning blames, which `showwarning` is not told."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename != filename:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")) if frame else filename.removesuffix(".py")
