"""One variable of the program, with the pickle of its value, and the groups that workers store."""

import marshal
import pickle
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType
from typing import Any

from joulepace.pool.shipping._sender import Snapshot
from joulepace.pool.shipping.change_detector import SnapshotBuilder
from joulepace.pool.shipping.constants import constants_among
from joulepace.pool.shipping.packing import ShippingPickler
from joulepace.pool.shipping.stored import Stored
from joulepace.worker.payloads import definitions, pickled
from joulepace.worker.protocol.messages import PYTHON
from joulepace.worker.state import variables
from joulepace.worker.state.store import GroupHeader
from joulepace.worker.state.variables import MISSING, Address


class Pack:
    """The pickle of some variables' values at one moment, with all that was noted on the way."""

    def __init__(self, values: dict[Address, Any], pickler: ShippingPickler) -> None:
        """Raise whatever the pickler does for a value that cannot be sent."""
        self.values = values
        contents = [variables.contents(address, value) for address, value in values.items()]
        self.fingerprint = pickled.fingerprint(pickler.pack(contents))
        self.instances = list(pickler.instances)
        self.frames = pickler.snapshot(self.instances)
        self.needs, self.mappings = pickler.needs, pickler.mappings
        self.has_code, self.has_writable = pickler.has_code, pickler.has_writable
        self.has_library = pickler.has_library
        self.definitions = pickler.definitions
        for constant in constants_among(self.needs):
            self.definitions += constant.definitions
        self.codes = {
            address: value.__code__
            for address, value in values.items()
            if address.is_inside and type(value) is FunctionType
        }
        self._group: Stored | None = None

    def is_like(self, other: "Pack") -> bool:
        """Tell whether a worker that has one of the two needs nothing of the other."""
        has_same_objects = [*map(id, self.instances)] == [*map(id, other.instances)]
        return has_same_objects and (self.fingerprint, self.codes) == (
            other.fingerprint,
            other.codes,
        )

    def as_group(self, released_keys: deque[int]) -> Stored:
        """Return the same values as a group for workers to store."""
        if self._group is None:
            codes = {address: marshal.dumps(code) for address, code in self.codes.items()}
            fingerprint = None if self.needs else self.fingerprint
            header = GroupHeader(list(self.values), fingerprint, PYTHON, self.has_code, codes)
            # A worker of another Python can do without the code in a module that it imports.
            is_required = any(not address.is_importable for address in self.values)
            frames = [pickle.dumps(header), *self.frames]
            self._group = Stored(frames, released_keys, self.has_code and is_required)
        return self._group


class Variable:
    """Keeps one variable's pack up to date, and packs it again only when it may have changed."""

    def __init__(self, address: Address, packer: "VariablePacker") -> None:
        self.address = address
        self.value: Any = MISSING
        # There is none if the variable is not set, or if `error` says why it cannot be sent.
        self.pack: Pack | None = None
        self.error: Exception | None = None
        # Without a snapshot, only a new pickle can tell whether the value has changed.
        self.snapshot: Snapshot | None = None
        self._packer = packer
        self._was_set = False

    def read(self) -> Any:
        """Return the value that is at the variable's place now."""
        if not self.address.module or self.address.is_inside:
            return self.value
        return variables.find(definitions.globals_in_caller(self.address.module), self.address.path)

    def refresh(self, value: Any) -> None:
        """Make `pack` that of this value. It stays the same object if nothing has changed."""
        if value is self.value and self.snapshot is not None and self.snapshot.is_current():
            return
        # If this is broken off, the next call must start again.
        self.snapshot = None
        self.value = value
        self._was_set |= value is not MISSING
        snapshot = self._packer.new_builder().build(value, self.address.is_inside)
        try:
            pack = (
                Pack({self.address: value}, self._packer.new_pickler()) if self._was_set else None
            )
        except Exception as error:
            # It is tried again once the program has put something else in its place.
            self.pack, self.error, snapshot = None, error.with_traceback(None), Snapshot()
        else:
            self.error = None
            if not (pack and self.pack and pack.is_like(self.pack)):
                self.pack = pack
        self.snapshot = snapshot


def expect_in_place(snapshot: Snapshot, address: Address, value: object) -> None:
    """Have a snapshot check that a variable's place keeps this value."""
    if address.module and not address.is_inside:
        table = definitions.globals_in_caller(address.module)
        if len(address.path) > 1:
            table = variables.table_of(variables.find(table, address.path[:-1]))
        snapshot.expect_entry(table, address.path[-1], value)


class VariablePacker:
    """Holds the variables of one pool, so that its loops pack and send each of them only once."""

    def __init__(
        self, new_pickler: Callable[[], ShippingPickler], new_builder: Callable[[], SnapshotBuilder]
    ) -> None:
        self.new_pickler = new_pickler
        self.new_builder = new_builder
        self._variables: weakref.WeakValueDictionary[Address, Variable] = (
            weakref.WeakValueDictionary()
        )
        self._joint: weakref.WeakValueDictionary[tuple[Pack, ...], Pack] = (
            weakref.WeakValueDictionary()
        )

    def variable_at(self, address: Address) -> Variable:
        """Return the pool's one variable with this address."""
        variable = self._variables.get(address)
        if variable is None:
            variable = self._variables[address] = Variable(address, self)
        return variable

    def grouped(self, packs: Iterable[Pack]) -> list[Pack]:
        """Join the packs that have an object in common, so that it stays one object in a worker."""
        groups: list[list[Pack]] = []
        group_by_id: dict[int, list[Pack]] = {}
        for pack in packs:
            group = [pack]
            groups.append(group)
            for identity in map(id, pack.instances):
                other = group_by_id.setdefault(identity, group)
                if other is not group:
                    group += other
                    group_by_id |= {id(each): group for old in other for each in old.instances}
                    other.clear()
        return [self._joined(group) for group in groups if group]

    def _joined(self, packs: Sequence[Pack]) -> Pack:
        if len(packs) == 1:
            return packs[0]
        joint = self._joint.get(tuple(packs))
        if joint is None:
            values = {address: value for pack in packs for address, value in pack.values.items()}
            joint = self._joint[tuple(packs)] = Pack(values, self.new_pickler())
        return joint
