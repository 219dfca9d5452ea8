"""What every model of plug offers, and how it fails."""

import abc
from collections.abc import Awaitable, Callable
from typing import ClassVar, Literal, NamedTuple

from joulepace.common.errors import JoulepaceError

Authentication = Literal["basic", "digest"]


class PlugError(JoulepaceError):
    """A plug has refused, or has given a wrong answer. The text follows "the plug at URL"."""


class NoAnswerError(PlugError):
    """A plug cannot be reached, which may pass by itself."""


class NoTimerError(PlugError):
    """A plug's firmware cannot switch it back on by itself."""


class Answer(NamedTuple):
    """This is the HTTP status of an answer, and its body if that is a JSON object."""

    status: int
    body: dict[str, object]


class PlugStatus(NamedTuple):
    """This is one outlet's state. What the plug does not measure is None."""

    is_on: bool
    power_w: float | None = None
    # A model gives its counter only if that is fine enough to tell one second from the next.
    counter_j: float | None = None


# This asks the plug for a path with its query. It raises `PlugError` if there is no answer.
Get = Callable[[str], Awaitable[Answer]]


class Plug(abc.ABC):
    """A plug speaks one maker's HTTP interface for one outlet. Its methods raise `PlugError`."""

    authentication: ClassVar[Authentication]

    def __init__(self, get: Get, channel: int) -> None:
        self._get = get
        self._channel = channel

    @abc.abstractmethod
    async def is_this_model(self) -> bool:
        """Return whether the device is of this model. It must work without a password."""

    @abc.abstractmethod
    async def read(self) -> PlugStatus:
        """Return the outlet's state."""

    @abc.abstractmethod
    async def switch_on(self) -> None:
        """Switch the outlet on."""

    @abc.abstractmethod
    async def switch_off(self, flip_back_s: float | None) -> None:
        """Switch the outlet off, and replace any timer with one that switches it on, or none."""

    async def _ask(self, path: str) -> dict[str, object]:
        return body_of(await self._get(path))

    def _no_such_channel(self) -> PlugError:
        return PlugError(f"has no channel {self._channel}; check `channel`, which counts from 0")


def body_of(answer: Answer) -> dict[str, object]:
    """Return the body of an answer that reports success."""
    if answer.status in (401, 403):
        raise wrong_password()
    if answer.status == 429:
        raise PlugError("refuses for too many requests; check its password, and what else polls it")
    if answer.status != 200 or not answer.body:
        raise not_understood()
    return answer.body


def wrong_password() -> PlugError:
    """Return the error for a plug that does not let us in."""
    return PlugError("wants a password, or another one; check `password_file` and `user`")


def not_understood() -> PlugError:
    """Return the error for an answer that the model would not give."""
    return PlugError("does not answer as a plug of its model does; check `url` and `model`")


def find(value: object, *path: str | int) -> object:
    """Return what lies at a path of keys and indices in JSON data, or None."""
    for step in path:
        if isinstance(step, str):
            value = value.get(step) if isinstance(value, dict) else None
        else:
            value = value[step] if isinstance(value, list) and step < len(value) else None
    return value


def measured(value: object) -> float | None:
    """Return a JSON value if a meter can have measured it, and otherwise None."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    # The comparison also refuses infinity and NaN, which Python's JSON parser lets through.
    return float(value) if 0 <= value < 1e12 else None
