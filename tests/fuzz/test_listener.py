"""What a listener does about peers that send too much, or that are not who they were."""

import contextlib
import threading
import time

import msgpack
import pytest
import zmq

from joulepace.sim.testbed.processes import free_port
from joulepace.wire import keys, sockets
from joulepace.wire.agent_messages import ClusterInfo, Goodbye, Hello, Rejoin
from joulepace.wire.codec import encode
from joulepace.wire.sockets import Authenticator, Connection, DealerSocket, Listener
from joulepace.wire.timeouts import Timeouts

from support.processes import eventually

CONTROLLER = keys.new_identity("controller", "controller")
A, B = (keys.new_identity(name, "agent", CONTROLLER) for name in "ab")
GOODBYE = encode(Goodbye())


class RawPeer(DealerSocket):
    """A peer that sends whatever bytes it is given."""

    def __init__(self, endpoint, identity=None, options=()):
        super().__init__(endpoint, identity, {zmq.RCVTIMEO: 20_000, **dict(options)})
        self.send, self.recv = self._socket.send, self._socket.recv


class ListenerHarness:
    """A listener on loopback, which checks keys if there are `authorised` ones."""

    def __init__(self, stack, authorised):
        self._stack = stack
        self.endpoint = f"tcp://127.0.0.1:{free_port()}"
        authenticator = Authenticator(CONTROLLER, authorised.get) if authorised else None
        self.listener = Listener(self.endpoint, [Goodbye], authenticator, 1 << 20)
        stack.callback(self.listener.close)

    def peer(self, *args):
        return self._stack.enter_context(contextlib.closing(RawPeer(self.endpoint, *args)))

    def batch(self):
        return list(self.listener.receive(0.02))

    def await_drops(self, **counts):
        eventually(lambda: not self.batch() and self.listener.dropped == counts)


@pytest.fixture
def authorised():
    return {identity.public: identity.peer for identity in (A, B)}


@pytest.fixture
def keyed_harness(authorised):
    with contextlib.ExitStack() as stack:
        yield ListenerHarness(stack, authorised)


@pytest.fixture
def harness():
    with contextlib.ExitStack() as stack:
        yield ListenerHarness(stack, None)


def test_a_message_that_is_cut_for_its_size_is_counted_and_a_brief_visit_is_not(harness):
    for _ in range(5):
        with contextlib.closing(RawPeer(harness.endpoint)) as visitor:
            visitor.send(GOODBYE)
            eventually(harness.batch)
    Connection(harness.endpoint, [], None).close()
    harness.peer().send(bytes(sockets.MAX_FRAME_BYTES + 1), copy=False)
    harness.await_drops(cut=1)


def test_a_key_that_floods_is_warned_and_uses_up_only_its_own_rate(monkeypatch, authorised):
    monkeypatch.setattr(sockets, "BYTES_PER_S", sockets.MIN_CHARGED_BYTES / 1000)
    monkeypatch.setattr(sockets, "BURST_S", 20_500)
    with contextlib.ExitStack() as stack:
        harness = ListenerHarness(stack, authorised)
        first, second = harness.peer(A), harness.peer(A)
        for _ in range(100):
            first.send(GOODBYE)
        harness.await_drops(flood=80)
        assert "a sends more than" in msgpack.unpackb(first.recv())["reason"]
        second.send(GOODBYE)
        harness.await_drops(flood=81)
        harness.peer(B).send(GOODBYE)
        assert eventually(harness.batch)[0].peer == B.peer


def test_one_connection_has_only_a_few_messages_in_a_batch(harness):
    peer, sizes = harness.peer(), []
    for _ in range(500):
        peer.send(GOODBYE)
    while sum(sizes) < 500:
        sizes.append(len(eventually(harness.batch)))
    assert max(sizes) <= sockets.MAX_BATCH_PER_PEER


def test_a_revoked_key_can_neither_send_nor_receive(keyed_harness, authorised):
    peer = keyed_harness.peer(A)
    peer.send(GOODBYE)
    [envelope] = eventually(keyed_harness.batch)
    assert keyed_harness.listener.send(envelope.route, Rejoin())
    del authorised[A.public]
    assert not keyed_harness.listener.send(envelope.route, Rejoin())
    peer.send(GOODBYE)
    keyed_harness.await_drops(unauthorised=1)


def test_another_key_cannot_take_over_a_connections_id(keyed_harness):
    def route_of(identity):
        # The id is not given out again until the listener has seen its holder leave.
        with contextlib.closing(
            RawPeer(keyed_harness.endpoint, identity, {zmq.ROUTING_ID: b"id"})
        ) as peer:
            peer.send(GOODBYE)
            return next(
                (envelope.route for _ in range(25) for envelope in keyed_harness.batch()), None
            )

    assert eventually(lambda: route_of(A)) != eventually(lambda: route_of(B))


@pytest.mark.slow
def test_a_peer_that_never_pauses_takes_no_other_agent_offline(launcher):
    # The flood slows the controller, so these leave more room than `SHORT_TIMEOUTS`.
    timeouts = Timeouts(heartbeat_s=0.5, silence_s=3.0)
    controller = launcher.controller(timeouts=timeouts)
    agent = launcher.agent("a")
    launcher.node("a")
    # This is among the slowest things to decode.
    wide = (ClusterInfo("c", (0,) * 16_000, (1,), None),) * 16
    costly = encode(Hello("x", "s", "r", "", None, wide))
    stop = threading.Event()

    def flood(peer):
        while not stop.is_set():
            with contextlib.suppress(zmq.Again):
                peer.send(costly, copy=False)

    options = {zmq.SNDTIMEO: 100, zmq.SNDHWM: 50}
    with contextlib.closing(RawPeer(launcher.address, None, options)) as peer:
        thread = threading.Thread(target=flood, args=[peer])
        thread.start()
        try:
            time.sleep(timeouts.silence_s + timeouts.heartbeat_s)
            energy_j = launcher.node("a").energy_j
            launcher.node("a", lambda node: node.energy_j > energy_j)
        finally:
            stop.set()
            thread.join()
    assert agent.output().count("joined") == 1
    assert "a has fallen silent" not in controller.output()
