"""This benchmark measures what a dispatcher can serve, and simulates 4,096 workers from that.

It runs real agents on loopback, takes the simulator's costs from their CPU times, and checks the
simulator against real runs. Their bodies sleep, so that 32 workers need no more than two cores.
"""

import contextlib
import dataclasses
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import joulepace
from joulepace.pool.scheduling import levels
from joulepace.pool.scheduling.selectors.auto import Auto
from joulepace.sim.loops.cluster import (
    ClusterState,
    SimulatedCluster,
    SimulatedLoop,
    TransportCosts,
)
from joulepace.sim.loops.two_levels import RelayCosts, TwoLevelLoop
from joulepace.sim.testbed.processes import free_port

CALL_S = 0.1
ITERATIONS_PER_WORKER = 100
# Every call has an argument of this size, and 8 bytes of result for each iteration.
ARGUMENT = np.zeros(1000)
# This is assumed for a network between machines, on top of the delay measured on loopback.
WIRE_S = 50e-6
CALLS = 30
LEARNING_CALLS = 10
# A real loop repeats some rows of each of its first calls, as a check.
CHECKED_CALLS = 34
SHAPES: dict[str, Callable[[Any], Any]] = {
    "rising": lambda share: share**2 + 0.01,
    "a peak": lambda share: 0.2 + 5 * np.exp(-(((share - 0.7) / 0.1) ** 2)),
    "random": lambda share: np.random.default_rng(0).lognormal(0, 1, len(share)),
}


def empty(start: int, stop: int, argument: Any) -> Any:
    return np.zeros(stop - start)


def sleep(start: int, stop: int, argument: Any, cumulative_s: Any) -> Any:
    time.sleep(cumulative_s[stop] - cumulative_s[start])
    return np.zeros(stop - start)


def costs_of(shape: str, workers: int, call_s: float = CALL_S) -> Any:
    """Return the times of iterations that would take `call_s` if they were split flawlessly."""
    n = ITERATIONS_PER_WORKER * workers
    costs = SHAPES[shape](np.arange(n) / n)
    return costs * call_s * workers / costs.sum()


@contextlib.contextmanager
def lent_pool(nodes: int, width: int) -> Iterator[tuple[joulepace.Pool, list[int]]]:
    """Yield a pool on agents of `width` workers each, and the process ids of those agents."""
    address = f"tcp://127.0.0.1:{free_port()}"
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:

        def start(words: str) -> int:
            command = [sys.executable, "-m", "joulepace", *words.split()]
            process = stack.enter_context(
                subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL)
            )
            stack.callback(process.terminate)
            return process.pid

        Path(folder, "c.toml").write_text(f'listen = "{address}"')
        start("controller c.toml")
        options = f"--controller {address} --workers {width} --worker-user {os.geteuid()}"
        pids = []
        for name in range(nodes):
            Path(folder, str(name)).mkdir()
            pids.append(start(f"agent {options} --name n{name} --root {name} --state-dir {name}"))
        pool = stack.enter_context(joulepace.Pool.connect(address))
        who = pool.loop(lambda start, stop: [os.getpid()] * (stop - start), schedule="static")
        while len(set(who(nodes * width))) < nodes * width:
            time.sleep(0.1)
        yield pool, pids


def children_cpu_s(pid: int) -> list[float]:
    """Return the CPU time of each child of an agent, the first of which is any relay."""
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [
        int(Path(f"/proc/{child}/schedstat").read_text().split()[0]) / 1e9 for child in children
    ]


@dataclasses.dataclass
class Usage:
    """Holds the mean figures of one call."""

    wall_s: float
    chunks: float
    # The caller's own thread and ZeroMQ's work side by side, so the busier one is the limit.
    dispatcher_s: float
    relay_s: float
    workers_s: float


