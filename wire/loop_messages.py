"""The chunk protocol between a dispatcher and its workers (Dhandayuthapani 2004, Table 3.1).

Payloads are pickles, so this protocol only runs between a user's own processes, under keys.
"""

import io
import marshal
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import cloudpickle

from joulepace.wire.codec import Message
from joulepace.wire.keys import Identity
from joulepace.wire.schema import NonNegative

OWN_FRAME_BYTES = 1 << 16


@dataclass(frozen=True)
class Invitation(Message):
    """Given to a new worker on its standard input."""

    kind = "invitation"
    endpoint: str
    identity: Identity
    ticket: int


@dataclass(frozen=True)
class Request(Message):
    """A worker's first request for work. After that, each `Result` is also a request."""

    kind = "request"
    ticket: int


@dataclass(frozen=True)
class Work(Message):
    """A worker's first `Work` of a loop carries the surroundings, the body and its arguments."""

    kind = "work"
    # The chunk runs from the first to the last. Each piece in between is timed on its own.
    bounds: tuple[int, ...]


@dataclass(frozen=True)
class Result(Message):
    """The payload holds the rows of each piece, or else the exception."""

    kind = "result"
    times_s: tuple[NonNegative, ...]
    traceback: str | None = None


@dataclass(frozen=True)
class End(Message):
    """Nothing is left of this loop for the worker, whose request stands for the next one."""

    kind = "end"
    # The pool is closing.
    final: bool = False


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> object:
        # Recent cloudpickle drops a function's file name, which its tracebacks need.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        # And it would copy classes such as recarray, whose module NumPy loads lazily.
        if isinstance(value, type) and str(value.__module__).partition(".")[0] == "numpy":
            return NotImplemented
        return super().reducer_override(value)


def pack(value: object) -> list[Any]:
    """Large arrays get frames of their own, which spares a copy at each end."""
    head = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < OWN_FRAME_BYTES:
            return True
        buffers.append(buffer)
        return False

    _Pickler(head, protocol=5, buffer_callback=stays_inside).dump(value)
    return [head.getvalue(), *(buffer.raw() for buffer in buffers)]


def unpack(payload: Sequence[bytearray]) -> Any:
    return pickle.loads(payload[0], buffers=payload[1:])
