"""The two ends of a ZeroMQ link: a `Listener` for many peers, and a peer's `Connection`."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import zmq
from zmq.utils import z85

from joulepace.common.errors import JoulepaceError
from joulepace.common.rate_limit import TokenBuckets
from joulepace.wire.agent_messages import Refused
from joulepace.wire.codec import Message, MessageError, VersionError, decode, encode
from joulepace.wire.connection_monitor import ConnectionMonitor
from joulepace.wire.keys import Identity, Peer
from joulepace.wire.memory_guard import MemoryGuard

log = logging.getLogger(__name__)

# A closing socket has time to send its last message, but a wrong key cannot hang an exit.
LINGER_MS = 200
# On the control channel, ZeroMQ cuts a connection rather than buffer a frame larger than this.
MAX_FRAME_BYTES = 64 << 20
# When memory grows, a connection is cut if it holds more than this many of the largest messages.
MAX_UNREAD_MESSAGES = 2
# ZeroMQ still reads what the kernel holds for a connection that was cut, so that is kept small.
RECEIVE_BUFFER_BYTES = 1 << 18
# At most this many messages are taken in one go, so that a flood cannot starve the caller's timers.
BATCH = 200
# A batch ends after this many from one connection, since each may take long to answer.
MAX_BATCH_PER_PEER = 8
# A batch also ends once it holds this much.
BATCH_BYTES = 1 << 18
# One sender may have a listener decode this much. A small message counts as MIN_CHARGED_BYTES.
BYTES_PER_S = 2 << 20
MIN_CHARGED_BYTES = 2 << 10
BURST_S = 10.0
_RATE = f"{BYTES_PER_S // MIN_CHARGED_BYTES} messages or {BYTES_PER_S >> 20} MiB a second"
_KEY_BYTES = 40

# These are plain numbers, since combining pyzmq's enums, as it does itself, costs more than a send.
_NOW = int(zmq.NOBLOCK)
_DESCRIPTOR = int(zmq.SRCFD)
_NOW_AND_MORE = int(zmq.NOBLOCK | zmq.SNDMORE)

Options = Mapping[zmq.SocketOption, int]


@dataclass(frozen=True)
class Envelope:
    """A received message, and who sent it."""

    message: Message
    # The address for a reply, which stands for both the connection and its key.
    route: bytes = b""
    # The sender is known only where there are keys.
    peer: Peer | None = None


@dataclass(frozen=True)
class Authenticator:
    """A listener's own key, and the look-up that tells who a public key belongs to."""

    identity: Identity
    find: Callable[[str], Peer | None]


def poll(sources: Sequence[Any], timeout_s: float) -> list[Any]:
    """Wait until some sockets or descriptors are readable or time is up, and return those."""
    watched = [(source, zmq.POLLIN) for source in sources]
    return [source for source, _ in zmq.zmq_poll(watched, math.ceil(max(0, timeout_s) * 1000))]


