"""Generates load as closed-loop users or open-loop arrivals, on loopback only."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterator
from random import Random

import h11

from joulepace.sim.load import Load
from joulepace.sim.score import Scorecard
from joulepace.sim.testbed.http_link import HttpLink

TIMEOUT_S = 10.0
# This stays within the usual 1,024 descriptors. Further arrivals wait, and their wait is counted.
MAX_CONNECTIONS = 400


def arrival_times_s(load: Load, rng: Random) -> Iterator[float]:
    """Yield the arrival times of a Poisson process that has the load's rate in each step."""
    for step, rate_rps in enumerate(load.rates_rps):
        if not rate_rps:
            continue
        end_s = (step + 1) * load.step_s
        time_s = step * load.step_s + rng.expovariate(rate_rps)
        while time_s < end_s:
            yield time_s
            time_s += rng.expovariate(rate_rps)


class Clients:
    """The clients send a load's requests to a port, and record their latencies on a scorecard.

    Its times count from `started_s`, which is on the monotonic clock.
    """

    def __init__(
        self,
        port: int,
        load: Load,
        scorecard: Scorecard,
        rng: Random,
        think_s: float,
        started_s: float,
    ) -> None:
        self._think_s = think_s
        self._port = port
        self._load = load
        self._scorecard = scorecard
        self._rng = rng
        self._started_s = started_s

    @property
    def now_s(self) -> float:
        return time.monotonic() - self._started_s

    async def sleep_until(self, time_s: float) -> None:
        await asyncio.sleep(time_s - self.now_s)

    async def run_closed(self) -> None:
        """Replay the load as users, who each keep one connection and think between requests."""
        users: dict[int, asyncio.Task[None]] = {}
        for step in range(len(self._load.rates_rps)):
            await self.sleep_until(step * self._load.step_s)
            for number in range(self._load.users((step + 0.5) * self._load.step_s)):
                if number not in users or users[number].done():
                    users[number] = asyncio.create_task(self._run_user(number))
        await asyncio.gather(*users.values())

    async def run_open(self) -> None:
        """Replay the load as requests that are sent, and timed, from when they are due.

        Slow answers do not hold back later requests.
        """
        idle_links: list[HttpLink] = []
        connection_limit = asyncio.Semaphore(MAX_CONNECTIONS)

        async def arrive(due_s: float) -> None:
            async with connection_limit:
                link = await self._fetch(idle_links.pop() if idle_links else None, due_s)
                if link:
                    idle_links.append(link)

        async with asyncio.TaskGroup() as tasks:
            for due_s in arrival_times_s(self._load, self._rng):
                await self.sleep_until(due_s)
                tasks.create_task(arrive(due_s))
        for link in idle_links:
            link.close()

    async def _run_user(self, number: int) -> None:
        """Make one user's requests, until the load ends or has too few users to include it."""
        link = None
        due_s = self.now_s + self._rng.expovariate(1 / self._think_s)
        while self.now_s < self._load.duration_s and number < self._load.users(self.now_s):
            if self.now_s >= due_s:
                link = await self._fetch(link, due_s)
                due_s = self.now_s + self._rng.expovariate(1 / self._think_s)
            else:
                # It wakes at the next step too, where this user may have to leave.
                next_step_s = (math.floor(self.now_s / self._load.step_s) + 1) * self._load.step_s
                await self.sleep_until(min(due_s, next_step_s))
        if link:
            link.close()

    async def _fetch(self, link: HttpLink | None, due_s: float) -> HttpLink | None:
        """Make one request and record it. Return the link if it can be used again."""
        response = None
        with contextlib.suppress(OSError):
            async with asyncio.timeout(due_s + TIMEOUT_S - self.now_s):
                if link is None:
                    reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
                    link = HttpLink(reader, writer, is_server=False)
                link.send(h11.Request(method="GET", target="/", headers=[("Host", "testbed")]))
                response = await link.receive()
        answered = isinstance(response, h11.Response) and response.status_code < 500
        self._scorecard.add(due_s, self.now_s - due_s, failed=not answered)
        if link and not (response and link.reuse()):
            link.close()
            return None
        return link
