"""A worker's store of what the caller has sent once: constants, large arrays and programs.

A *program* is a loop's body with the variables that it can reach. Those come in *groups*, each of
which is one pickle, so that variables which share an object in the caller do so here too.
"""

import contextlib
import marshal
import pickle
import sys
import warnings
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

from joulepace.common.errors import InputError
from joulepace.worker.bodies._results import read_only
from joulepace.worker.payloads import definitions, pickled
from joulepace.worker.protocol.frames import Frames
from joulepace.worker.protocol.messages import PYTHON
from joulepace.worker.state import caches, variables
from joulepace.worker.state.settings import SettingsApplier
from joulepace.worker.state.user_modules import UserModuleFinder
from joulepace.worker.state.variables import BODY, Address


class Program(NamedTuple):
    """Tells a worker what to import, and which stored groups to put in place."""

    imports: list[str]
    group_keys: list[int]
    # The code names these variables, and the caller does not have them.
    unset: list[Address]
    # If true, arrays among the arguments are left writable.
    unlocks_arguments: bool
    # If true, results may go back as pickles.
    allows_pickle: bool


class GroupHeader(NamedTuple):
    """This is the first frame of a group. The others are the pickles of its values and objects."""

    addresses: list[Address]
    # This is that of the values' pickle, or None if that names something in the store.
    fingerprint: int | None
    python: str
    has_code: bool
    # These are the marshalled code objects of the functions that the addresses are inside.
    codes: dict[Address, bytes]


class _Group(NamedTuple):
    header: GroupHeader
    # This is empty if the worker has to make do with its own values.
    values: dict[Address, Any]
    instances: list[object]


class WorkerStore(dict[int, Any]):
    """Holds values by key. Each is unpickled at its first use, so a chunk reports any failure."""

    def __init__(self, own_modules: UserModuleFinder, settings: SettingsApplier) -> None:
        super().__init__()
        # This has the body of each program whose variables are in place at present.
        self.installed: dict[int, Any] = {}
        self._own_modules = own_modules
        self._settings = settings
        self._packed: dict[int, Frames] = {}
        self._groups: dict[int, _Group] = {}
        self._group_by_address: dict[Address, int] = {}
        self._replaced_stand_ins: set[str] = set()

    def __missing__(self, key: int) -> Any:
        value = self[key] = read_only(self.stored(key))
        return value

    def add(self, key: int, frames: Frames) -> None:
        """Keep a payload under a key."""
        self._packed[key] = frames

    def drop(self, key: int) -> None:
        """Free whatever is kept under a key."""
        for table in (self, self.installed, self._packed, self._groups):
            table.pop(key, None)

    def stored(self, key: int) -> Any:
        """Return a value as it was sent."""
        if key not in self:
            self[key] = pickled.unpack(self._packed[key], self)
            del self._packed[key]
        return self[key]

    def instance(self, key: int, index: int) -> Any:
        """Return one of the objects within a group."""
        return self._group(key).instances[index]

    def install(self, key: int) -> Any:
        """Give this process the variables of a program, and return its body."""
        program: Program = self.stored(key)
        if not all(map(sys.modules.__contains__, program.imports)):
            self._import(program.imports)
        replaced = set(filter(variables.is_imported_here, definitions.STAND_INS))
        if replaced != self._replaced_stand_ins:
            self._replaced_stand_ins = replaced
            self._group_by_address.clear()
        body = None
        changed: set[str] = set()
        addresses: list[Address] = []
        for group_key in program.group_keys:
            group = self._group(group_key)
            body = group.values.get(BODY, body)
            addresses += group.header.addresses
            for address in group.header.addresses:
                if self._group_by_address.get(address, group_key) != group_key:
                    changed.update(address.path)
            self._put_in_place(group_key, group)
        if changed:
            self.installed.clear()
            caches.clear_outdated(addresses, changed)
        self.installed[key] = body
        return body

    def variables_of(self, key: int) -> Iterator[tuple[Address, Any]]:
        """Yield each variable of an installed program, with the value that is at its place now."""
        program: Program = self.stored(key)
        for address in program.unset:
            yield address, variables.read_in_worker(address)
        for group in map(self._group, program.group_keys):
            for address, value in group.values.items():
                if address.module:
                    yield address, variables.read_in_worker(address)
                elif address != BODY:
                    yield address, value[0]

    def _import(self, names: list[str]) -> None:
        with self._settings.despite_imports():
            for name in names:
                # The body may never need it. If it does, the import fails again, and shows.
                with contextlib.suppress(Exception):
                    self._own_modules.import_module(name)

    def _put_in_place(self, key: int, group: _Group) -> None:
        for address in group.header.addresses:
            if address == BODY or self._group_by_address.get(address) == key:
                continue
            has_code = address in group.header.codes and group.header.python == PYTHON
            if has_code and variables.is_imported_here(address.module):
                _set_code(address, group.header.codes[address])
            if address in group.values:
                variables.write_in_worker(address, group.values[address])
            self._group_by_address[address] = key

    def _group(self, key: int) -> _Group:
        if key not in self._groups:
            header, *frames = self._packed[key]
            self._groups[key] = self._open_group(pickle.loads(header), frames)
            del self._packed[key]
        return self._groups[key]

    def _open_group(self, header: GroupHeader, frames: Frames) -> _Group:
        has_own = all(variables.is_imported_here(address.module) for address in header.addresses)
        if has_own and (group := self._own_group(header)):
            return group
        if has_own and header.has_code and header.python != PYTHON:
            return _Group(header, {}, [])
        try:
            writable = [bytearray(frame) if type(frame) is bytes else frame for frame in frames]
            unpickler = pickled.WorkerUnpickler(writable, self)
            values = dict(zip(header.addresses, unpickler.load(), strict=True))
            return _Group(header, values, unpickler.load())
        except Exception as error:
            names = ", ".join(str(address) for address in header.addresses if address.module)
            if not has_own:
                error.add_note(f"while a worker was rebuilding {names or 'the body'}")
                raise
            problem = f"a worker cannot rebuild {names} ({error!r}), and keeps its own"
            warnings.warn(f"{problem}; set that up in `initializer`", RuntimeWarning, stacklevel=1)
            return _Group(header, {}, [])

    def _own_group(self, header: GroupHeader) -> _Group | None:
        """Return this worker's own values if they equal the caller's, since copies may not do."""
        if header.fingerprint is None:
            return None
        values = {
            at: variables.contents(at, variables.read_in_worker(at)) for at in header.addresses
        }
        pickler = pickled.StatePickler(self._own_modules)
        with contextlib.suppress(Exception):
            if pickled.fingerprint(pickler.pack(list(values.values()))) == header.fingerprint:
                return _Group(header, values, pickler.instances)
        return None


def _set_code(address: Address, marshalled: bytes) -> None:
    """Give a function the caller's code, since its file may have been edited since the import."""
    function, code = variables.read_in_worker(address), marshal.loads(marshalled)
    if type(function) is not FunctionType or function.__code__.co_freevars != code.co_freevars:
        raise InputError(
            f"{address} is not the same in a worker, which has imported its module afresh; "
            "if the file has been edited, reload the module or start the program again"
        )
    if function.__code__ != code:
        function.__code__ = code
