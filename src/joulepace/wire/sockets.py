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

log = logging.getLogger(__name__)

# Long enough to deliver last words, short enough that a wrong key cannot hang an exit.
LINGER_MS = 200
# On the control channel, ZeroMQ cuts a connection rather than buffer a frame larger than this.
MAX_FRAME_BYTES = 64 << 20
# Messages taken in one go, so that a flood cannot starve the caller's timers.
BATCH = 200
# And of those from one connection, whose every question may take long to answer.
TURNS = 8
# A batch also ends once it holds this much.
BATCH_BYTES = 1 << 18
# What one sender may have a listener decode. A small message counts as LEAST_BYTES.
BYTES_PER_S = 2 << 20
LEAST_BYTES = 2 << 10
BURST_S = 10.0
_RATE = f"{BYTES_PER_S // LEAST_BYTES} messages or {BYTES_PER_S >> 20} MiB a second"
_KEY_BYTES = 40

# As plain numbers: combining pyzmq's enums, as its multipart calls do, costs more than a send.
_NOW, _DESCRIPTOR = int(zmq.NOBLOCK), int(zmq.SRCFD)
_NOW_AND_MORE = int(zmq.NOBLOCK | zmq.SNDMORE)

Options = Mapping[zmq.SocketOption, int]


@dataclass(frozen=True)
class Envelope:
    message: Message
    # Stands for the connection, and for its key.
    route: bytes = b""
    # Only where there are keys.
    peer: Peer | None = None


@dataclass(frozen=True)
class Authenticator:
    """A listener's own key, and the look-up that tells who a public key belongs to."""

    identity: Identity
    find: Callable[[str], Peer | None]


def poll(sources: Sequence[Any], timeout_s: float) -> list[Any]:
    watched = [(source, zmq.POLLIN) for source in sources]
    return [each for each, _ in zmq.zmq_poll(watched, math.ceil(max(0, timeout_s) * 1000))]


