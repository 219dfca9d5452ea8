"""Payloads as pickles. A pool sends these, and accepts them only from its own machine."""

import io
import marshal
import pickle
import weakref
from collections.abc import Mapping
from types import CodeType
from typing import Any

import cloudpickle
import numpy as np

from joulepace.common.errors import InputError
from joulepace.worker.protocol.frames import OWN_FRAME_BYTES, Frames

# cloudpickle 3 moved these, and its pickles must open under the cloudpickle 2 of Debian 12.
if cloudpickle.__version__.startswith("2."):
    for _name in ("_function_setstate", "_class_setstate"):
        setattr(cloudpickle.cloudpickle, _name, getattr(cloudpickle.cloudpickle_fast, _name))

_GENERATORS = {
    ("numpy.random._generator", "Generator"),
    ("numpy.random.mtrand", "RandomState"),
    ("random", "Random"),
}
_SENT_CLASSES: "weakref.WeakSet[type]" = weakref.WeakSet()


class Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    """Pickles one value, and records what the receiver will need in order to open it."""

    def __init__(self, keys_by_id: Mapping[int, int] | None = None) -> None:
        """Treat the objects with these ids as constants, of which only the key is written."""
        # Whether the pickle holds byte code, and whether it holds a random generator.
        self.has_code = False
        self.has_generator = False
        self.constant_keys: set[int] = set()
        self._keys_by_id = keys_by_id or {}
        self._head = io.BytesIO()
        self._buffers: list[memoryview] = []
        buffers = self._buffers

        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < OWN_FRAME_BYTES:
                return True
            buffers.append(buffer.raw())
            return False

        super().__init__(self._head, protocol=5, buffer_callback=is_in_band)

    def pack(self, value: object) -> list[Any]:
        """Return the frames of a value. Large arrays are views, and are not copied."""
        self.dump(value)
        return [self._head.getvalue(), *self._buffers]

    def snapshot(self, value: object) -> list[bytes]:
        """Return copies of the frames, which a later change of the value cannot reach."""
        return [bytes(frame) for frame in self.pack(value)]

    def reducer_override(self, value: Any) -> object:
        # NumPy 2 would name modules that the NumPy 1 of Debian's boards does not have.
        if type(value) is np.ndarray and value.size and _is_plain(value.dtype):
            order = "F" if value.flags.fnc else "C"
            flat = value.ravel(order).view(np.uint8)  # type: ignore[arg-type]
            return _array, (pickle.PickleBuffer(flat), value.dtype, value.shape, order)  # type: ignore[arg-type]
        if type(value) is np.ndarray and not value.size:
            return np.empty, (value.shape, value.dtype)
        if isinstance(value, np.number | np.bool_):
            return _scalar, (np.asarray(value),)
        # Recent cloudpickle drops a function's file name, which its tracebacks need.
        if isinstance(value, CodeType):
            self.has_code = True
            return marshal.loads, (marshal.dumps(value),)
        # It would also copy classes such as recarray, whose module NumPy loads lazily.
        if isinstance(value, type) and str(value.__module__).partition(".")[0] == "numpy":
            return NotImplemented
        if isinstance(value, type):
            _SENT_CLASSES.add(value)
        elif (type(value).__module__, type(value).__name__) in _GENERATORS:
            self.has_generator = True
        return super().reducer_override(value)


class ConstantsPickler(Pickler):
    """Writes constants as their keys. It is a subclass since its hook slows every pickle."""

    def persistent_id(self, value: object) -> int | None:
        key = self._keys_by_id.get(id(value))
        if key is not None:
            self.constant_keys.add(key)
        return key


class _ConstantsUnpickler(pickle.Unpickler):
    """Looks constants up by their keys."""

    def __init__(self, frames: Frames, constants: Mapping[int, object]) -> None:
        super().__init__(io.BytesIO(frames[0]), buffers=frames[1:])
        self._constants = constants

    def persistent_load(self, key: int) -> object:
        return self._constants[key]


class _CallerUnpickler(pickle.Unpickler):
    """Leaves the classes that this process has sent as they are, when they come back."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if name == "_class_setstate" and module.startswith("cloudpickle"):
            return lambda cls, state: cls if cls in _SENT_CLASSES else found(cls, state)
        return found


def unpack_in_caller(frames: Frames) -> Any:
    """Unpickle in the caller, where cloudpickle would overwrite methods with stale copies."""
    return _CallerUnpickler(io.BytesIO(frames[0]), buffers=frames[1:]).load()


def pack(value: object) -> list[Any]:
    """Return the frames of a value that holds no constants."""
    return Pickler().pack(value)


def unpack(frames: Frames, constants: Mapping[int, object] | None = None) -> Any:
    """Unpickle in a worker, which has these constants."""
    if constants is None:
        return pickle.loads(frames[0], buffers=frames[1:])
    return _ConstantsUnpickler(frames, constants).load()


def unsendable(what: str, error: Exception) -> InputError:
    """Make the error for a value that could not be pickled."""
    return InputError(
        f"{what} cannot be sent to workers ({error}); "
        "open files, locks and connections inside the body"
    )


def _is_plain(dtype: np.dtype[Any]) -> bool:
    return dtype.itemsize > 0 and dtype.kind in "biufcmMSUV" and not dtype.hasobject


def _array(buffer: Any, dtype: np.dtype[Any], shape: tuple[int, ...], order: Any) -> Any:
    return np.frombuffer(buffer, dtype).reshape(shape, order=order)


def _scalar(array: Any) -> Any:
    return array[()]
