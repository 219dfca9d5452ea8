from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from joulepace.pool.shipping.constants import ConstantRegistry
from joulepace.pool.shipping.module_globals import GlobalsTracker
from joulepace.worker.protocol._packets import LoopMessage, Payload

# The value that a snapshot records for a key that is absent.
MISSING: object

class Snapshot:
    """A record of the state that a pickle was made from, which is far cheaper to check."""

    def __init__(
        self,
        entries: list[tuple[dict[Any, Any], object, object]],
        attributes: list[tuple[object, str, object]],
        lengths: list[tuple[Any, int]],
        checks: list[Callable[[], bool]],
    ) -> None:
        """Expect these values in dicts and attributes, these lengths, and these checks to pass."""

    def extended(
        self, attributes: list[tuple[Any, str, Any]], lengths: list[tuple[Any, int]]
    ) -> Snapshot:
        """Return a snapshot that covers these too."""

    def is_current(self) -> bool:
        """Tell whether all that was recorded is still as it was."""

class WorkerCache:
    """The caller's record of what one worker has been sent, and keeps between calls."""

    def drop_constants(self) -> list[int]:
        """Forget all of the worker's constants, and return their keys."""

class _Transport(Protocol):
    @property
    def shares_machine(self) -> bool: ...
    @property
    def workers(self) -> Mapping[int, object]: ...
    def send(self, worker_id: int, message: LoopMessage, payload: Payload) -> None: ...

class TaskSender:
    """Sends the chunks of one loop through a back end, each with whatever its worker lacks."""

    body: Callable[..., Any]

    def __init__(
        self,
        backend: _Transport,
        constants: ConstantRegistry,
        module_globals: GlobalsTracker,
        body: Callable[..., Any],
        items: Sequence[Any] | None,
    ) -> None:
        """With `items`, the body gets two more arguments: a chunk's start, and its items."""
