"""The back end of `Pool.connect`: workers that a controller lends from its agents.

The controller only passes the pool's offer on to the agents. The workers that they start connect
to this program, so no chunk goes through the controller. Those of one node share a relay.
"""

import hmac
import logging
import math
import os
import socket
import time
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from joulepace.common.address import HostPort, control_endpoint, host_port
from joulepace.common.errors import InputError
from joulepace.learning.profiles import ProfileStore
from joulepace.pool.backends.base import (
    MAX_POLL_S,
    Backend,
    BackendOptions,
    Event,
    Lost,
    NoWorkersError,
)
from joulepace.pool.backends.controller_client import ControllerClient, ControllerProfileStore
from joulepace.pool.backends.node_groups import NodeGroups
from joulepace.pool.backends.workers import Participants, Worker
from joulepace.pool.energy.node_link import NodeLink
from joulepace.wire.codec import MessageError
from joulepace.wire.keys import load_identity, new_identity
from joulepace.wire.node_info import WorkerSlot
from joulepace.wire.pool_messages import CHUNK_PROTOCOL, MAX_TOKENS, Offer
from joulepace.wire.sockets import Authenticator
from joulepace.wire.user_key import UserKey
from joulepace.worker.links.tcp import PoolSocket
from joulepace.worker.node.batches import RELAY_LANE, Outbox, open_batch
from joulepace.worker.protocol._packets import (
    NO_PAYLOAD,
    Batch,
    LoopMessage,
    Payload,
    Received,
)
from joulepace.worker.protocol.frames import Frames
from joulepace.worker.protocol.messages import EndCall, Gone, Ping, Ready

log = logging.getLogger(__name__)

# A new pool waits this long for an agent that offers workers, for the first of those that were
# lent, and for each further one.
LOAN_WAIT_S = 15.0
FIRST_WORKER_WAIT_S = 60.0
NEXT_WORKER_WAIT_S = 5.0
# While no result comes, connections are tested this often at first, and later more rarely.
MIN_PING_INTERVAL_S = 0.25
# A program is told why it waits, once the controller has given the same reason for this long.
TELL_WAIT_AFTER_S = 10.0


class _Connection(NamedTuple):
    """How one worker is reached, and the token by which its agent knows it."""

    route: bytes
    lane: int
    token: str


