"""Keeps an agent's workers running for the programs that the controller has lent them to."""

import itertools
import logging
import math
import os
import pwd
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from joulepace.agent.lent_process import LentProcess
from joulepace.common.address import HostPort
from joulepace.common.errors import InputError, JoulepaceError
from joulepace.common.schema import as_text
from joulepace.wire.keys import Identity
from joulepace.wire.pool_messages import Death, Loan, LoanReport, Offer
from joulepace.wire.timeouts import DEFAULT_TIMEOUTS, Timeouts
from joulepace.wire.user_key import UserKey, key_path
from joulepace.worker.affinity import Affinity
from joulepace.worker.config import (
    LEAVING_S,
    MockCoreSpec,
    RelayConfig,
    RelayedConfig,
    WorkerConfig,
)
from joulepace.worker.protocol.messages import Ready

log = logging.getLogger(__name__)

# A worker that cannot start must not be started again and again without a pause.
MIN_RESTART_INTERVAL_S = 1.0
MAX_DEATHS_KEPT = 32
# These are from linux/prctl.h.
PR_CAP_AMBIENT = 47
PR_CAP_AMBIENT_CLEAR_ALL = 4


def worker_user(name: str | None) -> pwd.struct_passwd | None:
    """Return the user that `--worker-user` names, or None if that is the agent's own.

    For another user, it also makes sure that workers inherit none of the agent's capabilities.
    """
    if name is None:
        if os.geteuid() == 0:
            raise InputError(
                "workers run whatever a client sends, and this agent runs as root; "
                "name their user with --worker-user, which may be root"
            )
        return None
    try:
        user = pwd.getpwuid(int(name)) if name.isdecimal() else pwd.getpwnam(name)
    except KeyError:
        raise InputError(f"--worker-user: this machine has no user {name}") from None
    if user.pw_uid == os.geteuid():
        return None
    _keep_capabilities_from_children()
    return user


def _keep_capabilities_from_children() -> None:
    """Clear the ambient capabilities of this thread, which is the one that starts the workers.

    An agent that is not root may still have the right to change user, and the kernel clears ambient
    capabilities only when root changes user. A worker that inherited them could become the agent
    again and read its key.
    """
    import ctypes

    arguments = map(ctypes.c_ulong, (PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0))
    if ctypes.CDLL(None, use_errno=True).prctl(PR_CAP_AMBIENT, *arguments):
        raise JoulepaceError(f"workers need Linux 4.3 or later: {os.strerror(ctypes.get_errno())}")


@dataclass
class _Slot:
    """Room for one worker process, which serves one loan at a time."""

    affinity: Affinity
    # The offer that it serves, or None while it is free.
    offer_id: str | None = None
    process: LentProcess | None = None
    # The random name of the current process, by which a program can have it replaced.
    token: str = ""
    started_s: float = -math.inf
    dismissed_s: float = -math.inf


class _Leaver(NamedTuple):
    """A worker that is finishing its chunks, or a relay that is waiting for such workers."""

    process: LentProcess
    offer_id: str
    # A worker has these. Its link is held by its relay, or else by itself.
    slot: _Slot | None = None
    token: str = ""
    relay: LentProcess | None = None


@dataclass
class _LoanState:
    """A loan, and what the agent has to report about it."""

    loan: Loan
    deaths: deque[Death] = field(default_factory=lambda: deque(maxlen=MAX_DEATHS_KEPT))
    problem: str | None = None
    relay: LentProcess | None = None


