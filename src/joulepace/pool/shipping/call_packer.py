"""Packs those arguments and items of a loop that take a pickle, for `TaskSender`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from joulepace.common.errors import InputError
from joulepace.pool.shipping import constants, packing
from joulepace.pool.shipping.constants import Constant
from joulepace.pool.shipping.large_arrays import LargeArrays
from joulepace.pool.shipping.packing import ShippingPickler
from joulepace.pool.shipping.program import Program, ProgramTracker
from joulepace.pool.shipping.shared_writes import SharedWrites
from joulepace.pool.shipping.shipper import Shipper
from joulepace.pool.shipping.stored import Stored, StoredArray
from joulepace.pool.shipping.unsendable import unsendable
from joulepace.worker.state.audit import named_arguments

_Items = Sequence[tuple[Any, ...]]


class CallPacker:
    """Pickles for one loop, and has its program cover whatever code those pickles lead to."""

    def __init__(self, shipper: Shipper, body: Callable[..., Any], is_for_tasks: bool) -> None:
        """Tasks have nothing in common, and the program goes on while they wait to be sent."""
        self.body = body
        self.tracker = ProgramTracker(shipper, body)
        # This says whether the program must be captured again.
        self.has_new_code = False
        self._shipper = shipper
        self._is_for_tasks = is_for_tasks
        self._large_arrays: LargeArrays | None = (
            shipper.copied_arrays if is_for_tasks else shipper.borrowed_arrays
        )
        self._is_unlocked = False

    def capture(self) -> Program:
        """Return the present program."""
        with self._shipper.lock:
            has_new_code, self.has_new_code = self.has_new_code, False
            try:
                return self.tracker.capture()
            except InputError:
                # The cause may lie in code that only an earlier call's arguments led to.
                if has_new_code or not self.tracker.forget_followed():
                    raise
            return self.tracker.capture()

    def unlock_arguments(self) -> None:
        """Leave the arrays among the arguments writable from now on."""
        self._is_unlocked = True
        self.tracker.unlock_arguments()

    def send_arrays_anew(self) -> None:
        """Send large arguments in every call, because the body changes the workers' copies."""
        self._large_arrays = None

    def pack_arguments(
        self, args: tuple[Any, ...], program: Program
    ) -> tuple[list[Any], ShippingPickler]:
        """Return the frames of a call's arguments, and the pickler that knows what they need."""
        frozen = () if self._is_unlocked else args
        with self._shipper.lock:
            options = self._large_arrays, program.anchors, frozen
            return self._pack(list(args), self._named_arguments(args), *options)

    def pack_items(
        self, items: _Items, start: int, stop: int, program: Program
    ) -> tuple[list[Any], ShippingPickler]:
        """Return the frames of some items of a map, and the pickler that knows what they need."""
        with self._shipper.lock:
            return self._pack(items[start:stop], _named(items, start, stop), None, program.anchors)

    def copy_items(self, items: _Items, start: int, stop: int, program: Program) -> _Items:
        """Return copies of some items of a map, such as a worker would get."""

        def is_kept(value: object) -> bool:
            return id(value) in program.anchors or self._shipper.goes_by_reference(value)

        try:
            copies: _Items = packing.copy_as_if_sent(items[start:stop], is_kept)
        except Exception:
            # This raises the error that names the item, or takes the few that only cloudpickle can.
            self.pack_items(items, start, stop, program)
            return items[start:stop]
        return copies

    def check_constants(self, used: Iterable[Constant]) -> None:
        """Raise `InputError` if the program has changed one of these constants."""
        constants.check_unchanged(used)

    def use_constants(self, used: Iterable[Constant]) -> None:
        """Check that these constants are unchanged, and follow the code that they lead to."""
        constants.check_unchanged(used)
        for constant in used:
            if constant.definitions:
                self.has_new_code |= self.tracker.follow(constant.definitions)

    def new_shared_writes(self) -> SharedWrites:
        """Make the record of the shared arrays of one call on other machines."""
        return SharedWrites(self._shipper.copied_arrays)

    def end_call(self, needs: Iterable[Stored]) -> None:
        """Let go of the large arguments of a call."""
        if not self._is_for_tasks:
            for stored in needs:
                if isinstance(stored, StoredArray):
                    stored.take_back()

    def _named_arguments(self, args: tuple[Any, ...]) -> Iterable[tuple[str, Any]]:
        if self._is_for_tasks:
            yield from args[0]._asdict().items()
        else:
            yield from named_arguments(self.body, args)

    def _pack(
        self, value: object, named: Iterable[tuple[str, Any]], *options: Any
    ) -> tuple[list[Any], ShippingPickler]:
        pickler = packing.new_pickler(self._shipper.context, *options)
        try:
            frames = pickler.pack(value)
        except Exception as error:
            raise unsendable(named, error, self._shipper.try_to_pack) from error
        used = constants.constants_among(pickler.needs)
        constants.check_unchanged(used)
        leads = [
            *pickler.definitions,
            *(each for constant in used for each in constant.definitions),
        ]
        # A task must not fail, or be slowed, by what another task needs.
        self.has_new_code |= self.tracker.follow(leads, is_all=self._is_for_tasks)
        return frames, pickler


def _named(items: _Items, start: int, stop: int) -> Iterable[tuple[str, Any]]:
    for index in range(start, stop):
        yield from ((f"item {index}", argument) for argument in items[index])