class ClusterBackend(Backend):
    """Listens for borrowed workers, and notices when their connections or processes end."""

    def __init__(
        self,
        client: ControllerClient,
        user_key: UserKey | None,
        bind_address: HostPort,
        advertised_host: str | None,
        profile_store: ProfileStore | None = None,
    ) -> None:
        """Listen and make an offer. `user_key` stands in where the controller has no keys."""
        super().__init__(profile_store=profile_store)
        self._client = client
        self._user_key = user_key
        self._bind_address = bind_address
        self._advertised_host = advertised_host
        self._seen_lent = client.lent
        self._warned: set[str] = set()
        # Each present reason to wait has the time at which the program is to be told of it.
        self._waits_due_s: dict[str, float] = {}
        self._seen_parked_s = -math.inf
        self._events: list[Event] = []
        self._active_s = 0.0
        self._pinged_s = 0.0
        self._connections: dict[int, _Connection] = {}
        # Each worker is known here by its route and its lane.
        self._ids_by_lane: dict[tuple[bytes, int], int] = {}
        # Each route to a relay has an outbox, and is in the set while that is not empty.
        self._outboxes: dict[bytes, Outbox] = {}
        self._unsent: set[bytes] = set()
        # A send on these has failed. They are given up once their last messages have been read.
        self._broken: set[bytes] = set()
        self._nodes: Participants | None = None
        self._groups = NodeGroups(self.node_members, self._worker_ids)
        # Workers that have gone stay in here, since their agent may report the cause later.
        self._ids_by_token: dict[str, int | None] = {}
        self._ids_by_label: dict[WorkerSlot, int] = {}
        # These slots have workers of another release, which an older controller would lend.
        self._incompatible: set[WorkerSlot] = set()
        self._awaits_first_workers = True
        self._socket, self._offer = self._listen()

    @classmethod
    def open(cls, options: BackendOptions) -> Backend:
        endpoint = control_endpoint(
            options.controller, has_keys=bool(options.keys), insecure=options.insecure
        )
        identity = load_identity(options.keys) if options.keys else None
        listen = None if options.listen is None else host_port(str(options.listen), "tcp")
        if options.listen is not None and not listen:
            raise InputError(
                f'listen: {options.listen!r} is not valid; it must be like "192.168.1.5:5571"'
            )
        user_key = None if identity else UserKey()
        client = ControllerClient(endpoint, identity, options.workers)
        store = ControllerProfileStore(endpoint, identity)
        try:
            bind_address, advertised_host = _choose_addresses(endpoint, client.lent.host, listen)
            return cls(client, user_key, bind_address, advertised_host, store)
        except BaseException:
            client.close()
            store.close()
            raise

    def open_node_link(self) -> NodeLink:
        return self._client

    def send(self, worker_id: int, message: LoopMessage, payload: Payload = NO_PAYLOAD) -> None:
        """Send as `Backend` says. What goes to a relay waits for the next `poll` or `flush`."""
        if connection := self._connections.get(worker_id):
            self._send_on(connection.route, connection.lane, message, payload)
        elif worker_id in self.node_members:
            route, lane, opening = self._groups.address(worker_id)
            if opening:
                self._send_on(route, lane, opening, NO_PAYLOAD)
            self._send_on(route, lane, message, payload)
            # A node must not wait for its chunk until all other nodes have theirs.
            self.flush()

    def flush(self) -> None:
        while self._unsent:
            route = self._unsent.pop()
            if not self._socket.send(route, *self._outboxes[route].take()):
                self._broken.add(route)

    def poll(self, timeout_s: float) -> list[Event]:
        self.flush()
        self._receive(0.0 if self._events or self._broken else timeout_s)
        if self._broken:
            # Workers that were recalled have said so before their connection ended.
            while self._receive(0.0):
                pass
            while self._broken:
                self._lose_route(self._broken.pop())
        if self._seen_lent is not self._client.lent:
            self._on_new_lent()
        if self._events or not timeout_s:
            self._active_s = time.monotonic()
        else:
            self._ping_if_due()
        self.flush()
        events = self._events
        self._events = []
        return events

    def cancel(self, worker_id: int, expected_s: float = 0.0) -> None:
        if connection := self._connections.pop(worker_id, None):
            del self._ids_by_lane[connection.route, connection.lane]
            self._remove_worker(worker_id)
            self._client.replace_worker(connection.token)
        elif worker_id in self.node_members:
            # Its workers end their ranges by themselves, and the relay drops their rows.
            self.send(worker_id, EndCall())
            self._groups.abandon(worker_id)

    def nodes(self) -> Participants | None:
        if self._nodes is None:
            self._nodes = self._group_by_node()
        return self._nodes if len(self._nodes.labels) <= len(self.workers) // 2 else None

    def share_out(self, iteration_s: float, min_size: int, max_size: int) -> None:
        self._groups.begin_call(iteration_s, min_size, max_size)

    def reset(self) -> None:
        # Ctrl-C can land between the frames of a message, so the old socket cannot be trusted.
        self._socket.close()
        self._remove_all_workers()
        self._connections.clear()
        self._ids_by_lane.clear()
        self._outboxes.clear()
        self._unsent.clear()
        self._broken.clear()
        self._groups.regroup({}, [])
        self._ids_by_token.clear()
        self._incompatible.clear()
        self._events.clear()
        self._awaits_first_workers = True
        self._socket, self._offer = self._listen()

    def close(self) -> None:
        self._socket.close()

    def worker_slots(self) -> Mapping[Hashable, WorkerSlot]:
        return {worker.label: worker.label for worker in self.workers.values()}

    @property
    def workers_will_return(self) -> bool:
        # Once their nodes are back, workers still have to start. A silent controller ends this too.
        return time.monotonic() - self._seen_parked_s < FIRST_WORKER_WAIT_S

    def no_workers_error(self) -> NoWorkersError:
        lent = self._client.lent
        if lent.waits and not lent.offered:
            why = "; ".join(lent.waits)
        elif problems := self._problems():
            why = "; ".join(problems)
        elif not lent.offered:
            why = "no agent offers any; start the agents with --workers"
        elif not lent.workers:
            why = f"all {lent.offered} are lent to other programs"
        elif lent.deaths:
            why = f"one has ended {lent.deaths[-1].how}; see its agent's log"
        else:
            why = (
                f"{lent.workers} were lent, but none has connected to port {self._offer.port} "
                "here; check the firewall, or give `listen` an address that the agents can reach"
            )
        return NoWorkersError(f"the pool has no workers: {why}")

    def _listen(self) -> tuple[PoolSocket, Offer]:
        """Open a socket under new keys, and offer it to the controller."""
        offer_id = os.urandom(16).hex()
        worker_public = worker_secret = None
        if self._user_key:
            # Without keys the control channel keeps no secret, so the agents derive these too.
            pool, worker = self._user_key.identities(offer_id)
        else:
            pool = new_identity("dispatcher", "controller")
            worker = new_identity("worker", "client", pool)
            worker_public, worker_secret = worker.public, worker.secret
        pool_socket = PoolSocket(
            f"tcp://{self._bind_address}",
            Authenticator(pool, {worker.public: worker.peer}.get),
            self._client.lent.timeouts,
        )
        offer = Offer(
            id=offer_id,
            host=self._advertised_host,
            port=pool_socket.port,
            dispatcher_key=pool.public,
            worker_public=worker_public,
            worker_secret=worker_secret,
            seal=os.urandom(32),
        )
        self._client.offer(offer)
        return pool_socket, offer

    def _wait_for_workers(self, timeout_s: float) -> None:
        if self._awaits_first_workers:
            self._wait_for_first_workers()
            self._awaits_first_workers = False
            self._warn_of_problems()
        super()._wait_for_workers(timeout_s)

    def _wait_for_first_workers(self) -> None:
        """Wait for all that were lent if they come soon, so that the first call has them all."""
        started_s = joined_s = time.monotonic()
        while True:
            now_s = time.monotonic()
            count = len(self.workers)
            self.poll(MAX_POLL_S)
            lent = self._client.lent
            usable = lent.workers - len(self._incompatible)
            if len(self.workers) > count:
                joined_s = now_s
            if self.workers:
                if len(self.workers) >= usable or now_s - joined_s > NEXT_WORKER_WAIT_S:
                    return
                continue
            wait_s = FIRST_WORKER_WAIT_S if lent.workers and not lent.deaths else LOAN_WAIT_S
            if now_s - started_s > wait_s or (self._problems() and usable <= 0):
                raise self.no_workers_error()

    def _receive(self, timeout_s: float) -> bool:
        """Act on some of the messages that have come, and return whether there were any."""
        received = self._socket.receive(timeout_s)
        for route, message, frames in received:
            if isinstance(message, Batch):
                self._on_batch(route, message, frames)
            else:
                self._on_message(route, RELAY_LANE, message, frames)
        return bool(received)

    def _ping_if_due(self) -> None:
        """Test the connections in a long silence, since only a send shows that one is broken."""
        now_s = time.monotonic()
        interval_s = max(MIN_PING_INTERVAL_S, (now_s - self._active_s) / 20)
        if now_s - max(self._active_s, self._pinged_s) > interval_s:
            self._pinged_s = now_s
            for route in {connection.route for connection in self._connections.values()}:
                self._send_on(route, RELAY_LANE, Ping(), NO_PAYLOAD)

    def _group_by_node(self) -> Participants:
        lanes_by_route: dict[bytes, dict[int, int]] = {}
        names = {}
        for worker_id in self.participants(with_caller=False).worker_ids:
            route, lane, _ = self._connections[worker_id]
            lanes_by_route.setdefault(route, {})[worker_id] = lane
            names[route] = self.workers[worker_id].label[0]
        return self._groups.regroup(lanes_by_route, list(names.values()))

    def _on_workers_changed(self) -> None:
        super()._on_workers_changed()
        self._nodes = None

    def _send_on(self, route: bytes, lane: int, message: LoopMessage, payload: Payload) -> None:
        if outbox := self._outboxes.get(route):
            outbox.add(lane, message, payload)
            self._unsent.add(route)
        elif not self._socket.send(route, message, payload):
            self._broken.add(route)

    def _lose_route(self, route: bytes) -> None:
        self._outboxes.pop(route, None)
        self._unsent.discard(route)
        for worker_id, connection in list(self._connections.items()):
            if connection.route == route:
                self._lose(worker_id)

    def _on_batch(self, route: bytes, batch: Batch, frames: Frames) -> None:
        try:
            for lane, message, _, own_frames in open_batch(batch, frames):
                self._on_message(route, lane, message, own_frames)
        except MessageError as error:
            self._socket.drop("malformed", error)

    def _on_message(self, route: bytes, lane: int, message: LoopMessage, frames: Frames) -> None:
        if lane < RELAY_LANE:
            node_id = self._groups.find(route, lane)
            if node_id is not None:
                self._events.append(Received(node_id, message, frames))
            return
        worker_id = self._ids_by_lane.get((route, lane))
        if not isinstance(message, Ready):
            if worker_id is None:
                return
            if isinstance(message, Gone):
                self._lose(worker_id, is_clean=message.is_clean)
            else:
                self._events.append(Received(worker_id, message, frames))
        elif not hmac.compare_digest(message.seal, self._offer.for_node(message.node).seal):
            self._socket.drop("unauthorised", f"a worker poses as one of {message.node}")
        elif message.chunk_protocol != CHUNK_PROTOCOL:
            self._incompatible.add((message.node, message.slot))
            self._warn_of_problems()
        elif message.token not in self._ids_by_token and worker_id is None:
            self._accept(route, lane, message)

    def _accept(self, route: bytes, lane: int, ready: Ready) -> None:
        label = ready.node, ready.slot
        self._incompatible.discard(label)
        if self._ids_by_label.get(label) in self.workers:
            self._lose(self._ids_by_label[label])
        joined = self._add_worker(Worker(label, f"a worker on {ready.node}", ready.python))
        self._connections[joined.worker_id] = _Connection(route, lane, ready.token)
        self._ids_by_lane[route, lane] = joined.worker_id
        if lane != RELAY_LANE and route not in self._outboxes:
            self._outboxes[route] = Outbox(peer_keeps_payloads=True)
        self._ids_by_token[ready.token] = self._ids_by_label[label] = joined.worker_id
        if len(self._ids_by_token) > len(self.workers) + MAX_TOKENS:
            self._forget_oldest_token()
        self._events.append(joined)
        # The worker repeats its greeting until it gets some message.
        self.send(joined.worker_id, Ping())

    def _forget_oldest_token(self) -> None:
        for token, worker_id in self._ids_by_token.items():
            if worker_id not in self.workers:
                del self._ids_by_token[token]
                return

    def _on_new_lent(self) -> None:
        self._seen_lent = self._client.lent
        for death in self._seen_lent.deaths:
            worker_id = self._ids_by_token.get(death.token)
            if worker_id is not None:
                self._ids_by_token[death.token] = None
                self._lose(worker_id, death.how)
        self._warn_of_problems()
        if self._seen_lent.waits and not self._seen_lent.offered:
            self._seen_parked_s = time.monotonic()
        self._tell_of_waits()

    def _tell_of_waits(self) -> None:
        """Log each reason to wait that has lasted, and again only if it has ended in between."""
        now_s = time.monotonic()
        self._waits_due_s = {
            why: self._waits_due_s.get(why, now_s + TELL_WAIT_AFTER_S)
            for why in self._seen_lent.waits
        }
        for why, due_s in self._waits_due_s.items():
            if now_s >= due_s:
                self._waits_due_s[why] = math.inf
                log.warning("the pool waits for workers: %s", why)

    def _problems(self) -> list[str]:
        """Say why some of the workers that were lent cannot be used."""
        nodes = sorted({node for node, _ in self._incompatible})
        advice = "runs another release of joulepace; install the same one there, or deploy again"
        return [*self._client.lent.problems, *(f"{node} {advice}" for node in nodes)]

    def _warn_of_problems(self) -> None:
        # Without workers, the problems are in the error instead.
        if self.workers:
            for problem in set(self._problems()) - self._warned:
                self._warned.add(problem)
                log.warning("%s", problem)

    def _lose(self, worker_id: int, exit_reason: str | None = None, is_clean: bool = False) -> None:
        self.cancel(worker_id)
        self._events.append(Lost(worker_id, exit_reason, is_clean))


def _choose_addresses(
    endpoint: str, controller_bind_host: str, listen: HostPort | None
) -> tuple[HostPort, str | None]:
    """Return where to listen, and the host to tell the agents: None for the controller's own."""
    controller = host_port(endpoint, "tcp")
    assert controller
    if listen and listen.host not in ("0.0.0.0", "::"):
        return listen, listen.host
    if controller.is_loopback:
        return listen or HostPort(controller_bind_host, 0), None
    # Connecting a datagram socket sends nothing, and shows our address on the way there.
    family = socket.AF_INET6 if controller.is_ipv6 else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((controller.host, controller.port))
        host = probe.getsockname()[0]
    return listen or HostPort(host, 0), host
