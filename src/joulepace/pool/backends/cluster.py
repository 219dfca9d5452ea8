"""Workers that a controller lends from its agents. They connect straight to this program."""

import hmac
import logging
import os
import socket
from dataclasses import dataclass
from pathlib import Path

from joulepace.common.address import HostPort, control_endpoint, host_port
from joulepace.common.errors import InputError
from joulepace.pool.backends.base import (
    TICK_S,
    Backend,
    Event,
    Lost,
    NoWorkersError,
    Received,
    Worker,
)
from joulepace.pool.backends.controller_client import ControllerClient, ControllerProfileStore
from joulepace.wire.keys import load_identity, new_identity
from joulepace.wire.pool_messages import MAX_TOKENS, Offer
from joulepace.wire.sockets import Authenticator
from joulepace.wire.user_key import UserKey
from joulepace.worker import clock
from joulepace.worker._packets import NO_PAYLOAD, Payload
from joulepace.worker.links.tcp import DispatcherSocket
from joulepace.worker.messages import LoopMessage, Ping, Ready
from joulepace.worker.payloads.frames import Frames

log = logging.getLogger(__name__)

# At the start: how long to wait for an agent that offers workers, for the first of those that
# were lent, and for each further one.
UNLENT_S = 15.0
FIRST_S = 60.0
NEXT_S = 5.0
# While no result comes, connections are tested this often, and later more rarely.
PING_S = 0.25


def open_cluster(
    address: str, keys: Path | None, insecure: bool, most: int | None, listen: str | None
) -> tuple["ClusterBackend", ControllerProfileStore]:
    endpoint = control_endpoint(address, has_keys=bool(keys), insecure=insecure)
    identity = load_identity(keys) if keys else None
    given = None if listen is None else host_port(str(listen), "tcp")
    if listen is not None and not given:
        raise InputError(f'listen: {listen!r} is not valid; it must be like "192.168.1.5:5571"')
    user_key = None if identity else UserKey()
    borrower = ControllerClient(endpoint, identity, most)
    try:
        crew = ClusterBackend(borrower, user_key, *_addresses(endpoint, borrower.lent.host, given))
    except BaseException:
        borrower.close()
        raise
    return crew, ControllerProfileStore(endpoint, identity)


def _addresses(
    endpoint: str, controller_binds: str, given: HostPort | None
) -> tuple[HostPort, str | None]:
    """Where to listen, and the host that the agents are told."""
    controller = host_port(endpoint, "tcp")
    assert controller
    if given and given.host not in ("0.0.0.0", "::"):
        return given, given.host
    if controller.is_loopback:
        return given or HostPort(controller_binds, 0), None
    # Connecting a datagram socket sends nothing, and shows our address on the way there.
    family = socket.AF_INET6 if controller.is_ipv6 else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((controller.host, controller.port))
        host = probe.getsockname()[0]
    return given or HostPort(host, 0), host


@dataclass
class _Contact:
    route: bytes
    token: str


