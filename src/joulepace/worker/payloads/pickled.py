"""Payloads as pickles. A pool sends these, and by default accepts them only from its machine."""

import ctypes
import importlib
import io
import marshal
import pickle
import sys
import weakref
from collections.abc import Callable, Container, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any, Protocol

import cloudpickle
import numpy as np
import xxhash

from joulepace.worker.payloads import definitions, reducers
from joulepace.worker.protocol.frames import OWN_FRAME_BYTES, Frames

# cloudpickle 3 moved these, and its pickles must open under the cloudpickle 2 of Debian 12.
if cloudpickle.__version__.startswith("2."):
    for _name in ("_function_setstate", "_class_setstate"):
        setattr(cloudpickle.cloudpickle, _name, getattr(cloudpickle.cloudpickle_fast, _name))

_PICKLED_CLASSES: "weakref.WeakSet[type]" = weakref.WeakSet()


class Store(Protocol):
    """A worker's store has the values that a pickle names only by a key."""

    def __getitem__(self, key: int) -> Any:
        """Return a constant, with its arrays read-only."""

    def stored(self, key: int) -> Any:
        """Return a large array or a mapping."""

    def instance(self, key: int, index: int) -> Any:
        """Return one of the objects within a group of variables."""


def stored(key: int) -> Any:
    """Stand in a pickle for the method of `Store` with this name."""
    raise pickle.UnpicklingError(f"the value {key} is only in a worker's store")


def instance(key: int, index: int) -> Any:
    """Stand in a pickle for the method of `Store` with this name."""
    raise pickle.UnpicklingError(f"the object {key}.{index} is only in a worker's store")


class Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    """Pickles values so that every supported NumPy can open them, with large arrays apart."""

    def __init__(self) -> None:
        # This says whether the pickle holds byte code.
        self.has_code = False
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
        """Return the frames of all values so far. Large arrays are views, and are not copied."""
        self.dump(value)
        return [self._head.getvalue(), *self._buffers]

    def snapshot(self, value: object) -> list[bytes]:
        """Return copies of the frames, which a later change of the value cannot reach."""
        return [bytes(frame) for frame in self.pack(value)]

    def reducer_override(self, value: Any) -> object:
        # NumPy 2 would name modules that the NumPy 1 of Debian's boards does not have.
        if type(value) is np.ndarray and value.size and is_plain(value.dtype):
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
        if isinstance(value, type):
            return self._reduce_class(value)
        return self._reduce(value)

    def _reduce(self, value: object) -> object:
        return super().reducer_override(value)

    def _reduce_class(self, cls: type) -> object:
        if reduced := reducers.reduce_class(cls):
            return reduced
        # cloudpickle would copy classes such as recarray, whose module NumPy loads lazily.
        if str(cls.__module__).partition(".")[0] == "numpy":
            return NotImplemented
        if token := definitions.RECEIVED_TOKENS.get(cls):
            return definitions.sent_class, (token,)
        _PICKLED_CLASSES.add(cls)
        return self._reduce(cls)


