"""This program runs the testbed's HTTP back ends, for all mock boards in one process.

A request sleeps for as long as the server model takes at the board's frequency, and that time
loads the board. Arguments: a seed, the two parts of a request's cost, and for each node a listening
descriptor and a state folder.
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
from joulepace.sim.testbed.server_model import RequestCost, ServerModel

# While it is busy, a back end reads its frequency at least this often.
RECHECK_S = 0.005
PAGE = b"<!doctype html><title>joulepace testbed</title>\n"


class MockServer:
    """A back end serves one node's HTTP, by running a `ServerModel` in real time on its board."""

    def __init__(self, state_dir: Path, cost: RequestCost, rng: Random) -> None:
        self._cluster = big_cluster(state_dir)
        self._server: ServerModel[asyncio.Event] = ServerModel(cost, rng, time.monotonic())
        self._cost = cost
        self._residency = self._cluster.residency().counters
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
        for done in self._server.advance(now_s, self._take_steady_khz()):
            done.set()
        self._cluster.add_work(self._server.take_busy_core_s())
        if arrival:
            self._server.submit(arrival)
        self._cluster.set_runnable(self._server.tasks)
        if self._timer:
            self._timer.cancel()
        wait_s = self._server.next_end_s(self._cluster.current_khz()) - now_s
        if wait_s < float("inf"):
            self._timer = asyncio.get_running_loop().call_later(
                min(wait_s, RECHECK_S), self._advance
            )

    def _take_steady_khz(self) -> float:
        """Return the frequency since the last call, in which a governor may have run several."""
        before, self._residency = self._residency, self._cluster.residency().counters
        spans_s = {
            khz: span_s
            for khz, (_, time_s) in self._residency.items()
            if (span_s := time_s - before.get(khz, (0, 0))[1]) > 0
        }
        return self._cost.steady_khz(spans_s) if spans_s else self._cluster.current_khz()


async def _serve_all(seed: str, scaling_s: str, fixed_s: str, *nodes: str) -> None:
    cost = RequestCost(float(scaling_s), float(fixed_s))
    servers = [
        await asyncio.start_server(
            MockServer(Path(state_dir), cost, Random(f"{seed}:{Path(state_dir).name}")).serve,
            sock=socket.socket(fileno=int(descriptor)),
            backlog=socket.SOMAXCONN,
        )
        for descriptor, state_dir in zip(nodes[::2], nodes[1::2], strict=True)
    ]
    await asyncio.gather(*(server.serve_forever() for server in servers))


if __name__ == "__main__":
    asyncio.run(_serve_all(*sys.argv[1:]))
