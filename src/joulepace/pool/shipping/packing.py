"""Pickles values for workers, naming what they store in place of sending it again."""

import io
import mmap
import pickle
from collections.abc import Callable, Container, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from joulepace.pool.shipping.large_arrays import LargeArrays
from joulepace.pool.shipping.mappings import MappingRegistry
from joulepace.pool.shipping.stored import Stored
from joulepace.worker.payloads import definitions, mapped, pickled, reducers
from joulepace.worker.payloads._fast import Keywords, mapping_of
from joulepace.worker.protocol.frames import STORED_ARRAY_BYTES

ARRAY_TYPES = (np.ndarray, np.memmap, np.recarray)
# This has, by id, the objects that workers have within a group: its key, and their index there.
Anchors = Mapping[int, tuple[int, int]]


class PackingContext(NamedTuple):
    """What a pool's picklers need to know."""

    own_modules: Container[str]
    # The keys are the ids of the constants.
    constants: Mapping[int, Stored]
    mappings: MappingRegistry


class ShippingPickler(pickled.StatePickler):
    """Pickles for the workers of one pool, and notes what those need in order to open it."""

    def __init__(
        self,
        context: PackingContext,
        large_arrays: LargeArrays | None,
        anchors: Anchors | None = None,
        frozen: tuple[Any, ...] = (),
    ) -> None:
        """Store large arrays if there is a place for them. The arguments `frozen` get read-only."""
        super().__init__(context.own_modules)
        self.needs: list[Stored] = []
        # These are the mappings that the pickle names, by key.
        self.mappings: dict[int, mmap.mmap] = {}
        # These say whether a body could write to one of them, and whether it could if unlocked.
        self.has_writable = self.has_locked = False
        self._context = context
        self._large_arrays = large_arrays
        self._anchors = anchors or {}
        self._frozen = frozen

    def reducer_override(self, value: Any) -> object:
        if id(value) in self._anchors:
            return pickled.instance, self._anchors[id(value)]
        if type(value) in ARRAY_TYPES and (reduced := self._reduce_array(value)):
            return reduced
        return super().reducer_override(value)

    def _reduce_array(self, array: Any) -> object:
        memory = mapping_of(array)
        if memory is not None and (reduced := self._reduce_mapped(array, memory)):
            return reduced
        is_large = array.nbytes >= STORED_ARRAY_BYTES and pickled.is_plain(array.dtype)
        if self._large_arrays is None or not is_large or type(array) is np.recarray:
            return None
        self.needs.append(self._large_arrays.store(array))
        return pickled.stored, (self.needs[-1].key,)

    def _reduce_mapped(self, array: Any, memory: mmap.mmap) -> object:
        is_writable = array.flags.writeable
        is_argument = any(array is each for each in arrays_in(self._frozen))
        is_locked = is_writable and is_argument and memory not in mapped.WRITABLE_MAPPINGS
        if is_locked:
            is_writable = False
            self.has_locked = True
        mapping = self._context.mappings.find(array, is_writable)
        if mapping is None:
            return None
        self.needs.append(mapping.stored)
        self.mappings[mapping.stored.key] = memory
        self.has_writable |= is_writable
        offset = array.__array_interface__["data"][0] - mapping.address
        layout = array.shape, array.dtype, array.strides
        return mapped.view, (_Key(mapping.stored.key), offset, layout, type(array), is_writable)


class _ConstantsPickler(ShippingPickler):
    """Also writes constants as their keys. It is a subclass since its hook slows every pickle."""

    def persistent_id(self, value: object) -> int | None:
        constant = self._context.constants.get(id(value))
        if constant is None:
            return None
        self.needs.append(constant)
        return constant.key


def new_pickler(context: PackingContext, *args: Any) -> ShippingPickler:
    """Make a `ShippingPickler` that knows the pool's constants."""
    return (_ConstantsPickler if context.constants else ShippingPickler)(context, *args)


class _Key(NamedTuple):
    """This becomes the stored value with this key when it is unpickled."""

    key: int

    def __reduce__(self) -> tuple[Any, ...]:
        return pickled.stored, (self.key,)


def arrays_in(value: Any) -> Iterator[Any]:
    """Yield the arrays that `read_only` would reach."""
    if type(value) in (dict, Keywords):
        value = list(value.values())
    if type(value) in (tuple, list):
        for item in value:
            yield from arrays_in(item)
    elif isinstance(value, np.ndarray):
        yield value


def copy_as_if_sent(value: Any, is_kept: Callable[[Any], bool]) -> Any:
    """Return a copy such as a worker would get, which shares the objects that `is_kept` picks."""
    file = io.BytesIO()
    copier = _Copier(file, is_kept)
    copier.dump(value)
    file.seek(0)
    return _CopyReader(file, copier.kept).load()


class _Copier(pickle.Pickler):
    """Writes code, and whatever else is to be kept, as an index into `kept`."""

    def __init__(self, file: io.BytesIO, is_kept: Callable[[Any], bool]) -> None:
        super().__init__(file, protocol=5)
        self.kept: list[object] = []
        self._is_kept = is_kept

    def reducer_override(self, value: Any) -> Any:
        if value is pickled.stored:
            return NotImplemented
        is_code = isinstance(value, FunctionType | type | ModuleType) or definitions.is_wrapper(
            value
        )
        if is_code or self._is_kept(value):
            self.kept.append(value)
            return pickled.stored, (len(self.kept) - 1,)
        return reducers.reduce_instance(value) or NotImplemented


class _CopyReader(pickle.Unpickler):
    """Reads what a `_Copier` wrote."""

    def __init__(self, file: io.BytesIO, kept: list[object]) -> None:
        super().__init__(file)
        self._kept = kept

    def find_class(self, module: str, name: str) -> Any:
        is_index = (module, name) == (pickled.__name__, "stored")
        return self._kept.__getitem__ if is_index else super().find_class(module, name)
