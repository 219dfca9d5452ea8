"""The encoding of results from another machine: arrays and plain values, and never code."""

import datetime
import decimal
import fractions
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import msgpack
import numpy as np

from joulepace.common.errors import InputError
from joulepace.wire.codec import MessageError
from joulepace.worker.payloads import records
from joulepace.worker.protocol.frames import OWN_FRAME_BYTES, Frames


class _Extension(NamedTuple):
    """Says how one type is taken apart into simpler values, and put together again."""

    cls: type
    to_parts: Callable[[Any], object]
    from_parts: Callable[[Any], object]


def _object_array(parts: list[Any]) -> Any:
    shape, items = parts
    return np.fromiter(items, object, len(items)).reshape(shape)


# The index of each entry is its msgpack extension code.
_EXTENSIONS = (
    _Extension(tuple, list, tuple),
    _Extension(set, list, set),
    _Extension(frozenset, list, frozenset),
    _Extension(complex, lambda z: [z.real, z.imag], lambda parts: complex(*parts)),
    _Extension(int, hex, lambda text: int(text, 16)),
    _Extension(range, lambda r: [r.start, r.stop, r.step], lambda parts: range(*parts)),
    _Extension(
        fractions.Fraction, lambda f: [f.numerator, f.denominator], lambda p: fractions.Fraction(*p)
    ),
    _Extension(decimal.Decimal, str, decimal.Decimal),
    _Extension(datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    _Extension(datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    _Extension(
        np.ma.MaskedArray,
        lambda masked: [masked.data, np.ma.getmaskarray(masked)],
        lambda parts: np.ma.MaskedArray(*parts),
    ),
    _Extension(np.recarray, np.asarray, lambda array: array.view(np.recarray)),
    _Extension(np.generic, np.asarray, lambda array: array[()]),
    _Extension(np.ndarray, lambda array: [array.shape, array.ravel().tolist()], _object_array),
    _Extension(object, records.to_parts, records.from_parts),
)
_CODES = {extension.cls: code for code, extension in enumerate(_EXTENSIONS)}
_RECORD = _CODES.pop(object)
_PLAIN_ARRAY = 127
# How deeply those types may be nested. Each level takes msgpack about 40 kB of the C stack, so a
# few hundred would crash the reader before Python noticed.
MAX_DEPTH = 50


def pack(value: object) -> list[Any]:
    """Return the frames of a value. Raises `InputError` for a type that cannot travel."""
    frames: list[Any] = []

    def dump(value: object, depth: int) -> bytes:
        if depth > MAX_DEPTH:
            raise InputError(
                f"a value with over {MAX_DEPTH} levels of tuples or sets cannot come back from "
                "another machine; flatten it"
            )
        data: bytes = msgpack.packb(
            value,
            default=functools.partial(extend, depth + 1),
            strict_types=True,
            unicode_errors="surrogatepass",
        )
        return data

    def extend(depth: int, value: Any) -> Any:
        if type(value) is np.ndarray and not value.dtype.hasobject:
            content: Any = value.ravel().view(np.uint8).data if value.nbytes else b""
            if value.nbytes >= OWN_FRAME_BYTES:
                frames.append(content)
                content = len(frames)
            descr = np.lib.format.dtype_to_descr(value.dtype)
            return msgpack.ExtType(_PLAIN_ARRAY, dump([descr, list(value.shape), content], depth))
        code = _CODES.get(np.generic if isinstance(value, np.generic) else type(value))
        if code is None and records.is_record_class(type(value)):
            code = _RECORD
        if code is None:
            raise InputError(
                f"a value of type {type(value).__name__} cannot come back from another machine; "
                "return arrays, numbers and text, or containers and dataclasses of them, or open "
                "the pool with allow_pickle=True"
            )
        return msgpack.ExtType(code, dump(_EXTENSIONS[code].to_parts(value), depth))

    head = dump(value, 0)
    return [head, *frames]


def unpack(frames: Frames) -> Any:
    """Return the value that was packed. Raises `MessageError` for any other bytes."""

    def load(data: bytes, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError("nested too deeply")
        hook = functools.partial(rebuild, depth + 1)
        return msgpack.unpackb(
            data, ext_hook=hook, strict_map_key=False, unicode_errors="surrogatepass"
        )

    def rebuild(depth: int, code: int, data: bytes) -> Any:
        if code != _PLAIN_ARRAY:
            return _EXTENSIONS[code].from_parts(load(data, depth))
        descr, shape, content = load(data, depth)
        dtype = np.lib.format.descr_to_dtype(descr)
        buffer = bytearray(content) if isinstance(content, bytes) else frames[content]
        if not dtype.itemsize:
            return np.empty(shape, dtype)
        # This refuses a dtype that holds objects.
        return np.frombuffer(buffer, dtype).reshape(shape)

    try:
        return load(frames[0], 0)
    except Exception as error:
        raise MessageError(f"a worker's result cannot be read ({error!r:.200})") from None
