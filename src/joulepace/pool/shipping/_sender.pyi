from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from joulepace.pool.scheduling._chunker import Chunk
from joulepace.pool.shipping.call_packer import CallPacker
from joulepace.pool.shipping.program import Program, ProgramTracker
from joulepace.pool.shipping.settings import SettingsTracker
from joulepace.pool.shipping.shared_writes import SharedWrites
from joulepace.pool.shipping.shipper import Shipper
from joulepace.worker.protocol._packets import LoopMessage, Payload

class Snapshot:
    """A record of the state that a pickle was made from, which is far cheaper to check."""

    def expect_entry(self, table: Mapping[Any, Any], key: object, value: object) -> None:
        """Expect this very object under a key, or for `MISSING` none."""

    def expect_attribute(self, owner: object, name: str, value: object) -> None:
        """Expect this very object as an attribute, or for `MISSING` none."""

    def expect_same_items(self, container: list[Any] | dict[Any, Any]) -> None:
        """Expect a plain list or dict to keep the very objects that it has now."""

    def expect(self, read: Callable[[], object], value: object) -> None:
        """Expect a function to return something equal to this value."""

    def expect_same_process_state(self) -> None:
        """Expect the working directory, the locale and the environment variables to stay."""

    def keep(self, value: object) -> None:
        """Keep a value alive for as long as this snapshot lives."""

    def absorb(self, other: Snapshot) -> None:
        """Expect all that another snapshot does."""

    def is_current(self) -> bool:
        """Tell whether all is as expected."""

class KeyReleaser:
    """Appends a key to a queue when it is freed."""

    def __init__(self, key: int, released_keys: deque[int]) -> None: ...

class WorkerCache:
    """The caller's record of what one worker has been sent, and keeps between calls."""

    initializer_key: int | None

    def drop_constants(self) -> list[int]:
        """Forget all that the worker stores, and return the keys."""

class Shipment:
    """All that a worker needs for one call, as it was when the call began."""

    program: Program
    # There is none unless the call has shared arrays, and its workers are on other machines.
    shared_writes: SharedWrites | None
    # These say whether the body can write to shared memory, and whether it could if unlocked.
    has_writable: bool
    has_locked: bool
    # If this is set, each worker is sent `BeginAudit` before its first chunk, and is listed here.
    is_audited: bool
    audited_workers: list[int] | None

    def freeze(self) -> None:
        """Copy whatever the program could change before the shipment is sent."""

class _Transport(Protocol):
    @property
    def shares_machine(self) -> bool: ...
    @property
    def workers(self) -> Mapping[int, object]: ...
    def send(self, worker_id: int, message: LoopMessage, payload: Payload) -> None: ...

class TaskSender:
    """Sends the chunks of one loop through a back end, each with whatever its worker lacks."""

    body: Callable[..., Any]
    tracker: ProgramTracker
    is_unlocked: bool
    allows_pickle: bool

    def __init__(
        self,
        backend: _Transport,
        shipper: Shipper,
        settings_tracker: SettingsTracker,
        packer: CallPacker,
    ) -> None: ...
    def unlock_arguments(self) -> None:
        """Leave the arrays among the arguments writable from now on."""

    def forget_followed(self) -> None:
        """Stop sending what earlier arguments have led to, which may be why a call has failed."""

    def prepare(self, args: tuple[Any, ...]) -> Shipment:
        """Pack a call. If the last argument is an `ItemSlice`, each chunk gets its own part."""

    def send_chunk(self, worker_id: int, chunk: Chunk, shipment: Shipment) -> None:
        """Send a worker one chunk of a call."""

    def initialize(self, worker_id: int) -> None:
        """Have a worker run the pool's initializer, unless it was told to before."""

    def end_call(self, shipment: Shipment) -> None:
        """Have the workers free large arguments, and whatever the caller has let go of."""
