"""A listener's memory is bounded, however many frames a peer puts in one message."""

import contextlib
import sys

import pytest
import zmq

from joulepace.sim.testbed.processes import free_port
from joulepace.wire import keys, memory_guard
from joulepace.wire.agent_messages import Goodbye
from joulepace.wire.codec import encode
from joulepace.wire.sockets import Authenticator, DealerSocket, Listener

from support.processes import eventually

CONTROLLER = keys.new_identity("controller", "controller")
VIEWER = keys.new_identity("viewer", "viewer", CONTROLLER)
MAX_BYTES = 1 << 20


class Peer(DealerSocket):
    """A peer that sends any frames, and knows whether its connection has been ended."""

    def __init__(self, endpoint, identity):
        super().__init__(endpoint, identity, {zmq.RECONNECT_IVL: -1, zmq.SNDTIMEO: 20_000})
        self.send = self._socket.send
        self._events = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)

    def send_frames(self, size, count):
        frame = zmq.Frame(bytes(size))
        for left in reversed(range(count)):
            self.send(frame, zmq.SNDMORE if left else 0, copy=False)

    def is_cut(self):
        return bool(self._events.poll(0))


@pytest.fixture(params=[None, VIEWER], ids=["plain", "curve"])
def identity(request):
    return request.param


@pytest.fixture
def endpoint():
    return f"tcp://127.0.0.1:{free_port()}"


@pytest.fixture
def connect(endpoint, identity):
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(contextlib.closing(Peer(endpoint, identity)))


def test_only_the_connection_that_holds_memory_is_cut(endpoint, identity, connect, monkeypatch):
    # Every check now searches the connections, whatever the size of this process.
    monkeypatch.setattr(memory_guard, "GROWTH_BYTES", 0)
    authenticator = Authenticator(CONTROLLER, {VIEWER.public: VIEWER.peer}.get)
    listener = Listener(endpoint, [Goodbye], identity and authenticator, MAX_BYTES)

    def drops():
        list(listener.receive(0.02))
        return listener.dropped

    with contextlib.closing(listener):
        busy, greedy = connect(), connect()
        # Together these are far over the limit, but each is read before the next comes.
        for count in range(1, 7):
            busy.send_frames(MAX_BYTES, 1)
            eventually(lambda count=count: drops()["malformed"] == count)
        greedy.send_frames(MAX_BYTES, 512)
        eventually(lambda: drops()["cut"] and greedy.is_cut())
        busy.send(encode(Goodbye()))
        eventually(lambda: list(listener.receive(0.02)))
        assert (drops(), busy.is_cut()) == ({"malformed": 6, "cut": 1}, False)


# This listener never reads, so only its guard can end the connection.
BUSY_LISTENER = """
import signal, sys
from joulepace.wire.sockets import Listener
listener = Listener(sys.argv[1], [], None, 1 << 20)
print("listening", flush=True)
signal.pause()
"""


@pytest.mark.slow
def test_growth_alone_sets_off_the_search(launcher, endpoint):
    listener = launcher.spawn(sys.executable, "-P", "-c", BUSY_LISTENER, endpoint)
    eventually(lambda: "listening" in listener.output())
    with contextlib.closing(Peer(endpoint, None)) as peer:
        peer.send_frames(MAX_BYTES, 512)
        eventually(peer.is_cut)
    assert listener.poll() is None