class WorkerSupervisor:
    """Starts, replaces and kills the worker processes that an agent lends to programs.

    The controller says only how many workers each program is to have. The supervisor makes that
    true, and keeps it true when workers crash. It has one slot for each worker that the agent
    offers: `assign` gives slots to loans, and `poll` starts a process in each slot that lacks one.
    Chunks never pass through the agent. Its only worker connects straight to the program, and
    several share one connection, which a relay holds.

    A worker that is no longer lent is recalled: it finishes the chunks that it holds and ends, or
    is killed after `LEAVING_S`. Its slot is free for another program meanwhile.
    """

    def __init__(
        self,
        affinities: Sequence[Affinity],
        node: str,
        controller_host: str,
        has_keys: bool,
        user: pwd.struct_passwd | None,
        mock_cores: Sequence[MockCoreSpec] = (),
    ) -> None:
        """Make one slot for each affinity. On a mock, `mock_cores` has one for each kind."""
        self._slots = [_Slot(affinity) for affinity in affinities]
        self._mock_cores = mock_cores
        self._node = node
        self._controller_host = controller_host
        # Without the controller's keys, the workers' keys are derived from the user's own.
        self._user_key = UserKey() if affinities and not has_keys else None
        self._user = user
        self._loans: dict[str, _LoanState] = {}
        self._leavers: list[_Leaver] = []
        # These were killed, and have not been seen to end.
        self._dying: set[LentProcess] = set()
        self._timeouts = DEFAULT_TIMEOUTS
        self.set_manner(is_idle=False, needs_relay=False, replacement_s=0.0)

    def reports(self) -> tuple[LoanReport, ...]:
        """Return each loan's latest deaths, and why its workers cannot start, if so."""
        return tuple(
            LoanReport(offer_id, tuple(state.deaths), state.problem)
            for offer_id, state in self._loans.items()
        )

    def processes(self) -> list[LentProcess]:
        """Return all workers and relays, with those that are leaving."""
        return [
            *(slot.process for slot in self._slots if slot.process),
            *(state.relay for state in self._loans.values() if state.relay),
            *(leaver.process for leaver in self._leavers),
        ]

    def set_manner(self, is_idle: bool, needs_relay: bool, replacement_s: float) -> None:
        """Say how workers start, and how long a dismissed one's slot stays empty.

        A worker that may be stopped or starved `needs_relay`, which answers its program meanwhile.
        """
        self._is_idle = is_idle
        self._uses_relays = needs_relay or len(self._slots) > 1
        self._replacement_s = replacement_s

    def assign(self, loans: Sequence[Loan], timeouts: Timeouts, now_s: float) -> None:
        """Give the slots to `loans`, kill dismissed workers, and recall those that are not needed.

        Workers that start later use `timeouts` on the link to their program.
        """
        self._timeouts = timeouts
        missing = {loan.offer.id: loan.workers for loan in loans}
        dismissed = {token for loan in loans for token in loan.dismissed}
        for slot in self._slots:
            if slot.process and slot.token in dismissed:
                self._kill(slot)
                slot.dismissed_s = now_s
            if slot.offer_id and missing.get(slot.offer_id, 0) > 0:
                missing[slot.offer_id] -= 1
            else:
                self._recall(slot, now_s)
                slot.offer_id = None
                slot.started_s = slot.dismissed_s = -math.inf
        for leaver in self._leavers:
            if leaver.token in dismissed:
                self._end(leaver.process)
        previous = self._loans
        self._loans = {}
        for loan in loans:
            state = previous.pop(loan.offer.id, None) or _LoanState(loan)
            state.loan = loan
            self._loans[loan.offer.id] = state
        for state in previous.values():
            self._retire_relay(state, now_s)
        free_slots = (slot for slot in self._slots if slot.offer_id is None)
        for offer_id, count in missing.items():
            for slot in itertools.islice(free_slots, count):
                slot.offer_id = offer_id

    def replace(self, process: LentProcess, now_s: float) -> None:
        """Recall a worker, or a relay with all its workers, so that new ones start."""
        for slot in self._slots:
            relay = self._loans[slot.offer_id].relay if slot.offer_id else None
            if process in (slot.process, relay):
                self._recall(slot, now_s)
        for state in self._loans.values():
            if state.relay is process:
                self._retire_relay(state, now_s)

    def poll(self, now_s: float) -> bool:
        """Start the workers that are missing, and return whether there is news to report."""
        for process in [process for process in self._dying if process.exit_reason()]:
            process.kill()
            self._dying.remove(process)
        self._end_failed_relays()
        has_news = self._end_leavers(now_s)
        for index, slot in enumerate(self._slots):
            if slot.offer_id is None:
                continue
            state = self._loans[slot.offer_id]
            if slot.process and (how := slot.process.exit_reason()):
                log.warning("a worker has ended %s", how)
                state.deaths.append(Death(slot.token, how))
                self._kill(slot)
                has_news = True
            if slot.process and slot.process.has_link and self._uses_relays:
                self._recall(slot, now_s)
            if not slot.process and self._may_start(slot, now_s):
                slot.started_s = now_s
                old_problem = state.problem
                state.problem = self._start(index, slot, state)
                if state.problem and state.problem != old_problem:
                    log.warning("%s", state.problem)
                    has_news = True
        return has_news

    def close(self) -> None:
        """Kill all workers. The supervisor can be given new loans afterwards."""
        for process in (*self.processes(), *self._dying):
            process.kill()
        self._dying = set()
        self._slots = [_Slot(slot.affinity) for slot in self._slots]
        self._loans, self._leavers = {}, []

    def _may_start(self, slot: _Slot, now_s: float) -> bool:
        # A program gives up the worker in a slot as soon as another one greets it from there.
        is_taken = any(
            leaver.slot is slot and leaver.offer_id == slot.offer_id for leaver in self._leavers
        )
        return (
            not is_taken
            and now_s - slot.started_s >= MIN_RESTART_INTERVAL_S
            and now_s - slot.dismissed_s >= self._replacement_s
        )

    def _recall(self, slot: _Slot, now_s: float) -> None:
        """Empty a slot. Its worker may still finish the chunks that it holds."""
        if slot.process and slot.offer_id:
            relay = None if slot.process.has_link else self._loans[slot.offer_id].relay
            (relay or slot.process).recall(slot.token)
            slot.process.retire(now_s + LEAVING_S)
            self._leavers.append(_Leaver(slot.process, slot.offer_id, slot, slot.token, relay))
            slot.process = None

    def _retire_relay(self, state: _LoanState, now_s: float) -> None:
        if state.relay:
            state.relay.retire(now_s + LEAVING_S)
            self._leavers.append(_Leaver(state.relay, state.loan.offer.id))
            state.relay = None

    def _end_leavers(self, now_s: float) -> bool:
        """Clear away the leavers that have ended or are overdue, and return whether any worker."""
        ended = [
            leaver
            for leaver in self._leavers
            if leaver.process.exit_reason()
            or now_s >= leaver.process.deadline_s
            or (leaver.relay and leaver.relay.has_failed())
        ]
        for leaver in ended:
            if leaver.process.is_worker and now_s >= leaver.process.deadline_s:
                log.warning("a recalled worker has not finished its chunk in %g s", LEAVING_S)
            self._end(leaver.process)
            self._leavers.remove(leaver)
        return any(leaver.process.is_worker for leaver in ended)

    def _end_failed_relays(self) -> None:
        """End the workers too, which then start again with a new relay."""
        for offer_id, state in self._loans.items():
            if state.relay and state.relay.has_failed():
                log.warning("the relay of a program's workers has failed")
                for slot in self._slots:
                    if slot.offer_id == offer_id:
                        self._kill(slot)
                self._end(state.relay)
                state.relay = None

    def _start(self, index: int, slot: _Slot, state: _LoanState) -> str | None:
        """Start a worker in `slot`, and return the reason if that fails."""
        offer = state.loan.offer
        slot.token = os.urandom(8).hex()
        endpoint = f"tcp://{HostPort(offer.host or self._controller_host, offer.port)}"
        mock = self._mock_cores[slot.affinity.kind or 0] if self._mock_cores else None
        shared_fds = [mock.descriptor] if mock else []
        try:
            greeting = Ready(self._node, index, slot.token, seal=offer.seal)
            identity = self._identity(offer)
            if not (self._uses_relays or state.relay):
                config = WorkerConfig(endpoint, identity, greeting, mock, self._timeouts)
                slot.process = LentProcess(config, self._user, None, shared_fds)
            else:
                if not state.relay:
                    state.relay = LentProcess(
                        RelayConfig(endpoint, identity, self._timeouts, is_idle=self._is_idle),
                        self._user,
                    )
                with state.relay.add_worker(greeting) as channel:
                    relayed = RelayedConfig(mock, is_idle=self._is_idle)
                    slot.process = LentProcess(relayed, self._user, channel.fileno(), shared_fds)
        except (JoulepaceError, OSError) as error:
            return as_text(f"{self._node} starts no worker: {error}")
        slot.affinity.apply(slot.process.pid)
        return None

    def _identity(self, offer: Offer) -> Identity:
        """Return the keys with which a worker connects to the program that made `offer`."""
        if self._user_key:
            dispatcher, worker = self._user_key.identities(offer.id)
            if dispatcher.public != offer.dispatcher_key:
                raise JoulepaceError(
                    f"the program does not have this agent's {key_path()}; run both as one user, "
                    "or set up keys with `joulepace keys`"
                )
            return worker
        if not (offer.worker_public and offer.worker_secret):
            raise JoulepaceError("the program has sent no key for it")
        return Identity(
            "worker", "client", offer.worker_public, offer.worker_secret, offer.dispatcher_key
        )

    def _kill(self, slot: _Slot) -> None:
        if slot.process:
            self._end(slot.process)
            slot.process = None

    def _end(self, process: LentProcess) -> None:
        # Under a busy service, an idle process takes seconds to die, and the lease cannot wait.
        process.kill(waits=not self._is_idle)
        self._dying.add(process)
