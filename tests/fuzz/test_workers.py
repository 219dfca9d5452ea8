"""What an agent can do with the workers' key that it is given, and with what it sends back."""

import contextlib
import dataclasses
import pickle
from unittest import mock

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from joulepace import InputError, WorkerError
from joulepace.common.address import HostPort
from joulepace.controller.node import Node
from joulepace.controller.worker_allocator import WorkerAllocator
from joulepace.pool.backends.cluster import ClusterBackend
from joulepace.sim.testbed.processes import free_port
from joulepace.wire import keys
from joulepace.wire.agent_messages import Hello
from joulepace.wire.codec import MessageError
from joulepace.wire.pool_messages import CHUNK_PROTOCOL, Borrow, Lent
from joulepace.wire.sockets import Authenticator
from joulepace.worker.links.tcp import PoolSocket, WorkerSocket
from joulepace.worker.payloads import remote_errors, safe
from joulepace.worker.protocol.messages import Ready

from support.processes import eventually
from support.strategies import searching

DISPATCHER = keys.new_identity("dispatcher", "controller")
WORKER = keys.new_identity("worker", "client", DISPATCHER)


def test_the_workers_key_does_not_make_a_dispatcher():
    def is_greeted(identity, wait):
        endpoint = f"tcp://127.0.0.1:{free_port()}"
        listener = PoolSocket(endpoint, Authenticator(identity, lambda public: WORKER.peer))
        with (
            contextlib.closing(listener),
            contextlib.closing(WorkerSocket(endpoint, WORKER)) as end,
        ):
            end.send(Ready())
            return bool(wait(lambda: listener.receive(0.05)))

    assert is_greeted(DISPATCHER, eventually)
    impostor = dataclasses.replace(DISPATCHER, secret=WORKER.secret)
    assert not is_greeted(impostor, lambda look: any(look() for _ in range(10)))


def test_an_agent_cannot_send_a_worker_under_anothers_name():
    client = mock.Mock(lent=Lent(0, 0, "127.0.0.1"))
    with contextlib.ExitStack() as stack:
        backend = ClusterBackend(client, None, HostPort("127.0.0.1", 0), None)
        stack.callback(backend.close)
        allocator = WorkerAllocator("127.0.0.1")
        allocator.on_borrow(b"program", Borrow(*client.offer.call_args.args), 0.0)
        allocator.share([Node("a", Hello("a", "s", "r", "", None, (), workers=1))])
        offer = allocator.loans_for("a")[0].offer
        pair = offer.worker_public, offer.worker_secret
        identity = keys.Identity("worker", "client", *pair, offer.dispatcher_key)
        end = WorkerSocket(f"tcp://127.0.0.1:{offer.port}", identity)
        stack.callback(end.close)
        for seal in (b"", offer.seal, offer.for_node("b").seal):
            end.send(Ready("b", seal=seal, chunk_protocol=CHUNK_PROTOCOL))
        end.send(Ready("a", seal=offer.seal, chunk_protocol=CHUNK_PROTOCOL))
        eventually(lambda: backend.poll(0.05))
        assert [each.label for each in backend.workers.values()] == [("a", 0)]


def test_a_worker_of_another_chunk_protocol_is_refused_by_name():
    client = mock.Mock(lent=Lent(1, 1, "127.0.0.1"))
    with contextlib.closing(
        ClusterBackend(client, None, HostPort("127.0.0.1", 0), None)
    ) as backend:
        offer = client.offer.call_args.args[0].for_node("old")
        pair = offer.worker_public, offer.worker_secret
        identity = keys.Identity("worker", "client", *pair, offer.dispatcher_key)
        with contextlib.closing(WorkerSocket(f"tcp://127.0.0.1:{offer.port}", identity)) as end:
            end.send(Ready("old", seal=offer.seal))
            with pytest.raises(WorkerError, match="old runs another release of joulepace"):
                backend.refresh(60)
        assert backend.workers == {}


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickle_in_an_exception_from_another_machine_is_not_opened(tmp_path):
    told = safe.unpack(remote_errors.pack(KeyError("k"), may_pickle=False))
    told["pickles"] = [[pickle.dumps(Trap(tmp_path / "sprung"))]] * 2
    assert type(remote_errors.unpack(safe.pack(told), may_pickle=False)) is KeyError
    assert not (tmp_path / "sprung").exists()


results = st.recursive(
    st.none() | st.integers() | st.text() | st.fractions() | st.dates() | st.binary(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.frozensets(st.integers()),
    max_leaves=6,
)


@searching
@given(results, st.data())
def test_a_result_comes_back_as_it_was_and_no_part_of_one_passes_for_it(result, choices):
    [frame] = safe.pack(result)
    assert safe.unpack([frame]) == result
    with pytest.raises(MessageError):
        safe.unpack([frame[: choices.draw(st.integers(0, len(frame) - 1))]])


def test_deep_nesting_is_refused_on_both_sides():
    value, frame = None, msgpack.packb([])
    for _ in range(safe.MAX_DEPTH):
        value = (value,)
    assert safe.unpack(safe.pack(value)) == value
    with pytest.raises(InputError, match="flatten it"):
        safe.pack((value,))
    for _ in range(2000):
        frame = msgpack.packb([msgpack.ExtType(0, frame)])
    with pytest.raises(MessageError, match="nested too deeply"):
        safe.unpack([frame])
