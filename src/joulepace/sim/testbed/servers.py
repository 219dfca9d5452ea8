"""This program runs the testbed's HTTP back ends, for all mock boards in one process.

A request sleeps for as long as the server model takes at the board's frequency, and that time
loads the board. Arguments: a seed, and for each node a listening descriptor and a state folder.
"""

import asyncio
import socket
import sys
import time
from pathlib import Path
from random import Random

import h11

from joulepace.sim.testbed.http_link import HttpLink
from joulepace.sim.testbed.mock_fleet import big_cluster
from joulepace.sim.testbed.server_model import ServerModel

# While it is busy, a back end reads its frequency at least this often.
RECHECK_S = 0.01
PAGE = b"<!doctype html><title>joulepace testbed</title>\n"


class MockServer:
    """A back end serves one node's HTTP, by running a `ServerModel` in real time on its board."""

    def __init__(self, state_dir: Path, rng: Random) -> None:
        self._cluster = big_cluster(state_dir)
        self._server: ServerModel[asyncio.Event] = ServerModel(rng, time.monotonic())
        self._timer: asyncio.TimerHandle | None = None

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Answer the requests of one connection."""
        link = HttpLink(reader, writer, is_server=True)
        while await link.receive():
            done = asyncio.Event()
            self._advance(done)
            await done.wait()
            length = [("Content-Length", str(len(PAGE)))]
            link.send(h11.Response(status_code=200, headers=length), PAGE)
            if not link.reuse():
                break
        link.close()

    def _advance(self, arrival: asyncio.Event | None = None) -> None:
        """Bring the model up to now, add any new request, and set a timer for the next change."""
        now_s = time.monotonic()
        freq_khz = self._cluster.current_khz()
        for done in self._server.advance(now_s, freq_khz):
            done.set()
        self._cluster.add_work(self._server.take_busy_core_s())
        if arrival:
            self._server.submit(arrival)
        if self._timer:
            self._timer.cancel()
        wait_s = self._server.next_end_s(freq_khz) - now_s
        if wait_s < float("inf"):
            self._timer = asyncio.get_running_loop().call_later(
                min(wait_s, RECHECK_S), self._advance
            )


async def _serve_all(seed: str, *nodes: str) -> None:
    servers = [
        await asyncio.start_server(
            MockServer(Path(state_dir), Random(f"{seed}:{Path(state_dir).name}")).serve,
            sock=socket.socket(fileno=int(descriptor)),
            backlog=socket.SOMAXCONN,
        )
        for descriptor, state_dir in zip(nodes[::2], nodes[1::2], strict=True)
    ]
    await asyncio.gather(*(server.serve_forever() for server in servers))


if __name__ == "__main__":
    asyncio.run(_serve_all(*sys.argv[1:]))