class RouterSocket:
    """A listening socket for many peers, which checks their keys if it has an authenticator.

    The control channel and the chunk protocol each build their own framing on it. `dropped` counts
    the messages that were not accepted, by category.
    """

    def __init__(
        self,
        endpoint: str,
        authenticator: Authenticator | None,
        options: Options,
        *,
        bind: bool = True,
    ) -> None:
        """Listen on `endpoint`. With `bind` false, the subclass calls `_bind` when it is ready."""
        self.dropped: Counter[str] = Counter()
        self._authenticator = authenticator
        # A context has one authentication handler, so each listener has its own context.
        self._context = zmq.Context()
        self._zap = self._context.socket(zmq.REP)
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.router_mandatory = True
        self._socket.ipv6 = "[" in endpoint
        # When a whole fleet connects at once, a longer queue would hold only agents that have given
        # up by their turn. Those that find it full try again at no cost to us.
        self._socket.backlog = 512
        for option, value in options.items():
            self._socket.set(option, value)
        if authenticator:
            self._zap.bind("inproc://zeromq.zap.01")
            self._socket.curve_secretkey = authenticator.identity.secret.encode()
            self._socket.curve_server = True
        if bind:
            self._bind(endpoint)

    @property
    def port(self) -> int:
        return int(self._socket.get_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def drop(self, category: str, detail: object) -> None:
        """Count a message that was not accepted, and log it now and then."""
        self.dropped[category] += 1
        count = self.dropped[category]
        # It is logged only at powers of two, so that a flood cannot fill the log.
        if count.bit_count() == 1:
            log.warning("dropped a message (%s, %d so far): %.200r", category, count, str(detail))

    def close(self) -> None:
        self._context.destroy(linger=LINGER_MS)

    def _bind(self, endpoint: str) -> None:
        try:
            self._socket.bind(endpoint)
        except zmq.ZMQError as error:
            self.close()
            raise JoulepaceError(
                f"cannot listen on {endpoint}: {zmq.strerror(error.errno or 0)}; "
                "use a free port, and an IP address of this machine"
            ) from None

    def _wait(self, timeout_s: float) -> bool:
        """Wait for a message or the timeout, and return whether a message has come."""
        return self._socket in self._poll(timeout_s, ())

    def _poll(self, timeout_s: float, others: Sequence[Any]) -> list[Any]:
        """Poll the socket and `others`, and answer the handshakes that are waiting."""
        ready = poll([self._socket, self._zap, *others], timeout_s)
        if self._zap in ready:
            # Answering only one in each call would be slow for a fleet that connects at once.
            for _ in range(BATCH):
                self._authenticate()
                if not poll([self._zap], 0):
                    break
        return ready

    def _authenticate(self) -> None:
        """Answer ZeroMQ's question about one handshake (https://rfc.zeromq.org/spec/27/)."""
        version, request_id, _, address, _, mechanism, *credentials = self._zap.recv_multipart()
        public = z85.encode(credentials[0]) if mechanism == b"CURVE" else b""
        peer = self._authenticator.find(public.decode()) if self._authenticator else None
        if not peer:
            self.drop("unauthorised", f"unknown key from {address.decode(errors='replace')}")
        verdict = [b"200", b"OK", public] if peer else [b"400", b"unknown key", b""]
        self._zap.send_multipart([version, request_id, *verdict, b""])


class Listener(RouterSocket):
    """The controller's end of the control channel, which receives from all agents and clients.

    It stands between the network and the controller, so that no peer can crash, stall or flood it.
    It yields only valid messages of the `accepted` types, each of one frame and up to `max_bytes`.
    All else is counted in `dropped`, as unauthorised, oversized, flood, malformed, version or cut.
    """

    def __init__(
        self,
        endpoint: str,
        accepted: Collection[type[Message]],
        authenticator: Authenticator | None,
        max_bytes: int,
    ) -> None:
        options = {
            zmq.MAXMSGSIZE: MAX_FRAME_BYTES,
            zmq.RCVHWM: 16,
            zmq.RCVBUF: RECEIVE_BUFFER_BYTES,
        }
        super().__init__(endpoint, authenticator, options, bind=False)
        self._accepted = accepted
        self._max_bytes = max_bytes
        self._traffic = TokenBuckets(BYTES_PER_S, BURST_S * BYTES_PER_S)
        self._flood_warnings = TokenBuckets(per_s=1, capacity=1)
        self._guard = MemoryGuard(MAX_UNREAD_MESSAGES * max_bytes, is_encrypted=bool(authenticator))
        # The monitor comes before the binding, since it must see the very first connection.
        self._monitor = ConnectionMonitor(self._socket, self._guard.on_ended)
        self._bind(endpoint)
        self._guard.start(self._socket.get_string(zmq.LAST_ENDPOINT))

    def receive(self, timeout_s: float, wake_fds: Sequence[int] = ()) -> Iterator[Envelope]:
        """Wait for messages, the timeout or a readable descriptor, and yield some that have come.

        ZeroMQ serves the connections in turn, so one that never pauses delays the others by little.
        """
        monitor = self._monitor
        if monitor.socket in self._poll(timeout_s, [monitor.socket, *wake_fds]):
            for _ in range(monitor.read_events(BATCH)):
                self.drop("unauthorised", "a peer differs from us in its use of --keys")
        for descriptor in self._guard.take_cut():
            monitor.on_cut(descriptor)
            self.drop("cut", "its connection held too much memory")
        counts: dict[bytes, int] = {}
        decoded_bytes = 0
        for _ in range(BATCH):
            try:
                connection = self._socket.recv(_NOW)
            except zmq.Again:
                for _ in range(monitor.count_cut()):
                    self.drop("cut", f"it ended early, or had over {MAX_FRAME_BYTES} bytes")
                return
            received = self._read_next(connection)
            if received is None:
                continue
            route, data, peer = received
            envelope = self._decode(route, data, peer)
            if envelope:
                yield envelope
            counts[route] = counts.get(route, 0) + 1
            decoded_bytes += len(data)
            if counts[route] == MAX_BATCH_PER_PEER or decoded_bytes >= BATCH_BYTES:
                return

    def send(self, route: bytes, message: Message) -> bool:
        """Send a message without blocking.

        Returns False if the peer is gone, has stopped reading or has lost its key.
        """
        if self._authenticator:
            public, route = route[:_KEY_BYTES], route[_KEY_BYTES:]
            if not self._authenticator.find(public.decode()):
                return False
        data = encode(message)
        try:
            self._socket.send(route, _NOW_AND_MORE)
            self._socket.send(data, _NOW)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                raise
            return False
        return True

    def close(self) -> None:
        self._guard.close()
        self._monitor.close()
        super().close()

    def _read_next(self, connection: bytes) -> tuple[bytes, bytes, Peer | None] | None:
        """Read a message's frames, and return its route, bytes and sender unless it is dropped."""
        first = last = self._socket.recv(copy=False)
        descriptor = int(first.get(_DESCRIPTOR))
        size = len(first)
        self._guard.on_frame(descriptor, size)
        while last.more:
            last = self._socket.recv(copy=False)
            size += len(last)
            self._guard.on_frame(descriptor, len(last))
        self._monitor.on_message(descriptor, connection)
        public = str(first.get("User-Id")) if self._authenticator else ""
        # The key is looked up for every message, so that a revoked one loses its connection too.
        peer = self._authenticator.find(public) if self._authenticator else None
        # The route includes the key, since a peer may choose the id of a connection that has ended.
        route = public.encode() + connection
        now_s = time.monotonic()
        if self._authenticator and peer is None:
            self.drop("unauthorised", "its key was revoked")
        elif size > self._max_bytes:
            reason = f"a message has {size} bytes, and the limit is {self._max_bytes}"
            self._refuse(route, "oversized", reason)
        elif not self._traffic.spend(public or route, max(size, MIN_CHARGED_BYTES), now_s):
            reason = f"{peer.name if peer else 'a peer'} sends more than {_RATE}"
            self.drop("flood", reason)
            if self._flood_warnings.spend(route, 1, now_s):
                self.send(route, Refused(reason))
        elif last is not first:
            self.drop("malformed", "more than one frame")
        else:
            return route, first.bytes, peer
        return None

    def _refuse(self, route: bytes, category: str, reason: str) -> None:
        self.drop(category, reason)
        self.send(route, Refused(reason))

    def _decode(self, route: bytes, data: bytes, peer: Peer | None) -> Envelope | None:
        try:
            return Envelope(decode(data, self._accepted), route, peer)
        except VersionError as error:
            self._refuse(route, "version", str(error))
        except MessageError as error:
            self.drop("malformed", error)
        return None


class DealerSocket:
    """A socket to one router. It connects in the background, and again after a break."""

    def __init__(
        self, endpoint: str, identity: Identity | None, options: Options, *, lazy: bool = False
    ) -> None:
        """Connect to `endpoint`. If `lazy`, that waits until the subclass calls `_connect`."""
        self.endpoint = endpoint
        self._identity = identity
        self._options = options
        self._lazy = lazy
        self._context = zmq.Context()
        self._socket = self._new_socket()
        self._is_connected = False
        if not lazy:
            self._connect()

    def rebuild(self) -> None:
        """Replace the socket, as a half-dead connection never heals nor a denied one retries."""
        self._socket.close(linger=0)
        self._socket = self._new_socket()
        self._is_connected = False
        if not self._lazy:
            self._connect()

    def close(self) -> None:
        self._context.destroy(linger=LINGER_MS)

    def _new_socket(self) -> zmq.Socket[bytes]:
        socket = self._context.socket(zmq.DEALER)
        socket.ipv6 = "[" in self.endpoint
        socket.reconnect_ivl_max = 1000
        for option, value in self._options.items():
            socket.set(option, value)
        if self._identity:
            socket.curve_publickey = self._identity.public.encode()
            socket.curve_secretkey = self._identity.secret.encode()
            socket.curve_serverkey = self._identity.controller.encode()
        return socket

    def _connect(self) -> None:
        self._socket.connect(self.endpoint)
        self._is_connected = True


class Connection(DealerSocket):
    """An agent's or a client's end of the control channel.

    It never blocks on a controller that is away, and it decodes only the `accepted` messages. It
    connects when it first sends, because the controller counts a connection that ends without a
    message as one that was cut.
    """

    def __init__(
        self, endpoint: str, accepted: Collection[type[Message]], identity: Identity | None
    ) -> None:
        super().__init__(endpoint, identity, {}, lazy=True)
        self._accepted = accepted

    def send(self, message: Message) -> bool:
        """Send without blocking. Returns False if the queue is full or our key was rejected."""
        if not self._is_connected:
            self._connect()
        try:
            self._socket.send(encode(message), zmq.NOBLOCK)
        except zmq.Again:
            return False
        return True

    def receive(self, timeout_s: float, wake_fds: Sequence[int] = ()) -> Envelope | None:
        """Return the next message, or None if none came. Raises `MessageError` for a bad one."""
        if self._socket not in poll([self._socket, *wake_fds], timeout_s):
            return None
        return Envelope(decode(self._socket.recv_multipart()[0], self._accepted))

    def ask(self, message: Message, timeout_s: float) -> Message:
        """Send a request and return its answer. Raises `JoulepaceError` on refusal or timeout."""
        deadline_s = time.monotonic() + timeout_s
        self.send(message)
        while (left_s := deadline_s - time.monotonic()) > 0:
            if answer := self.receive(left_s):
                if isinstance(answer.message, Refused):
                    raise JoulepaceError(f"the controller refuses: {answer.message.reason}")
                return answer.message
        raise JoulepaceError(self.no_answer_advice())

    def no_answer_advice(self) -> str:
        """Return the message that tells a user what to check when the controller is silent."""
        keys = (
            "that it uses keys, and that ours is authorised there"
            if self._identity
            else "whether it needs --keys DIR"
        )
        return f"no answer from {self.endpoint}; check that the controller runs there, and {keys}"