class ClusterBackend(Backend):
    def __init__(
        self, borrower: ControllerClient, user_key: UserKey | None, bind: HostPort, host: str | None
    ) -> None:
        super().__init__()
        self.borrower = borrower
        self._user_key = user_key
        self._bind, self._host = bind, host
        self._lent = borrower.lent
        self._warned: set[str] = set()
        self._pending: list[Event] = []
        self._heard_s = self._pinged_s = 0.0
        self._listen()

    def muster(self, patience_s: float) -> None:
        if self._is_new:
            self._wait_for_first()
        super().muster(patience_s)

    def deserted(self) -> NoWorkersError:
        lent = self.borrower.lent
        if lent.problems:
            why = "; ".join(lent.problems)
        elif not lent.offered:
            why = "no agent offers any; start the agents with --workers"
        elif not lent.workers:
            why = f"all {lent.offered} are lent to other programs"
        elif lent.deaths:
            why = f"one has ended {lent.deaths[-1].how}; see its agent's log"
        else:
            why = (
                f"{lent.workers} were lent, but none has connected to port {self._port} here; "
                "check the firewall, or give `listen` an address that the agents can reach"
            )
        return NoWorkersError(f"the pool has no workers: {why}")

    def send(self, worker: int, message: LoopMessage, parcel: Payload = NO_PAYLOAD) -> None:
        contact = self._contacts.get(worker)
        if contact and not self._listener.send(contact.route, message, parcel):
            self._lose(worker)

    def events(self, timeout_s: float) -> list[Event]:
        for route, message, payload in self._listener.receive(0.0 if self._pending else timeout_s):
            self._hear(route, message, payload)
        if self._lent is not self.borrower.lent:
            self._take_news()
        now_s = clock.now_s()
        if self._pending or not timeout_s:
            self._heard_s = now_s
        elif now_s - max(self._heard_s, self._pinged_s) > max(PING_S, (now_s - self._heard_s) / 20):
            self._pinged_s = now_s
            for worker in list(self._contacts):
                self.send(worker, Ping())
        events, self._pending = self._pending, []
        return events

    def dismiss(self, worker: int) -> None:
        if contact := self._contacts.pop(worker, None):
            del self._by_route[contact.route]
            self._expel(worker)
            self.borrower.dismiss(contact.token)

    def reset(self) -> None:
        # Ctrl-C can land between the frames of a message, so the old link cannot be trusted.
        self._listener.close()
        self.members.clear()
        self._reseat()
        self._listen()

    def close(self) -> None:
        self.borrower.close()
        self._listener.close()

    def _listen(self) -> None:
        id = os.urandom(16).hex()
        if self._user_key:
            dispatcher, worker = self._user_key.identities(id)
        else:
            dispatcher = new_identity("dispatcher", "controller")
            worker = new_identity("worker", "client", dispatcher)
        guard = Authenticator(dispatcher, {worker.public: worker.peer}.get)
        self._listener = DispatcherSocket(f"tcp://{self._bind}", guard)
        self._port = self._listener.port
        self._contacts: dict[int, _Contact] = {}
        self._by_route: dict[bytes, int] = {}
        # Also of those that have gone, since the cause may be told later.
        self._by_token: dict[str, int | None] = {}
        self._pending.clear()
        self._is_new = True
        public, secret = (None, None) if self._user_key else (worker.public, worker.secret)
        self._offer = Offer(
            id, self._host, self._port, dispatcher.public, public, secret, os.urandom(32)
        )
        self.borrower.offer(self._offer)

    def _wait_for_first(self) -> None:
        """For all that were lent if they come soon, or the first call would go to one of them."""
        started_s = joined_s = clock.now_s()
        while True:
            now_s, count = clock.now_s(), len(self.members)
            self.events(TICK_S)
            lent = self.borrower.lent
            if len(self.members) > count:
                joined_s = now_s
            if self.members:
                if len(self.members) >= lent.workers or now_s - joined_s > NEXT_S:
                    break
            elif now_s - started_s > (
                FIRST_S if lent.workers and not lent.deaths else UNLENT_S
            ) or (lent.problems and not lent.workers):
                raise self.deserted()
        self._is_new = False

    def _hear(self, route: bytes, message: LoopMessage, payload: Frames) -> None:
        worker = self._by_route.get(route)
        if not isinstance(message, Ready):
            if worker is not None:
                self._pending.append(Received(worker, message, payload))
        elif not hmac.compare_digest(message.seal, self._offer.for_node(message.node).seal):
            self._listener.drop("unauthorised", f"a worker poses as one of {message.node}")
        elif message.token not in self._by_token and worker is None:
            self._greet(route, message)

    def _greet(self, route: bytes, ready: Ready) -> None:
        label = ready.node, ready.slot
        for earlier in [each for each, member in self.members.items() if member.label == label]:
            self._lose(earlier)
        joined = self._admit(Worker(label, f"a worker on {ready.node}", ready.python))
        self._contacts[joined.worker] = _Contact(route, ready.token)
        self._by_route[route] = self._by_token[ready.token] = joined.worker
        if len(self._by_token) > len(self.members) + MAX_TOKENS:
            del self._by_token[next(k for k, v in self._by_token.items() if v not in self.members)]
        self._pending.append(joined)
        self.send(joined.worker, Ping())

    def _take_news(self) -> None:
        self._lent = self.borrower.lent
        for death in self._lent.deaths:
            if (worker := self._by_token.get(death.token)) is not None:
                self._by_token[death.token] = None
                self._lose(worker, death.how)
        if self.members:
            for problem in set(self._lent.problems) - self._warned:
                self._warned.add(problem)
                log.warning("%s", problem)

    def _lose(self, worker: int, how: str | None = None) -> None:
        self.dismiss(worker)
        self._pending.append(Lost(worker, how))