def usage(loop: joulepace.Loop, agents: list[int], calls: int, *args: Any) -> Usage:
    def read() -> Any:
        children = [children_cpu_s(pid) for pid in agents]
        relay_s = sum(own[0] for own in children if len(own) > 1)
        workers_s = sum(map(sum, children)) - relay_s
        own_s, other_s = time.thread_time(), time.process_time() - time.thread_time()
        return np.array(
            [time.perf_counter(), loop.stats.chunks, own_s, other_s, relay_s, workers_s]
        )

    for _ in range(CHECKED_CALLS):
        loop(*args)
    before = read()
    for _ in range(calls):
        loop(*args)
    wall_s, chunks, own_s, other_s, relay_s, workers_s = ((read() - before) / calls).tolist()
    return Usage(wall_s, chunks, max(own_s, other_s), relay_s, workers_s)


def in_levels(count: int) -> Any:
    """Fix the number of levels for all but a loop's first call."""
    return mock.patch.object(
        levels.LevelChooser, "choose", lambda self, n, workers, seconds: count == 2 and seconds > 0
    )


def measure_one_level(title: str, pool: joulepace.Pool, agents: list[int]) -> TransportCosts:
    """Print how many chunks a second the dispatcher serves, and return the costs behind that."""
    many = usage(pool.loop(empty, schedule="ss"), agents, 10, 1000, ARGUMENT)
    one = usage(pool.loop(empty, schedule="static"), agents, 300, 1, ARGUMENT)
    chunk_s = many.dispatcher_s / many.chunks
    print(f"| {title} | {many.chunks / many.wall_s:,.0f} | {1 / chunk_s:,.0f} |", flush=True)
    call_s = max(one.dispatcher_s - chunk_s, 0)
    return TransportCosts(
        call_s=call_s,
        receive_s=chunk_s / 2,
        send_s=chunk_s / 2,
        delay_s=max(one.wall_s - one.dispatcher_s - one.workers_s, 0) / 2,
        setup_s=max(one.workers_s - many.workers_s / many.chunks, 0),
        chunk_s=many.workers_s / many.chunks,
        piece_s=0.0,
    )


def measure_two_levels(
    pool: joulepace.Pool, agents: list[int], flat: TransportCosts
) -> tuple[TransportCosts, RelayCosts]:
    """Time nodes' chunks with as many rows as at scale, and ranges of one row."""
    with in_levels(2):
        ranges = usage(pool.loop(empty, max_chunk=1), agents, 10, 2000, ARGUMENT)
        with mock.patch.object(Auto, "choose", return_value="ss"):
            many = usage(pool.loop(empty, min_chunk=1000), agents, 20, 200_000, ARGUMENT)
            one_each = usage(pool.loop(empty), agents, 300, len(agents), ARGUMENT)
    chunk_s = many.dispatcher_s / many.chunks
    print(f"| `Pool.connect`, to nodes | {many.chunks / many.wall_s:,.0f} | {1 / chunk_s:,.0f} |")
    print(f"| A relay | {2000 / ranges.wall_s:,.0f} | {2000 / ranges.relay_s:,.0f} |")
    # A chunk is sent once, and answered by a request and by a result.
    costs = dataclasses.replace(flat, receive_s=chunk_s / 3, send_s=chunk_s / 3)
    # All the rest of a call is taken to grow with the number of nodes.
    opening_s = max(one_each.dispatcher_s / len(agents) - chunk_s, 0)
    return costs, RelayCosts(ranges.relay_s / 2000, flat.delay_s / 2, opening_s)


def sleep_overshoot_s() -> float:
    return timeit.timeit(lambda: time.sleep(0.001), number=200) / 200 - 0.001


