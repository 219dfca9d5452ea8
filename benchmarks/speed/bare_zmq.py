"""Runs a loop on two workers with bare pyzmq, as a lower bound: one frame to each, one back."""

import contextlib
import multiprocessing
from collections.abc import Callable, Iterator

import bodies
import numpy as np
import zmq


def work(endpoint: str, half: int, server_key: bytes | None) -> None:
    """Answer each frame with one half of the empty loop, until the process is killed."""
    socket = zmq.Context().socket(zmq.DEALER)
    if server_key:
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_serverkey = server_key
    socket.routing_id = b"%d" % half
    socket.connect(endpoint)
    socket.send(b"")
    while True:
        socket.send(bodies.empty(*bodies.HALVES[half], np.frombuffer(socket.recv())))


@contextlib.contextmanager
def round_trip(encrypted: bool) -> Iterator[Callable[[], object]]:
    """Start two workers, and yield a function that runs one call on them."""

    def call() -> object:
        for route in (b"0", b"1"):
            socket.send(route, more)
            socket.send(bodies.X)
        parts = {socket.recv(): socket.recv() for _ in range(2)}
        return np.concatenate([np.frombuffer(parts[b"0"]), np.frombuffer(parts[b"1"])])

    more = int(zmq.SNDMORE)
    public_key = None
    with zmq.Context() as context, context.socket(zmq.ROUTER) as socket:
        if encrypted:
            public_key, socket.curve_secretkey = zmq.curve_keypair()
            socket.curve_server = True
        endpoint = f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}"
        spawn = multiprocessing.get_context("spawn")
        workers = [
            spawn.Process(target=work, args=(endpoint, half, public_key)) for half in range(2)
        ]
        try:
            for worker in workers:
                worker.start()
                socket.recv_multipart()
            yield call
        finally:
            for worker in workers:
                worker.kill()