class StatePickler(Pickler):
    """Pickles what goes to a worker, and notes all of the user's code that it may lead to."""

    def __init__(self, own_modules: Container[str]) -> None:
        super().__init__()
        # These are the user's functions and classes in the pickle, and any modules.
        self.definitions: list[Any] = []
        # These are the objects of the user's classes, which a program may tell apart with `is`.
        self.instances: list[object] = []
        # This says whether it names a C library, whose variables no pickle shows.
        self.has_library = False
        self._own_modules = own_modules

    def reducer_override(self, value: Any) -> object:
        kind = type(value)
        if isinstance(value, ModuleType) and sys.modules.get(name := value.__name__) is value:
            self.definitions.append(value)
            return importlib.import_module, (name,)
        if kind is FunctionType or isinstance(value, type) or definitions.is_wrapper(value):
            if reduced := self._reduce_definition(value):
                return reduced
        elif kind is object or kind.__module__ in self._own_modules:
            self.instances.append(value)
            if getattr(kind, "__reduce__", None) is vars(np.ndarray)["__reduce__"] and hasattr(
                value, "__dict__"
            ):
                return reducers.reduce_array_subclass(value)
        self.has_library |= isinstance(value, ctypes.CDLL)
        return reducers.reduce_instance(value) or super().reducer_override(value)

    def _reduce_definition(self, value: Any) -> object:
        is_own = getattr(value, "__module__", None) in self._own_modules
        if is_own and reducers.is_dispatcher(value):
            return reducers.reduce_dispatcher(value)
        if is_own and definitions.is_imported(value):
            self.definitions.append(value)
            return definitions.find_definition, (value.__module__, value.__qualname__)
        if type(value) is FunctionType:
            module = definitions.home_module(value, self._own_modules)
            if module and not definitions.is_imported(value):
                self.definitions.append(value)
                return definitions.reduce_linked(value, module)
        elif is_own and isinstance(value, type) and not reducers.reduce_class(value):
            self.definitions.append(value)
            _PICKLED_CLASSES.add(value)
            return self._reduce(value)
        return None

    def _reduce_class(self, cls: type) -> object:
        # A worker that has a pool of its own must send that pool's workers the class itself.
        return (
            self._reduce(cls) if cls in definitions.RECEIVED_TOKENS else super()._reduce_class(cls)
        )


class _Unpickler(pickle.Unpickler):
    """Replaces some of our functions, and leaves the classes in `known_classes` as they are."""

    def __init__(
        self,
        frames: Frames,
        replacements: Mapping[str, Callable[..., Any]],
        known_classes: Container[type],
    ) -> None:
        super().__init__(io.BytesIO(frames[0]), buffers=frames[1:])
        self._replacements = replacements
        self._known_classes = known_classes

    def find_class(self, module: str, name: str) -> Any:
        if name in self._replacements and module in (__name__, definitions.__name__):
            return self._replacements[name]
        found = super().find_class(module, name)
        if name == "_class_setstate" and module.startswith("cloudpickle"):
            # The pickle may be older than the class's attributes.
            known = self._known_classes
            return lambda cls, state: cls if cls in known else found(cls, state)
        return found


class WorkerUnpickler(_Unpickler):
    """Opens a pickle in a worker, which looks keys up in its store."""

    def __init__(self, frames: Frames, store: Store) -> None:
        replacements: dict[str, Any] = {"stored": store.stored, "instance": store.instance}
        super().__init__(frames, replacements, definitions.RECEIVED_TOKENS)
        self._store = store

    def persistent_load(self, key: int) -> object:
        return self._store[key]


def unpack_in_caller(frames: Frames) -> Any:
    """Unpickle in the caller, whose functions and classes stay linked to its own variables."""
    replacements = {"globals_in_worker": definitions.globals_in_caller}
    return _Unpickler(frames, replacements, _PICKLED_CLASSES).load()


def unpack(frames: Frames, store: Store) -> Any:
    """Unpickle in a worker."""
    return WorkerUnpickler(frames, store).load()


def pack(value: object) -> list[Any]:
    """Return the frames of a value that needs no store."""
    return Pickler().pack(value)


def fingerprint(frames: Frames) -> int:
    """Return a number that differs for any two payloads that do, but by rare chance."""
    digest = xxhash.xxh3_128()
    for frame in frames:
        digest.update(frame)
    return digest.intdigest()


def array_fingerprint(array: Any) -> int:
    """Return such a number for the bytes of an array."""
    try:
        return xxhash.xxh3_128_intdigest(array)
    except (ValueError, BufferError):
        # It is not contiguous in C order, or its dtype has no place in the buffer protocol.
        return xxhash.xxh3_128_intdigest(np.ravel(array, "K").view(np.uint8).data)


def is_plain(dtype: np.dtype[Any]) -> bool:
    """Tell whether the items of an array are nothing but their bytes."""
    return dtype.itemsize > 0 and dtype.kind in "biufcmMSUV" and not dtype.hasobject


def _array(buffer: Any, dtype: np.dtype[Any], shape: tuple[int, ...], order: Any) -> Any:
    return np.frombuffer(buffer, dtype).reshape(shape, order=order)


def _scalar(array: Any) -> Any:
    return array[()]
