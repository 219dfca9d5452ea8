"""Carries an exception from a worker to the caller.

From another machine it comes as data: the names of its classes, its arguments and its attributes.
The caller looks the class up among those that it has, and runs none of its code to fill it in.
"""

import builtins
import contextlib
import re
import traceback
from collections.abc import Iterator
from typing import Any

from joulepace.common.errors import WorkerError
from joulepace.worker.payloads import pickled, safe
from joulepace.worker.protocol.frames import Frames


class RemoteError(Exception):
    """Carries a worker's traceback, as the cause of the exception that the caller sees."""


def pack(error: BaseException, may_pickle: bool) -> list[Any]:
    """Describe an exception as frames. A trusted worker adds pickles of it and of its class."""
    base = _builtin_base(type(error))
    state = object.__getstate__(error)
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    attributes = {**(attributes or {}), **(slots or {})}
    return safe.pack(
        {
            "traceback": "".join(traceback.format_exception(error)),
            "pickles": [_pickled(error), _pickled(type(error))] if may_pickle else None,
            "classes": [_full_name(cls) for cls in type(error).__mro__],
            "message": _message(error),
            "args": [_as_data(arg) for arg in base.__reduce__(error)[1]],
            "attributes": {name: _as_data(value) for name, value in attributes.items()},
        }
    )


def unpack(frames: Frames, may_pickle: bool) -> Exception:
    """Rebuild a worker's exception, or else make a `WorkerError` that describes it.

    Only an `Exception` is rebuilt, since a `SystemExit` from a worker would end the caller.
    """
    description = safe.unpack(frames)
    error = _rebuild(description, may_pickle)
    error.__cause__ = RemoteError(f"\n{description['traceback']}")
    return error


def known_classes(names: list[tuple[str, str]]) -> list[type[Exception]]:
    """Return the classes of exception that this process has, of those with these names."""
    known = {_full_name(cls): cls for cls in _subclasses(Exception)}
    return [known[name] for name in names if name in known]


def _rebuild(description: dict[str, Any], may_pickle: bool) -> Exception:
    """Return the first reconstruction that has the original's message."""
    wanted = _without_addresses(description["message"])
    for candidate in _candidates(description, may_pickle):
        if isinstance(candidate, Exception) and _without_addresses(_message(candidate)) == wanted:
            return candidate
    _, class_name = description["classes"][0]
    return WorkerError(f"the body raised {class_name}: {description['message']}")


def _candidates(description: dict[str, Any], may_pickle: bool) -> Iterator[object]:
    """Yield reconstructions of the exception, from the most faithful to the least."""
    classes = known_classes(description["classes"])
    if may_pickle:
        with contextlib.suppress(Exception):
            yield pickled.unpack_in_caller(description["pickles"][0])
        with contextlib.suppress(Exception):
            classes.insert(0, pickled.unpack_in_caller(description["pickles"][1]))
    for cls in classes:
        base = _builtin_base(cls)
        for args in (description["args"], [description["message"]]):
            with contextlib.suppress(Exception):
                error = base.__new__(cls, *args)
                base.__init__(error, *args)
                for name, value in description["attributes"].items():
                    if name == "__notes__" or not name.startswith("__"):
                        BaseException.__setattr__(error, name, value)
                yield error


def _subclasses(cls: type[Exception]) -> Iterator[type[Exception]]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _builtin_base(cls: type[BaseException]) -> type[BaseException]:
    built_in = (base for base in cls.__mro__ if vars(builtins).get(base.__name__) is base)
    nearest: type[BaseException] = next(
        base for base in built_in if issubclass(base, BaseException)
    )
    return nearest


def _full_name(cls: type) -> tuple[str, str]:
    # A class that came by value may have lost the outer parts of its name.
    return str(cls.__module__), cls.__name__


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its message cannot be shown)"


def _without_addresses(message: str) -> str:
    """Remove memory addresses, which differ between an object and its copy."""
    return re.sub(r" at 0x[0-9a-f]+", "", message)


def _pickled(value: object) -> list[bytes] | None:
    try:
        return pickled.Pickler().snapshot(value)
    except Exception:
        return None


def _as_data(value: object) -> object:
    try:
        safe.pack(value)
    except Exception:
        with contextlib.suppress(Exception):
            return repr(value)
        return None
    return value
