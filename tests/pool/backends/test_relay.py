"""`Pool.connect` on agents with several workers: their relays, and scheduling in two levels."""

import contextlib
import operator
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import joulepace
from joulepace.pool.scheduling import levels
from joulepace.worker.links import tcp

from support.processes import SHORT_TIMEOUTS, WORKERS, Launcher, children_of, eventually, is_alive

pytestmark = pytest.mark.slow

# The last agent has no relay.
WIDTHS = {"a": 3, "b": 2, "c": 1}


@pytest.fixture(scope="module")
def rack(tmp_path_factory):
    with contextlib.closing(Launcher(tmp_path_factory.mktemp("rack"))) as launcher:
        launcher.controller(timeouts=SHORT_TIMEOUTS)
        launcher.agents = [launcher.agent(name, *WORKERS, width) for name, width in WIDTHS.items()]
        for name in WIDTHS:
            launcher.node(name)
        yield launcher


@pytest.fixture(scope="module")
def shared_pool(rack):
    with joulepace.Pool.connect(rack.address, isolate=True) as pool:
        yield pool


@pytest.fixture
def pool(shared_pool, monkeypatch):
    """All workers take part, and two levels always win the race."""
    monkeypatch.setattr(levels, "MIN_WORKERS", 2)
    monkeypatch.setattr(levels, "MIN_DISPATCH_SHARE", 0)
    monkeypatch.setattr(levels, "FIRST_CALLS", 1)
    monkeypatch.setattr(levels, "JUDGED_CALLS", 10**6)
    pids_of(shared_pool)
    return shared_pool


def pids_of(pool):
    loop = pool.loop(lambda start, stop: [os.getpid()] * (stop - start), schedule="static")
    return eventually(lambda: pids if len(pids := set(loop(64))) == sum(WIDTHS.values()) else None)


def relay_of(agent, pool):
    [relay] = set(children_of(agent.pid)) - pids_of(pool)
    return relay


@pytest.fixture
def shared_calls(pool, monkeypatch):
    """A list that grows with each call that is begun in two levels."""
    calls, backend = [], pool._runtime.backend
    share_out = backend.share_out
    monkeypatch.setattr(backend, "share_out", lambda *args: calls.append(share_out(*args)))
    return calls


@pytest.mark.parametrize("schedule", ["static", "ss", "auto"])
@pytest.mark.parametrize("count", [20_000, 300_000])
def test_an_argument_crosses_the_network_once_for_each_node(pool, monkeypatch, schedule, count):
    sent = []
    send = tcp.PoolSocket.send

    def counted(self, route, message, payload):
        sent.append(payload.size)
        return send(self, route, message, payload)

    monkeypatch.setattr(tcp.PoolSocket, "send", counted)
    loop = pool.loop(lambda a, b, x: time.sleep(0.002 * (b - a)) or x[a:b], schedule=schedule)
    for step in range(3):
        sent.clear()
        x = np.arange(count, dtype=float) + step
        assert np.array_equal(loop(60, x), x[:60])
        assert sum(sent) // x.nbytes == len(WIDTHS)


def test_results_of_every_kind_come_back_from_two_levels(pool, shared_calls):
    scale = 1

    def arrays(start, stop, x):
        return x[start:stop] * scale, np.arange(start, stop)

    x = np.random.default_rng(0).random((500, 3))
    loops = [
        pool.loop(arrays),
        pool.loop(lambda a, b, x: [{"row": i} for i in range(a, b)]),
        pool.loop(lambda a, b, x: x[a:b].sum(), reduce=operator.add),
        pool.loop(lambda a, b, x: [b - a <= 7] * (b - a), max_chunk=7),
    ]
    with joulepace.Pool(1) as serial:
        total = serial.loop(lambda a, b, x: x[a:b].sum(), reduce=operator.add)(500, x)
    for scale in range(10):  # noqa: B007
        found = [loop(500, x) for loop in loops]
        assert all(map(np.array_equal, found[0], arrays(0, 500, x)))
        assert found[1:] == [[{"row": i} for i in range(500)], total, [True] * 500]
    # The node without a relay could not keep to `max_chunk`.
    assert len(shared_calls) == 9 * (len(loops) - 1)


def test_every_worker_gets_a_share_and_what_must_not_be_repeated_stays_in_one_level(
    pool, shared_calls
):
    loop = pool.loop(lambda a, b: time.sleep(0.001 * (b - a)) or [os.getpid()] * (b - a))
    loop(600)
    assert (set(loop(600)), len(shared_calls)) == (pids_of(pool), 1)

    def count(start, stop, counts):
        if counts.flags.writeable:
            counts[start:stop] += 1
        return counts[start:stop]

    loop, counts = pool.loop(count), pool.shared(np.zeros(50))
    loop(50, np.zeros(50))
    for _ in range(3):
        loop(50, counts)
    assert (set(counts), len(shared_calls)) == ({3}, 1)


@pytest.mark.parametrize("fault", ["exit", "stop", "raise"])
def test_a_fault_in_two_levels_is_dealt_with_in_one(pool, shared_calls, tmp_path, fault):
    def body(start, stop, is_armed):
        if is_armed and start <= 30 < stop:
            if fault == "raise":
                raise KeyError(30)
            if not (tmp_path / "struck").exists():
                (tmp_path / "struck").touch()
                os.kill(os.getpid(), signal.SIGKILL if fault == "exit" else signal.SIGSTOP)
        time.sleep(0.0002 * (stop - start))
        return np.arange(start, stop)

    loop = pool.loop(body)
    loop(600, False)
    with pytest.raises(KeyError) if fault == "raise" else contextlib.nullcontext() as failure:
        assert loop(600, True).tolist() == list(range(600))
    assert (
        "in a worker on" in failure.value.__notes__[0]
        if failure
        else (tmp_path / "struck").exists()
    )
    assert len(shared_calls) == 1
    pids_of(pool)
    for _ in range(3):
        assert loop(600, False).tolist() == list(range(600))
    assert len(shared_calls) >= 3


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_relay_is_replaced_with_its_workers(pool, rack, shared_calls, how):
    loop = pool.loop(np.arange)
    loop(100)
    before, relay = pids_of(pool), relay_of(rack.agents[0], pool)
    os.kill(relay, how)
    assert loop(100).tolist() == list(range(100))
    assert len(pids_of(pool) - before) >= WIDTHS["a"]
    assert (is_alive(relay), len(shared_calls)) == (False, 1)


def test_a_relay_frees_what_the_pool_has_dropped(pool, rack):
    def resident_mb():
        return int(Path(f"/proc/{relay}/statm").read_text().split()[1]) * 4096 / 1e6

    relay = relay_of(rack.agents[0], pool)
    loop = pool.loop(lambda a, b, x: x[a:b], schedule="static")
    sizes_mb = []
    for step in range(40):
        loop(6, np.full(500_000, step))
        sizes_mb.append(resident_mb())
    assert sizes_mb[-1] < sizes_mb[5] + 40


def test_the_relay_ends_with_its_loan(launcher):
    launcher.controller()
    agent = launcher.agent("a", *WORKERS, 2)
    with joulepace.Pool.connect(launcher.address):
        assert len(children_of(agent.pid)) == 3
    eventually(lambda: not children_of(agent.pid))
