"""What the loops and tasks of one pool share in order to send their state to workers."""

import threading
from collections import deque
from collections.abc import Iterable
from typing import Any

from joulepace.pool.shipping import packing
from joulepace.pool.shipping._sender import Snapshot
from joulepace.pool.shipping.change_detector import SnapshotBuilder
from joulepace.pool.shipping.constants import ConstantRegistry
from joulepace.pool.shipping.large_arrays import LargeArrays
from joulepace.pool.shipping.mappings import MappingRegistry
from joulepace.pool.shipping.stored import Stored
from joulepace.pool.shipping.variable import VariablePacker
from joulepace.worker.payloads.definitions import globals_in_caller
from joulepace.worker.state import variables
from joulepace.worker.state.user_modules import UserModuleCollector
from joulepace.worker.state.variables import Address


class Shipper:
    """Holds a pool's constants, variables, large arrays and mappings."""

    def __init__(self, shares_machine: bool, allows_pickle: bool) -> None:
        self.shares_machine = shares_machine
        # This says whether results may come back as pickles.
        self.allows_pickle = allows_pickle or shares_machine
        # A task is packed by the thread that submits it, perhaps while another calls a loop.
        self.lock = threading.RLock()
        # The caller has let go of the values with these keys, and workers may still hold them.
        self.released_keys: deque[int] = deque()
        self.modules = UserModuleCollector()
        self.constants = ConstantRegistry(self.modules.names, self.released_keys)
        mappings = MappingRegistry(self.released_keys, shares_machine)
        self.context = packing.PackingContext(self.modules.names, self.constants.by_id, mappings)
        self.variables = VariablePacker(self._variables_pickler, self._new_builder)
        # A call borrows its arguments, while tasks and other machines need lasting copies.
        self.borrowed_arrays = LargeArrays(self.released_keys, keeps_recent=True)
        self.copied_arrays = LargeArrays(self.released_keys, keeps_recent=True)
        self._variables_arrays = LargeArrays(self.released_keys, keeps_recent=False)
        # This is the program of the pool's initializer, if it has one.
        self.initializer: Stored | None = None
        # A variable that the initializer sets may hold an object of any of these.
        self.initializers_classes: list[type] = []
        self._after_initializer: dict[Address, Any] = {}
        self._per_process: set[Address] = set()
        self._seen_reloads = 0

    def add_constant(self, value: object) -> Any:
        """Register a constant, and return the copy that stands for it."""
        with self.lock:
            self.modules.refresh()
            return self.constants.add(value)

    def on_fork(self) -> None:
        """Get a new lock in a forked child, where the thread that held the old one is gone."""
        self.lock = threading.RLock()

    def take_reload(self) -> bool:
        """Tell whether a module was reloaded since the last time, and so is old in workers."""
        was_reloaded = self._seen_reloads != self.modules.reloads
        self._seen_reloads = self.modules.reloads
        return was_reloaded

    def set_initializer(
        self, program: Stored, addresses: Iterable[Address], classes: list[type]
    ) -> None:
        """Take the pool's initializer, and remember the values that its variables have now."""
        self.initializer = program
        self.initializers_classes = classes
        for address in addresses:
            value = variables.find(globals_in_caller(address.module), address.path)
            self._after_initializer |= variables.with_parts(address, value, self.modules.names)

    def leave_to_workers(self, addresses: Iterable[Address]) -> None:
        """Stop sending the variables that the initializer sets, until the program sets them."""
        self._per_process.update(addresses)

    def is_per_process(self, address: Address, value: object) -> bool:
        """Tell whether each process has a value of its own for this variable."""
        return address in self._per_process and self._is_as_initialized(address, value)

    def has_per_process_parts(self, address: Address, value: object) -> bool:
        """Tell whether that is so for some of what a variable's object holds."""
        depth = len(address.path)
        return self._is_as_initialized(address, value) and any(
            other._replace(path=other.path[:depth]) == address for other in self._per_process
        )

    def expect_same_per_process(self, snapshot: Snapshot) -> None:
        """Have a snapshot check that `leave_to_workers` is told of no more variables."""
        if self.initializer:
            snapshot.expect(self._per_process.__len__, len(self._per_process))

    def try_to_pack(self, value: object) -> None:
        """Raise whatever the pickler does for a value that cannot be sent."""
        packing.new_pickler(self.context, None).pack(value)

    def goes_by_reference(self, value: Any) -> bool:
        """Tell whether workers see a value's present contents without being sent them."""
        if id(value) in self.constants.by_id:
            return True
        is_array = type(value) in packing.ARRAY_TYPES
        return is_array and self.context.mappings.find(value, value.flags.writeable) is not None

    def _is_as_initialized(self, address: Address, value: object) -> bool:
        return self._after_initializer.get(address, variables.MISSING) is value

    def _variables_pickler(self) -> packing.ShippingPickler:
        return packing.new_pickler(self.context, self._variables_arrays)

    def _new_builder(self) -> SnapshotBuilder:
        return SnapshotBuilder(self.modules.names, self.goes_by_reference)
