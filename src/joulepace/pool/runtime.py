"""What the loops of one pool share: its workers, its constants and the place for their lessons."""

import contextlib
import os
import threading
import weakref
from typing import Protocol

from joulepace.common.errors import JoulepaceError
from joulepace.pool.backends.base import WORKER_WAIT_S, Backend, NoWorkersError
from joulepace.pool.backends.processes import ProcessBackend
from joulepace.pool.execution import LoopTimeoutError
from joulepace.pool.profile_store import ProfileSaver, ProfileStore
from joulepace.pool.shipping.constants import Constants
from joulepace.worker import clock

# Calls that follow each other closely look for workers that have come or gone only this often.
MUSTER_EVERY_S = 0.25

_WORKSHOPS: "weakref.WeakSet[PoolRuntime]" = weakref.WeakSet()


class StepListener(Protocol):
    def begin_step(self, now_s: float) -> None: ...

    def end_step(self, now_s: float, is_whole: bool) -> None: ...


class PoolRuntime:
    """It closes itself once the pool and all its loops are gone, or the program ends."""

    def __init__(self, crew: Backend | None, notebook: ProfileStore | None = None) -> None:
        """Without a crew, the caller computes."""
        self.constants = Constants()
        self.keeper = ProfileSaver(notebook)
        # Threads may share a pool. Their loops take turns.
        self.lock = threading.RLock()
        self.is_engaged = False
        # Why it cannot be used.
        self.refusal: str | None = None
        # Time steps so far. A call outside any marked step is a step by itself.
        self.steps = 0
        # It chooses the frequencies, under an objective other than time.
        self.pilot: StepListener | None = None
        self._depth = 0
        self._is_serial = crew is None
        self._crews = [crew] if crew else []
        self._muster_due_s = 0.0
        # Unwound when it closes, before the workers end.
        self.cleanup = contextlib.ExitStack()
        self.cleanup.callback(self.keeper.close)
        self._finalizer = weakref.finalize(self, _close, os.getpid(), self._crews, self.cleanup)
        _WORKSHOPS.add(self)

    def crew_for(
        self, must_isolate: bool = False, timeout_s: float | None = None
    ) -> Backend | None:
        """For the next call. None: it runs in the caller, as does one within another."""
        if self.refusal:
            raise JoulepaceError(self.refusal)
        if self.is_engaged or (self._is_serial and not must_isolate):
            return None
        if not self._crews:
            self._crews.append(ProcessBackend(1, isolate=True))
        crew, now_s = self._crews[0], clock.now_s()
        if must_isolate:
            crew.hire_spare()
        if crew.is_changed or now_s >= self._muster_due_s:
            self.keeper.on_time(now_s)
            try:
                crew.muster(min(timeout_s or WORKER_WAIT_S, WORKER_WAIT_S))
            except NoWorkersError as error:
                if timeout_s:
                    raise LoopTimeoutError(str(error)) from None
                raise
            except JoulepaceError:
                raise
            except BaseException:
                crew.reset()
                raise
            crew.is_changed, self._muster_due_s = False, now_s + MUSTER_EVERY_S
        return crew

    def begin_step(self) -> None:
        """With the lock held, as for `end_step`. Steps within a step are part of it."""
        if self.pilot is not None and not (self._depth or self.refusal):
            self.pilot.begin_step(clock.now_s())
        self._depth += 1

    def end_step(self, is_whole: bool) -> None:
        self._depth -= 1
        if not self._depth:
            self.steps += is_whole
            if self.pilot is not None and not self.refusal:
                self.pilot.end_step(clock.now_s(), is_whole)

    def close(self) -> None:
        self.refusal = self.refusal or "the pool is closed; call the loop inside its `with` block"
        self._finalizer()


def _disown_all() -> None:
    for workshop in _WORKSHOPS:
        workshop.refusal = "a pool cannot be used after a fork; make a new one in the child"
        # Another thread may have held it.
        workshop.lock = threading.RLock()


os.register_at_fork(after_in_child=_disown_all)


def _close(pid: int, crews: list[Backend], cleanup: contextlib.ExitStack) -> None:
    # A forked copy must leave its parent's workers and sockets alone.
    if os.getpid() == pid:
        try:
            cleanup.close()
        finally:
            for crew in crews:
                crew.close()