class RouterSocket:
    """A socket for many peers, which checks their keys if it has a guard."""

    def __init__(self, endpoint: str, guard: Authenticator | None, options: Options) -> None:
        self.dropped: Counter[str] = Counter()
        self._guard = guard
        # A context has one authentication handler, so each listener has its own context.
        self._context = zmq.Context()
        self._zap = self._context.socket(zmq.REP)
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.router_mandatory = True
        self._socket.ipv6 = "[" in endpoint
        self._socket.backlog = 1024
        for option, value in options.items():
            self._socket.set(option, value)
        if guard:
            self._zap.bind("inproc://zeromq.zap.01")
            self._socket.curve_secretkey = guard.identity.secret.encode()
            self._socket.curve_server = True
        self._before_binding()
        try:
            self._socket.bind(endpoint)
        except zmq.ZMQError as error:
            self.close()
            raise JoulepaceError(
                f"cannot listen on {endpoint}: {zmq.strerror(error.errno or 0)}; "
                "use a free port, and an IP address of this machine"
            ) from None

    @property
    def port(self) -> int:
        return int(self._socket.get_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def drop(self, why: str, detail: object) -> None:
        self.dropped[why] += 1
        count = self.dropped[why]
        # Only at powers of two, so that a flood cannot fill the log.
        if count.bit_count() == 1:
            log.warning("dropped a message (%s, %d so far): %.200r", why, count, str(detail))

    def close(self) -> None:
        self._context.destroy(linger=LINGER_MS)

    def _before_binding(self) -> None:
        """For what must see the very first connection."""

    def _wait(self, timeout_s: float) -> bool:
        """For a message or the timeout. True for a message."""
        return self._socket in self._poll(timeout_s, ())

    def _poll(self, timeout_s: float, others: Sequence[Any]) -> list[Any]:
        ready = poll([self._socket, self._zap, *others], timeout_s)
        # All that wait, or a fleet that connects at once would get in one to a call.
        for _ in range(BATCH if self._zap in ready else 0):
            self._authenticate()
            if not poll([self._zap], 0):
                break
        return ready

    def _authenticate(self) -> None:
        """Answer ZeroMQ's question about one handshake (https://rfc.zeromq.org/spec/27/)."""
        version, request_id, _, address, _, mechanism, *credentials = self._zap.recv_multipart()
        public = z85.encode(credentials[0]) if mechanism == b"CURVE" else b""
        known = self._guard and self._guard.find(public.decode())
        if not known:
            self.drop("unauthorised", f"unknown key from {address.decode(errors='replace')}")
        verdict = [b"200", b"OK", public] if known else [b"400", b"unknown key", b""]
        self._zap.send_multipart([version, request_id, *verdict, b""])


class Listener(RouterSocket):
    """Takes `accepted` messages of one frame and `max_bytes`. It drops and counts all else."""

    def __init__(
        self,
        endpoint: str,
        accepted: Collection[type[Message]],
        guard: Authenticator | None,
        max_bytes: int,
    ) -> None:
        super().__init__(endpoint, guard, {zmq.MAXMSGSIZE: MAX_FRAME_BYTES, zmq.RCVHWM: 16})
        self._accepted = accepted
        self._max_bytes = max_bytes
        self._traffic = TokenBuckets(BYTES_PER_S, BURST_S * BYTES_PER_S)
        self._rebukes = TokenBuckets(1, 1)

    def receive(self, timeout_s: float, wake_fds: Sequence[int] = ()) -> Iterator[Envelope]:
        """Wait for messages, the timeout or a readable descriptor, and yield some that have come.

        ZeroMQ serves the connections in turn, so one that never pauses delays the others by little.
        """
        hang_ups = self._hang_ups
        if hang_ups.socket in self._poll(timeout_s, [hang_ups.socket, *wake_fds]):
            for _ in range(hang_ups.read_events(BATCH)):
                self.drop("unauthorised", "a peer differs from us in its use of --keys")
        turns: dict[bytes, int] = {}
        decoded_bytes = 0
        for _ in range(BATCH):
            try:
                connection = self._socket.recv(_NOW)
            except zmq.Again:
                for _ in range(hang_ups.count_unheard()):
                    self.drop("cut", f"it ended early, or had over {MAX_FRAME_BYTES} bytes")
                return
            if taken := self._take(connection):
                route, data, peer = taken
                if envelope := self._open(route, data, peer):
                    yield envelope
                turns[route] = turns.get(route, 0) + 1
                decoded_bytes += len(data)
                if turns[route] == TURNS or decoded_bytes >= BATCH_BYTES:
                    return

    def send(self, route: bytes, message: Message) -> bool:
        """Never blocks. False if the peer is gone, has stopped reading or has lost its key."""
        if self._guard:
            public, route = route[:_KEY_BYTES], route[_KEY_BYTES:]
            if not self._guard.find(public.decode()):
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
        self._hang_ups.close()
        super().close()

    def _before_binding(self) -> None:
        self._hang_ups = ConnectionMonitor(self._socket)

    def _take(self, connection: bytes) -> tuple[bytes, bytes, Peer | None] | None:
        """The route, bytes and sender of the next message, if it is worth decoding."""
        first = last = self._socket.recv(copy=False)
        size = len(first)
        while last.more:
            last = self._socket.recv(copy=False)
            size += len(last)
        self._hang_ups.on_message(int(first.get(_DESCRIPTOR)), connection)
        public = str(first.get("User-Id")) if self._guard else ""
        # Looked up for every message, so that a revoked key loses its open connection too.
        peer = self._guard.find(public) if self._guard else None
        # A peer may choose its connection's id, and so take over that of one which has just left.
        route, now_s = public.encode() + connection, time.monotonic()
        if self._guard and peer is None:
            self.drop("unauthorised", "its key was revoked")
        elif size > self._max_bytes:
            reason = f"a message has {size} bytes, and the limit is {self._max_bytes}"
            self._refuse(route, "oversized", reason)
        elif not self._traffic.spend(public or route, max(size, LEAST_BYTES), now_s):
            reason = f"{peer.name if peer else 'a peer'} sends more than {_RATE}"
            self.drop("flood", reason)
            if self._rebukes.spend(route, 1, now_s):
                self.send(route, Refused(reason))
        elif last is not first:
            self.drop("malformed", "more than one frame")
        else:
            return route, first.bytes, peer
        return None

    def _refuse(self, route: bytes, why: str, reason: str) -> None:
        self.drop(why, reason)
        self.send(route, Refused(reason))

    def _open(self, route: bytes, head: bytes, peer: Peer | None) -> Envelope | None:
        try:
            return Envelope(decode(head, self._accepted), route, peer)
        except VersionError as error:
            self._refuse(route, "version", str(error))
        except MessageError as error:
            self.drop("malformed", error)
        return None


class DealerSocket:
    """A socket to one router. It connects in the background, and again after a break."""

    def __init__(self, endpoint: str, identity: Identity | None, options: Options) -> None:
        self.endpoint = endpoint
        self._identity = identity
        self._options = options
        self._context = zmq.Context()
        self._socket = self._connect()

    def rebuild(self) -> None:
        """Start afresh: a half-dead connection never heals, and a denied one is never retried."""
        self._socket.close(linger=0)
        self._socket = self._connect()

    def close(self) -> None:
        self._context.destroy(linger=LINGER_MS)

    def _connect(self) -> zmq.Socket[bytes]:
        socket = self._context.socket(zmq.DEALER)
        socket.ipv6 = "[" in self.endpoint
        socket.reconnect_ivl_max = 1000
        for option, value in self._options.items():
            socket.set(option, value)
        if self._identity:
            socket.curve_publickey = self._identity.public.encode()
            socket.curve_secretkey = self._identity.secret.encode()
            socket.curve_serverkey = self._identity.controller.encode()
        self._dial(socket)
        return socket

    def _dial(self, socket: zmq.Socket[bytes]) -> None:
        socket.connect(self.endpoint)


class Connection(DealerSocket):
    """A link to the controller. It connects when it first has something to say."""

    _is_dialled: bool

    def __init__(
        self, endpoint: str, accepted: Collection[type[Message]], identity: Identity | None
    ) -> None:
        super().__init__(endpoint, identity, {})
        self._accepted = accepted

    def send(self, message: Message) -> bool:
        """Never blocks. False if the queue is full or the listener has turned us away."""
        if not self._is_dialled:
            self._socket.connect(self.endpoint)
            self._is_dialled = True
        try:
            self._socket.send(encode(message), zmq.NOBLOCK)
        except zmq.Again:
            return False
        return True

    def receive(self, timeout_s: float, wake_fds: Sequence[int] = ()) -> Envelope | None:
        """The next message, or None if none has come. Raises `MessageError` for a bad one."""
        if self._socket not in poll([self._socket, *wake_fds], timeout_s):
            return None
        return Envelope(decode(self._socket.recv_multipart()[0], self._accepted))

    def ask(self, message: Message, timeout_s: float) -> Message:
        """Raises `JoulepaceError` for a refusal, or if no answer comes."""
        deadline_s = time.monotonic() + timeout_s
        self.send(message)
        while (left_s := deadline_s - time.monotonic()) > 0:
            if answer := self.receive(left_s):
                if isinstance(answer.message, Refused):
                    raise JoulepaceError(f"the controller refuses: {answer.message.reason}")
                return answer.message
        raise JoulepaceError(self.no_answer_advice())

    def no_answer_advice(self) -> str:
        keys = (
            "that it uses keys, and that ours is authorised there"
            if self._identity
            else "whether it needs --keys DIR"
        )
        return f"no answer from {self.endpoint}; check that the controller runs there, and {keys}"

    def _dial(self, socket: zmq.Socket[bytes]) -> None:
        # The controller counts a connection that ends without a word as a lost message.
        self._is_dialled = False
