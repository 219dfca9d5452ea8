"""What an agent can do with the workers' key that it is given, and with what it sends back."""

import contextlib
import dataclasses
import pickle

from joulepace.agent import failures
from joulepace.sim.children import free_port
from joulepace.wire import data, keys
from joulepace.wire.chunk_sockets import DispatcherSocket, WorkerSocket
from joulepace.wire.loop_messages import Ready
from joulepace.wire.sockets import Guard

from support.processes import eventually

DISPATCHER = keys.new_identity("dispatcher", "controller")
WORKER = keys.new_identity("worker", "client", DISPATCHER)


def test_the_workers_key_does_not_make_a_dispatcher():
    def is_greeted(identity, wait):
        endpoint = f"tcp://127.0.0.1:{free_port()}"
        listener = DispatcherSocket(endpoint, Guard(identity, lambda public: WORKER.peer))
        with (
            contextlib.closing(listener),
            contextlib.closing(WorkerSocket(endpoint, WORKER)) as end,
        ):
            end.send(Ready())
            return bool(wait(lambda: listener.receive(0.05)))

    assert is_greeted(DISPATCHER, eventually)
    impostor = dataclasses.replace(DISPATCHER, secret=WORKER.secret)
    assert not is_greeted(impostor, lambda look: any(look() for _ in range(10)))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickle_in_an_exception_from_another_machine_is_not_opened(tmp_path):
    told = data.unpack(failures.describe(KeyError("k"), is_local=False))
    told["pickles"] = [[pickle.dumps(Trap(tmp_path / "sprung"))]] * 2
    assert type(failures.rebuild(data.pack(told), is_local=False)) is KeyError
    assert not (tmp_path / "sprung").exists()
