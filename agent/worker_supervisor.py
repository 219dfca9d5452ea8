"""Keeps an agent's workers running for the programs that the controller has lent them to."""

import itertools
import logging
import math
import os
import pwd
import socket
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from joulepace.common.address import HostPort
from joulepace.common.errors import InputError, JoulepaceError
from joulepace.common.schema import as_text
from joulepace.wire.codec import encode
from joulepace.wire.keys import Identity
from joulepace.wire.pool_messages import Death, Loan, LoanReport, Offer
from joulepace.wire.timeouts import DEFAULT_TIMEOUTS, Timeouts
from joulepace.wire.user_key import UserKey, key_path
from joulepace.worker.affinity import Affinity
from joulepace.worker.config import MockCoreSpec, RelayConfig, RelayedConfig, WorkerConfig
from joulepace.worker.process import WorkerProcess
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
    process: WorkerProcess | None = None
    # The random name of the current process, by which a program can have it replaced.
    token: str = ""
    started_s: float = -math.inf


class _RelayProcess:
    """The relay of one loan, with the socket over which it is handed its workers."""

    def __init__(self, config: RelayConfig, user: pwd.struct_passwd | None) -> None:
        self._socket, relays_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        # A relay that is stuck must not hold up the agent.
        self._socket.setblocking(False)
        with relays_end:
            self._process = WorkerProcess(relays_end.fileno(), config=encode(config), user=user)

    def has_failed(self) -> bool:
        return bool(self._process.exit_reason()) or self._process.is_stopped()

    def add_worker(self, greeting: Ready) -> socket.socket:
        """Announce a worker, and return that worker's end of a socket to the relay."""
        relays_end, workers_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with relays_end:
            socket.send_fds(self._socket, [encode(greeting)], [relays_end.fileno()])
        return workers_end

    def kill(self) -> None:
        self._process.kill()
        self._socket.close()


@dataclass
class _LoanState:
    """A loan, and what the agent has to report about it."""

    loan: Loan
    deaths: deque[Death] = field(default_factory=lambda: deque(maxlen=MAX_DEATHS_KEPT))
    problem: str | None = None
    relay: _RelayProcess | None = None


class WorkerSupervisor:
    """Starts, replaces and kills the worker processes that an agent lends to programs.

    The controller says only how many workers each program is to have. The supervisor makes that
    true, and keeps it true when workers crash. It has one slot for each worker that the agent
    offers: `assign` gives slots to loans, and `poll` starts a process in each slot that lacks one.
    Chunks never pass through the agent. Its only worker connects straight to the program, and
    several share one connection, which a relay holds.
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
        self._timeouts = DEFAULT_TIMEOUTS

    def reports(self) -> tuple[LoanReport, ...]:
        """Return each loan's latest deaths, and why its workers cannot start, if so."""
        return tuple(
            LoanReport(offer_id, tuple(state.deaths), state.problem)
            for offer_id, state in self._loans.items()
        )

    def assign(self, loans: Sequence[Loan], timeouts: Timeouts) -> None:
        """Give the slots to `loans`, and kill the workers that are dismissed or not needed.

        Workers that start later use `timeouts` on the link to their program.
        """
        self._timeouts = timeouts
        previous = self._loans
        self._loans = {}
        for loan in loans:
            state = previous.get(loan.offer.id) or _LoanState(loan)
            state.loan = loan
            self._loans[loan.offer.id] = state
        for offer_id, state in previous.items():
            if state.relay and offer_id not in self._loans:
                state.relay.kill()
        missing = {loan.offer.id: loan.workers for loan in loans}
        for slot in self._slots:
            if slot.offer_id and missing.get(slot.offer_id, 0) > 0:
                missing[slot.offer_id] -= 1
                if slot.token in self._loans[slot.offer_id].loan.dismissed:
                    self._kill(slot)
            else:
                self._kill(slot)
                slot.offer_id = None
                slot.started_s = -math.inf
        free_slots = (slot for slot in self._slots if slot.offer_id is None)
        for offer_id, count in missing.items():
            for slot in itertools.islice(free_slots, count):
                slot.offer_id = offer_id

    def poll(self, now_s: float) -> bool:
        """Start the workers that are missing, and return whether there is news to report."""
        has_news = False
        self._end_failed_relays()
        for index, slot in enumerate(self._slots):
            if slot.offer_id is None:
                continue
            state = self._loans[slot.offer_id]
            if slot.process and (how := slot.process.exit_reason()):
                log.warning("a worker has ended %s", how)
                state.deaths.append(Death(slot.token, how))
                self._kill(slot)
                has_news = True
            if not slot.process and now_s - slot.started_s >= MIN_RESTART_INTERVAL_S:
                slot.started_s = now_s
                old_problem = state.problem
                state.problem = self._start(index, slot, state)
                if state.problem and state.problem != old_problem:
                    log.warning("%s", state.problem)
                    has_news = True
        return has_news

    def close(self) -> None:
        """Kill all workers. The supervisor can be given new loans afterwards."""
        self.assign((), self._timeouts)

    def _end_failed_relays(self) -> None:
        """End the workers too, which then start again with a new relay."""
        for offer_id, state in self._loans.items():
            if state.relay and state.relay.has_failed():
                log.warning("the relay of a program's workers has failed")
                for slot in self._slots:
                    if slot.offer_id == offer_id:
                        self._kill(slot)
                state.relay.kill()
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
            if len(self._slots) == 1:
                config = encode(WorkerConfig(endpoint, identity, greeting, mock, self._timeouts))
                slot.process = WorkerProcess(config=config, user=self._user, shared_fds=shared_fds)
            else:
                if not state.relay:
                    state.relay = _RelayProcess(
                        RelayConfig(endpoint, identity, self._timeouts), self._user
                    )
                with state.relay.add_worker(greeting) as channel:
                    slot.process = WorkerProcess(
                        channel.fileno(),
                        config=encode(RelayedConfig(mock)),
                        user=self._user,
                        shared_fds=shared_fds,
                    )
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
            slot.process.kill()
            slot.process = None
