"""Keeps a body, and every variable that it can reach, the same in workers as in the caller."""

import mmap
import pickle
from collections.abc import Iterable
from typing import Any

from joulepace.pool.shipping._sender import Snapshot
from joulepace.pool.shipping.constants import Constant, constants_among
from joulepace.pool.shipping.discovery import Discovery
from joulepace.pool.shipping.shipper import Shipper
from joulepace.pool.shipping.stored import Stored
from joulepace.pool.shipping.unsendable import unsendable
from joulepace.pool.shipping.variable import Pack, Variable, expect_in_place
from joulepace.worker.state import store, variables
from joulepace.worker.state.variables import BODY, Address

# Of the code that arguments have led to, a loop goes on following at most so many definitions.
MAX_ROOTS = 32


class Program(Stored):
    """A body with its variables at one moment, which workers store under one key."""

    packs: list[Pack]
    # This has, by id, the user's objects in those: a group's key, and the object's index there.
    anchors: dict[int, tuple[int, int]]
    constants: list[Constant]
    mappings: dict[int, mmap.mmap]
    # This says whether the body can reach memory that it shares with the caller, and write to it.
    has_writable: bool
    # These are the names in its code.
    names: set[str]
    # These variables hold what no pickle shows, so a worker's may differ from the caller's.
    opaque: list[str]


