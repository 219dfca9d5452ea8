"""All that a worker keeps for its pool between chunks, and the messages that concern that."""

import os
import time
from collections.abc import Callable
from typing import Any

from joulepace.wire.codec import Message
from joulepace.worker.blas_threads import THREAD_VARIABLES
from joulepace.worker.payloads import remote_errors, safe
from joulepace.worker.protocol import messages
from joulepace.worker.protocol._packets import Payload
from joulepace.worker.protocol.frames import Frames
from joulepace.worker.state import audit, variables
from joulepace.worker.state.forwarding import Forwarder
from joulepace.worker.state.settings import SettingsApplier
from joulepace.worker.state.shared_copies import SharedCopies
from joulepace.worker.state.store import WorkerStore
from joulepace.worker.state.user_modules import UserModuleFinder
from joulepace.worker.state.variables import Address

# An audit covers a program's key, and the values of a call by their names.
_Subject = tuple[int, list[tuple[str, Any]]]


class WorkerState:
    """Does the rare parts of a worker's job. `ChunkHandler` does those of every chunk.

    Whatever may fail waits for the next chunk, so that the failure can be reported for that.
    """

    def __init__(self, send: Callable[[Message, Payload], object], is_local: bool) -> None:
        self._send = send
        self._is_local = is_local
        self._modules = UserModuleFinder()
        self.forwarder = Forwarder(lambda items: self._send_data(messages.Forwarded(), items))
        # A local worker has inherited all but these from the caller.
        own_environ = dict.fromkeys(THREAD_VARIABLES, "1") if is_local else dict(os.environ)
        self._settings = SettingsApplier(self.forwarder, own_environ, is_local)
        self.store = WorkerStore(self._modules, self._settings)
        self._shared = SharedCopies(self.store)
        self._new_settings: Frames | None = None
        self._initializer_key: int | None = None
        self._shared_keys: list[tuple[int, int]] = []
        self._is_auditing = False
        self._audited: tuple[_Subject, audit.Record] | None = None
        self._changes: dict[str, bool] = {}
        self._audit_s = 0.0

    @property
    def has_work(self) -> bool:
        """Whether the next chunk must be surrounded by the methods below."""
        is_behind = self._new_settings is not None or self._initializer_key is not None
        return is_behind or self._is_auditing or bool(self._shared_keys)

    def on_message(self, message: Message, frames: Frames) -> None:
        """Act on a message that is neither a chunk nor the end of a call."""
        if isinstance(message, messages.Settings):
            self._new_settings = frames
        elif isinstance(message, messages.UserModules):
            self._modules.install(safe.unpack(frames))
        elif isinstance(message, messages.SharedContents):
            self._shared_keys = safe.unpack(frames)
        elif isinstance(message, messages.Initialize):
            self._on_initialize(message.key)
        elif isinstance(message, messages.BeginAudit):
            self._is_auditing = True
            self._audited, self._changes, self._audit_s = None, {}, 0.0
        elif isinstance(message, messages.EndAudit):
            self._compare()
            self._is_auditing = False
            self._send_data(messages.AuditReport(self._audit_s), self._changes)

    def drop(self, key: int) -> None:
        """Free what is stored under a key."""
        self.store.drop(key)
        if key == self._initializer_key:
            self._initializer_key = None

    def reset(self) -> None:
        """Forget the pool, as a worker that is to join it again as a new one."""
        self.store = WorkerStore(self._modules, self._settings)
        self._shared = SharedCopies(self.store)
        self._initializer_key = self._audited = None
        self._shared_keys = []
        self._is_auditing = False

    def catch_up(self, key: int) -> None:
        """Get ready to install the program with this key."""
        self._apply_settings()
        if self._initializer_key is not None:
            self._initialize(self._initializer_key)
        if self._audited and self._audited[0][0] != key:
            # What the caller changes must not pass for the body's doing.
            self._compare()
        self._shared.load(self._shared_keys)

    def before_chunk(self, key: int, body: Any, args: tuple[Any, ...]) -> None:
        """Record what the body could write to, if this is the first chunk of an audit."""
        if self._is_auditing and not self._audited:
            started_s = time.monotonic()
            subject = key, [("the body", body), *audit.named_arguments(body, args)]
            self._audited = subject, self._record(subject)
            self._audit_s += time.monotonic() - started_s

    def after_chunk(self) -> None:
        """Send the caller what the chunk has written to the copies of shared arrays."""
        if writes := self._shared.take_writes():
            self._send_data(messages.SharedWrites(), writes)

    def _apply_settings(self) -> None:
        if self._new_settings is not None:
            self._settings.apply(safe.unpack(self._new_settings))
            self._new_settings = None

    def _on_initialize(self, key: int) -> None:
        self._initializer_key = key
        try:
            self._apply_settings()
            addresses = self._initialize(key)
        except BaseException as error:
            answer = Payload(remote_errors.pack(error, self._is_local))
            self._send(messages.Initialized(has_failed=True), answer)
        else:
            self._send_data(messages.Initialized(), [tuple(address) for address in addresses])

    def _initialize(self, key: int) -> list[Address]:
        """Run the initializer, and return the variables that it has set or changed."""

        def record_each() -> dict[Address, audit.Record]:
            return {
                address: self._record_alone(address, value)
                for variable in self.store.variables_of(key)
                for address, value in variables.with_parts(*variable, self._modules).items()
            }

        initializer = self.store.install(key)
        before = record_each()
        try:
            initializer()
        except BaseException as error:
            error.add_note("in the pool's initializer")
            raise
        finally:
            self.forwarder.end_chunk()
        self._initializer_key = None
        self.forwarder.keep_filters()
        self._settings.keep_own()
        return [
            address
            for address, record in record_each().items()
            if address not in before
            or record.changes_since(before[address]).keys() - audit.GLOBAL_GENERATORS
        ]

    def _record_alone(self, address: Address, value: Any) -> audit.Record:
        """Record a variable. For one whose parts are recorded apart, its identity is enough."""
        has_parts = variables.parts_of(address, value, self._modules) is not None
        return audit.Record([("variable", value)], self._modules, 0 if has_parts else None)

    def _record(self, subject: _Subject) -> audit.Record:
        key, values = subject
        named = [
            (str(address) if address.module else value.__name__, value)
            for address, value in self.store.variables_of(key)
        ]
        return audit.Record(named + values, self._modules)

    def _compare(self) -> None:
        if self._audited:
            started_s = time.monotonic()
            (subject, before), self._audited = self._audited, None
            self._changes |= self._record(subject).changes_since(before)
            self._audit_s += time.monotonic() - started_s

    def _send_data(self, message: Message, data: object) -> None:
        self._send(message, Payload(safe.pack(data)))
