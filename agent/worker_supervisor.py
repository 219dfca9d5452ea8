"""Keeps an agent's workers running for the programs that the controller has lent them to."""

import logging
import math
import os
import pwd
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from joulepace.common.address import HostPort
from joulepace.common.errors import InputError, JoulepaceError
from joulepace.common.schema import as_text
from joulepace.wire.codec import encode
from joulepace.wire.keys import Identity
from joulepace.wire.pool_messages import Death, Loan, LoanReport, Offer
from joulepace.wire.user_key import UserKey, key_path
from joulepace.worker.affinity import Affinity
from joulepace.worker.messages import MockCoreSpec, Ready, WorkerConfig
from joulepace.worker.process import WorkerProcess

log = logging.getLogger(__name__)

# A worker that cannot start must not be started again and again without a pause.
RESTART_S = 1.0
DEATHS_KEPT = 32
PR_CAP_AMBIENT, PR_CAP_AMBIENT_CLEAR_ALL = 47, 4


def worker_user(name: str | None) -> pwd.struct_passwd | None:
    """Who workers run as. None: as the agent itself."""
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
    """An agent that is not root may still have the right to change user. No worker may inherit it.

    The kernel clears ambient capabilities only when root changes user. With them, a worker could
    become the agent again and read its key. They belong to a thread: this one starts the workers.
    """
    import ctypes

    words = map(ctypes.c_ulong, (PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0))
    if ctypes.CDLL(None, use_errno=True).prctl(PR_CAP_AMBIENT, *words):
        raise JoulepaceError(f"workers need Linux 4.3 or later: {os.strerror(ctypes.get_errno())}")


@dataclass
class _Slot:
    home: Affinity
    # The offer that it serves.
    id: str | None = None
    process: WorkerProcess | None = None
    token: str = ""
    started_s: float = -math.inf


@dataclass
class _Account:
    loan: Loan
    deaths: deque[Death] = field(default_factory=lambda: deque(maxlen=DEATHS_KEPT))
    problem: str | None = None


class WorkerSupervisor:
    def __init__(
        self,
        homes: Sequence[Affinity],
        node: str,
        controller_host: str,
        has_keys: bool,
        user: pwd.struct_passwd | None,
        mock_seats: Sequence[MockCoreSpec] = (),
    ) -> None:
        """On a mock board, `mock_seats` has one for each kind of core."""
        self._slots = [_Slot(home) for home in homes]
        self._mock_seats = mock_seats
        self._node = node
        self._controller_host = controller_host
        self._user_key = UserKey() if homes and not has_keys else None
        self._user = user
        self._accounts: dict[str, _Account] = {}

    def reports(self) -> tuple[LoanReport, ...]:
        return tuple(
            LoanReport(id, tuple(each.deaths), each.problem) for id, each in self._accounts.items()
        )

    def assign(self, loans: Sequence[Loan]) -> None:
        self._accounts = {
            loan.offer.id: self._accounts.get(loan.offer.id) or _Account(loan) for loan in loans
        }
        wanted = {loan.offer.id: loan.workers for loan in loans}
        for loan in loans:
            self._accounts[loan.offer.id].loan = loan
        for slot in self._slots:
            if slot.id and wanted.get(slot.id, 0) > 0:
                wanted[slot.id] -= 1
                if slot.token in self._accounts[slot.id].loan.dismissed:
                    self._end(slot)
            else:
                self._end(slot)
                slot.id, slot.started_s = None, -math.inf
        free = (slot for slot in self._slots if slot.id is None)
        for id, count in wanted.items():
            for _, slot in zip(range(count), free, strict=False):
                slot.id = id

    def poll(self, now_s: float) -> bool:
        """Replace the workers that have ended. Returns whether there is news to report."""
        has_news = False
        for index, slot in enumerate(self._slots):
            if slot.id is None:
                continue
            account = self._accounts[slot.id]
            if slot.process and (how := slot.process.exit_reason()):
                log.warning("a worker has ended %s", how)
                account.deaths.append(Death(slot.token, how))
                self._end(slot)
                has_news = True
            if not slot.process and now_s - slot.started_s >= RESTART_S:
                slot.started_s, before = now_s, account.problem
                account.problem = self._start(index, slot, account.loan.offer)
                if account.problem and account.problem != before:
                    log.warning("%s", account.problem)
                    has_news = True
        return has_news

    def close(self) -> None:
        self.assign(())

    def _start(self, index: int, slot: _Slot, offer: Offer) -> str | None:
        """Returns why it could not."""
        slot.token = os.urandom(8).hex()
        endpoint = f"tcp://{HostPort(offer.host or self._controller_host, offer.port)}"
        mock = self._mock_seats[slot.home.kind or 0] if self._mock_seats else None
        try:
            greeting = Ready(self._node, index, slot.token, seal=offer.seal)
            slot.process = WorkerProcess(
                config=encode(WorkerConfig(endpoint, self._identity(offer), greeting, mock)),
                user=self._user,
                shared_fds=[mock.descriptor] if mock else [],
            )
        except (JoulepaceError, OSError) as error:
            return as_text(f"{self._node} starts no worker: {error}")
        slot.home.apply(slot.process.pid)
        return None

    def _identity(self, offer: Offer) -> Identity:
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

    def _end(self, slot: _Slot) -> None:
        if slot.process:
            slot.process.kill()
            slot.process = None