class ProgramTracker:
    """Makes the `Program` of one loop, and a new one whenever anything in that has changed."""

    def __init__(self, shipper: Shipper, body: object) -> None:
        self._shipper = shipper
        self._body = body
        self._body_variable = Variable(BODY, shipper.variables)
        self._roots: dict[object, Any] = {}
        self._discovery: Discovery | None = None
        self._variables: list[Variable] = []
        # This has the definitions to which each variable led when it was found.
        self._leads: dict[Variable, set[object] | None] = {}
        self._program: Program | None = None
        self._unlocks_arguments = False
        # While this is current, so is the program. There is none if some variable has none.
        self.snapshot: Snapshot | None = None

    @property
    def addresses(self) -> list[Address]:
        """The addresses of the variables in the latest program."""
        return [variable.address for variable in self._variables if variable.address.module]

    def follow(self, definitions: Iterable[Any], is_all: bool = False) -> bool:
        """Also cover the code that arguments lead to, or only that. Return whether that is news."""
        found = {_identity(definition): definition for definition in definitions}
        if found.keys() == self._roots.keys() if is_all else found.keys() <= self._roots.keys():
            return False
        self._roots = found if is_all or len(self._roots) > MAX_ROOTS else self._roots | found
        self.snapshot = self._discovery = None
        return True

    def forget_followed(self) -> bool:
        """Undo `follow`, and return whether there was anything to undo."""
        roots, self._roots = self._roots, {}
        if roots:
            self.snapshot = self._discovery = None
        return bool(roots)

    def unlock_arguments(self) -> None:
        """Let the programs from now on leave the arrays among their arguments writable."""
        self._unlocks_arguments = True
        self.snapshot = self._program = None

    def capture(self) -> Program:
        """Return the present program, as the same object for as long as nothing changes."""
        self.snapshot = None
        if self._discovery is None or not self._refresh_variables(self._discovery):
            self._discovery = self._program = None
            self._discovery = self._discover()
        packs = [variable.pack for variable in self._variables if variable.pack]
        packs = self._shipper.variables.grouped(packs)
        if self._program is None or packs != self._program.packs:
            self._program = self._new_program(self._discovery, packs)
        if all(variable.snapshot is not None for variable in self._variables):
            self.snapshot = self._joint_snapshot(self._discovery)
        return self._program

    def _refresh_variables(self, discovery: Discovery) -> bool:
        """Refresh the known variables, and return whether they are still all that there are."""
        if not discovery.snapshot.is_current():
            return False
        for variable in self._variables:
            variable.refresh(variable.read())
        return all(_leads_of(variable) == leads for variable, leads in self._leads.items())

    def _discover(self) -> Discovery:
        shipper = self._shipper
        shipper.modules.refresh()
        found: list[Variable] = []

        def on_variable(address: Address, value: Any) -> list[Any]:
            if shipper.is_per_process(address, value):
                expect_in_place(discovery.snapshot, address, value)
                return shipper.initializers_classes
            if shipper.has_per_process_parts(address, value):
                return on_parts(address, value)
            is_body = address == BODY
            variable = self._body_variable if is_body else shipper.variables.variable_at(address)
            if variable.error:
                variable.snapshot = None
            variable.refresh(value)
            found.append(variable)
            if variable.error and address.is_importable and not address.is_inside:
                return on_parts(address, value)
            return variable.pack.definitions if variable.pack else []

        def on_parts(address: Address, value: Any) -> list[Any]:
            """Send what an object holds, one by one, into the object that a worker has itself."""
            parts = variables.parts_of(address, value, shipper.modules.names)
            if parts is None:
                return []
            expect_in_place(discovery.snapshot, address, value)
            discovery.snapshot.expect(parts.__len__, len(parts))
            leads = [type(value)] if type(value).__module__ in shipper.modules.names else []
            for name, part in list(parts.items()):
                leads += on_variable(address.child(name), part)
            return leads

        discovery = Discovery(shipper.modules.names, shipper.shares_machine, on_variable)
        shipper.expect_same_per_process(discovery.snapshot)
        discovery.run([*on_variable(BODY, self._body), *self._roots.values()])
        for variable in found:
            self._check_sendable(variable, discovery)
        self._variables = found
        self._leads = {variable: _leads_of(variable) for variable in found}
        return discovery

    def _check_sendable(self, variable: Variable, discovery: Discovery) -> None:
        """Raise an error for a variable that cannot be sent, unless a worker can have its own."""
        address, value = variable.address, variable.value
        if variable.error is None:
            return
        if address.is_importable:
            discovery.imports[address.module] = None
        elif address in discovery.named_globals or not address.module:
            named = [("the body" if address == BODY else str(address), value)]
            if address.is_inside:
                attributes = variables.class_attributes(value).items()
                named = [(f"{value.__name__}.{name}", item) for name, item in attributes]
            error = unsendable(named, variable.error, self._shipper.try_to_pack)
            raise error from variable.error

    def _new_program(self, discovery: Discovery, packs: list[Pack]) -> Program:
        shipper = self._shipper
        groups = [pack.as_group(shipper.released_keys) for pack in packs]
        without_pack = [variable for variable in self._variables if variable.pack is None]
        stored = store.Program(
            list(discovery.imports),
            [group.key for group in groups],
            [variable.address for variable in without_pack],
            self._unlocks_arguments,
            shipper.allows_pickle,
        )
        program = Program([pickle.dumps(stored)], shipper.released_keys)
        program.needs = [*(need for pack in packs for need in pack.needs), *groups]
        program.has_code = any(need.has_code for need in program.needs)
        program.packs = packs
        program.anchors = {
            id(instance): (group.key, index)
            for pack, group in zip(packs, groups, strict=True)
            for index, instance in enumerate(pack.instances)
        }
        program.constants = constants_among(program.needs)
        program.mappings = {key: memory for pack in packs for key, memory in pack.mappings.items()}
        program.has_writable = any(pack.has_writable for pack in packs)
        program.names = discovery.names
        program.opaque = [
            "the body's C library" if variable.address == BODY else str(variable.address)
            for variable in self._variables
            if variable.error or (variable.pack and variable.pack.has_library)
        ]
        return program

    def _joint_snapshot(self, discovery: Discovery) -> Snapshot:
        snapshot = Snapshot()
        snapshot.absorb(discovery.snapshot)
        for variable in self._variables:
            expect_in_place(snapshot, variable.address, variable.value)
            if variable.snapshot is not None:
                snapshot.absorb(variable.snapshot)
        return snapshot


def _identity(definition: Any) -> object:
    """Return what tells definitions apart. Closures that share their code lead to the same."""
    return id(getattr(definition, "__code__", definition))


def _leads_of(variable: Variable) -> set[object] | None:
    """Return the definitions to which a variable leads, or None if it cannot be sent."""
    if variable.error:
        return None
    return set(map(_identity, variable.pack.definitions)) if variable.pack else set()
