"""What a listener does about peers that send too much, or that are not who they were."""

import contextlib
import threading
import time

import msgpack
import pytest
import zmq

from joulepace.common.rate_limit import TokenBuckets
from joulepace.sim.testbed.processes import free_port
from joulepace.wire import keys, sockets
from joulepace.wire.agent_messages import SILENCE_S, ClusterInfo, Goodbye, Hello, Rejoin
from joulepace.wire.codec import encode
from joulepace.wire.sockets import Authenticator, Connection, DealerSocket, Listener

from support.processes import eventually

CONTROLLER = keys.new_identity("controller", "controller")
A, B = (keys.new_identity(name, "agent", CONTROLLER) for name in "ab")
GOODBYE = encode(Goodbye())


class Peer(DealerSocket):
    def __init__(self, endpoint, identity=None, options=()):
        super().__init__(endpoint, identity, {zmq.RCVTIMEO: 20_000, **dict(options)})
        self.send, self.recv = self._socket.send, self._socket.recv


class Bench:
    def __init__(self, stack, authorised):
        self._stack = stack
        self.endpoint = f"tcp://127.0.0.1:{free_port()}"
        guard = Authenticator(CONTROLLER, authorised.get) if authorised else None
        self.listener = Listener(self.endpoint, [Goodbye], guard, 1 << 20)
        stack.callback(self.listener.close)

    def peer(self, *args):
        return self._stack.enter_context(contextlib.closing(Peer(self.endpoint, *args)))

    def batch(self):
        return list(self.listener.receive(0.02))

    def await_drops(self, **counts):
        eventually(lambda: not self.batch() and self.listener.dropped == counts)


@pytest.fixture
def authorised():
    return {each.public: each.peer for each in (A, B)}


@pytest.fixture
def guarded(authorised):
    with contextlib.ExitStack() as stack:
        yield Bench(stack, authorised)


@pytest.fixture
def bench():
    with contextlib.ExitStack() as stack:
        yield Bench(stack, None)


def test_an_allowance_gives_a_burst_then_its_rate_and_forgets_the_quiet():
    allowances = TokenBuckets(per_s=2, most=10)
    assert sum(allowances.spend("a", 1, 0.0) for _ in range(99)) == 10
    assert allowances.spend("b", 10, 0.0)
    assert sum(allowances.spend("a", 1, step / 8) for step in range(801)) == 200
    assert len(allowances) == 1


def test_a_message_that_is_cut_for_its_size_is_counted_and_a_brief_visit_is_not(bench):
    for _ in range(5):
        with contextlib.closing(Peer(bench.endpoint)) as visitor:
            visitor.send(GOODBYE)
            eventually(bench.batch)
    Connection(bench.endpoint, [], None).close()
    bench.peer().send(bytes(sockets.MAX_FRAME_BYTES + 1), copy=False)
    bench.await_drops(cut=1)


def test_a_key_that_floods_is_told_so_and_uses_up_only_its_own_allowance(monkeypatch, authorised):
    monkeypatch.setattr(sockets, "BYTES_PER_S", sockets.LEAST_BYTES / 1000)
    monkeypatch.setattr(sockets, "BURST_S", 20_500)
    with contextlib.ExitStack() as stack:
        bench = Bench(stack, authorised)
        first, second = bench.peer(A), bench.peer(A)
        for _ in range(100):
            first.send(GOODBYE)
        bench.await_drops(flood=80)
        assert "a sends more than" in msgpack.unpackb(first.recv())["reason"]
        second.send(GOODBYE)
        bench.await_drops(flood=81)
        bench.peer(B).send(GOODBYE)
        assert eventually(bench.batch)[0].peer == B.peer


def test_one_connection_gets_few_turns_in_a_batch(bench):
    peer, sizes = bench.peer(), []
    for _ in range(500):
        peer.send(GOODBYE)
    while sum(sizes) < 500:
        sizes.append(len(eventually(bench.batch)))
    assert max(sizes) <= sockets.TURNS


def test_a_revoked_key_is_neither_heard_nor_answered(guarded, authorised):
    peer = guarded.peer(A)
    peer.send(GOODBYE)
    [envelope] = eventually(guarded.batch)
    assert guarded.listener.send(envelope.route, Rejoin())
    del authorised[A.public]
    assert not guarded.listener.send(envelope.route, Rejoin())
    peer.send(GOODBYE)
    guarded.await_drops(unauthorised=1)


def test_another_key_cannot_take_over_a_connections_id(guarded):
    def route_of(identity):
        # The id is not given out again until the listener has seen its holder leave.
        with contextlib.closing(Peer(guarded.endpoint, identity, {zmq.ROUTING_ID: b"id"})) as peer:
            peer.send(GOODBYE)
            return next((each.route for _ in range(25) for each in guarded.batch()), None)

    assert eventually(lambda: route_of(A)) != eventually(lambda: route_of(B))


def test_a_peer_that_never_pauses_costs_no_other_agent_its_place(launcher):
    controller = launcher.controller()
    agent = launcher.agent("a")
    launcher.node("a")
    # Among the slowest things to decode.
    wide = (ClusterInfo("c", (0,) * 16_000, (1,), None),) * 16
    costly = encode(Hello("x", "s", "r", "", None, wide))
    stop = threading.Event()

    def flood(peer):
        while not stop.is_set():
            with contextlib.suppress(zmq.Again):
                peer.send(costly, copy=False)

    options = {zmq.SNDTIMEO: 100, zmq.SNDHWM: 50}
    with contextlib.closing(Peer(launcher.address, None, options)) as peer:
        thread = threading.Thread(target=flood, args=[peer])
        thread.start()
        try:
            time.sleep(SILENCE_S + 1)
            energy_j = launcher.node("a").energy_j
            launcher.node("a", lambda node: node.energy_j > energy_j)
        finally:
            stop.set()
            thread.join()
    assert agent.output().count("joined") == 1
    assert "a has fallen silent" not in controller.output()
