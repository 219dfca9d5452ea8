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
from joulepace.worker.payloads import pickled as pickles
from joulepace.worker.payloads import safe as data
from joulepace.worker.payloads.frames import Frames


class RemoteError(Exception):
    """Carries a worker's traceback, as the cause of the exception that the caller sees."""


def describe(error: BaseException, is_local: bool) -> list[Any]:
    base = _builtin_base(type(error))
    state = object.__getstate__(error)
    own, slots = state if isinstance(state, tuple) else (state, None)
    return data.pack(
        {
            "traceback": "".join(traceback.format_exception(error)),
            "pickles": [_pickled(each) for each in (error, type(error))] if is_local else None,
            "classes": [_full_name(each) for each in type(error).__mro__],
            "message": _message(error),
            "args": [_as_data(each) for each in base.__reduce__(error)[1]],
            "attributes": {k: _as_data(v) for k, v in {**(own or {}), **(slots or {})}.items()},
        }
    )


def rebuild(frames: Frames, is_local: bool) -> Exception:
    """The worker's own exception where that is possible, and safe: SystemExit would end us."""
    told = data.unpack(frames)
    error = None
    for candidate in _candidates(told, is_local):
        if isinstance(candidate, Exception) and _gist(_message(candidate)) == _gist(
            told["message"]
        ):
            error = candidate
            break
    error = error or WorkerError(f"the body raised {told['classes'][0][1]}: {told['message']}")
    error.__cause__ = RemoteError(f"\n{told['traceback']}")
    return error


def _candidates(told: dict[str, Any], is_local: bool) -> Iterator[object]:
    """From the most faithful to the least."""
    known = {_full_name(each): each for each in _subclasses(Exception)}
    classes = [known[name] for name in told["classes"] if name in known]
    if is_local:
        with contextlib.suppress(Exception):
            yield pickles.unpack_at_home(told["pickles"][0])
        with contextlib.suppress(Exception):
            classes.insert(0, pickles.unpack_at_home(told["pickles"][1]))
    for cls in classes:
        base = _builtin_base(cls)
        for args in (told["args"], [told["message"]]):
            with contextlib.suppress(Exception):
                error = base.__new__(cls, *args)
                base.__init__(error, *args)
                for name, value in told["attributes"].items():
                    if name == "__notes__" or not name.startswith("__"):
                        BaseException.__setattr__(error, name, value)
                yield error


def _subclasses(cls: type[Exception]) -> Iterator[type[Exception]]:
    for each in cls.__subclasses__():
        yield each
        yield from _subclasses(each)


def _builtin_base(cls: type[BaseException]) -> type[BaseException]:
    built_in = (each for each in cls.__mro__ if vars(builtins).get(each.__name__) is each)
    base: type[BaseException] = next(each for each in built_in if issubclass(each, BaseException))
    return base


def _full_name(cls: type) -> tuple[str, str]:
    # A class that came by value may have lost the outer parts of its name.
    return str(cls.__module__), cls.__name__


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its message cannot be shown)"


def _gist(message: str) -> str:
    """A copy of an object lies at another address."""
    return re.sub(r" at 0x[0-9a-f]+", "", message)


def _pickled(value: object) -> list[bytes] | None:
    try:
        return pickles.Pickler().snapshot(value)
    except Exception:
        return None


def _as_data(value: object) -> object:
    try:
        data.pack(value)
    except Exception:
        with contextlib.suppress(Exception):
            return repr(value)
        return None
    return value