def simulate(
    nodes: int,
    width: int,
    costs_s: Any,
    costs: TransportCosts,
    relay: RelayCosts | None,
    noise: float = 0.0,
) -> float:
    """Return the mean time of a call after the first few, in two levels if there is a relay."""
    cluster = SimulatedCluster([1.0] * (nodes * width), costs, speed_noise=noise, delay_noise=0.3)
    loop = (
        TwoLevelLoop(nodes, width, costs, relay)
        if relay
        else SimulatedLoop(cluster, "auto", 0, False)
    )
    seconds = [
        loop.run(ClusterState(cluster, 0, step), costs_s).seconds
        for step in range(LEARNING_CALLS + CALLS)
    ]
    return statistics.mean(seconds[LEARNING_CALLS:])


def relay_or_not() -> None:
    """Compare the workers of one agent, which share a relay, with as many agents of one worker."""
    print("\n| Workers | Argument, kB | A call through a relay, over one without |\n|---|---|---|")
    for width in (2, 8):
        with lent_pool(1, width) as (relayed, _), lent_pool(width, 1) as (direct, _):
            for argument in (ARGUMENT, np.zeros(50_000)):
                calls = [
                    partial(pool.loop(empty, schedule="static"), 1000, argument)
                    for pool in (relayed, direct)
                ]
                rounds = [[timeit.timeit(call, number=50) for call in calls] for _ in range(11)]
                ratio = statistics.median(through / without for through, without in rounds)
                print(f"| {width} | {argument.nbytes // 1000} | {ratio:.2f} |", flush=True)


def main() -> None:
    relay_or_not()
    print("\n| Chunks a second | On two cores | The dispatcher's own limit |\n|---|---|---|")
    with joulepace.Pool(2, isolate=True) as pool:
        measure_one_level("`Pool`", pool, [])
    with lent_pool(4, 1) as (pool, agents):
        direct = measure_one_level("`Pool.connect`, a connection for each worker", pool, agents)
    with lent_pool(2, 64) as (pool, agents):
        wide = measure_one_level("`Pool.connect`, through relays of 64", pool, agents)
        on_wide_nodes, wide_relay = measure_two_levels(pool, agents, wide)
    with lent_pool(2, 16) as (pool, agents):
        relayed = measure_one_level("`Pool.connect`, through relays of 16", pool, agents)
        on_nodes, relay = measure_two_levels(pool, agents, relayed)
        print(f"\nOne level: {direct}\nTwo levels: {on_wide_nodes}, {wide_relay}")
        print(
            "\n| On 2 x 16 workers | Levels | Real, ms | Simulated over real |\n|---|---|---|---|"
        )
        for shape, call_s in (("rising", CALL_S), ("random", CALL_S), ("rising", CALL_S / 10)):
            costs_s = costs_of(shape, 32, call_s)
            args = len(costs_s), ARGUMENT, pool.constant(np.append(0, costs_s.cumsum()))
            for count, costs, own_relay in ((1, relayed, None), (2, on_nodes, relay)):
                with in_levels(count):
                    real_s = usage(pool.loop(sleep), agents, CALLS, *args).wall_s
                sleeping = dataclasses.replace(costs, piece_s=sleep_overshoot_s())
                ratio = simulate(2, 16, costs_s, sleeping, own_relay) / real_s
                print(
                    f"| {shape}, {call_s} s | {count} | {1e3 * real_s:.1f} | {ratio:.2f} |",
                    flush=True,
                )
    print("\n| Simulated efficiency, 64 x 64 workers | One level | Two levels |\n|---|---|---|")
    direct, on_nodes = (
        dataclasses.replace(costs, delay_s=costs.delay_s + WIRE_S)
        for costs in (direct, on_wide_nodes)
    )
    for shape in SHAPES:
        costs_s = costs_of(shape, 4096)
        one_s = simulate(64, 64, costs_s, direct, None, noise=0.03)
        two_s = simulate(64, 64, costs_s, on_nodes, wide_relay, noise=0.03)
        print(f"| {shape} | {CALL_S / one_s:.0%} | {CALL_S / two_s:.0%} |", flush=True)


if __name__ == "__main__":
    main()
