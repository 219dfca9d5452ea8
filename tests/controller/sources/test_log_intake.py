"""These tests give the log listener more lines, and stranger ones, than it can keep."""

import contextlib
import re
import socket
import tracemalloc

import pytest

from joulepace.common.address import HostPort
from joulepace.controller.sources import log_listener
from joulepace.controller.sources.log_listener import BUFFER_BYTES, MAX_TIME_MS, LogListener
from joulepace.controller.sources.registry import parse_log_line
from joulepace.sim.testbed.processes import free_port


class Log:
    def __init__(self, stack):
        address = HostPort("127.0.0.1", free_port(socket.SOCK_DGRAM))
        self.listener = stack.enter_context(
            contextlib.closing(LogListener(address, parse_log_line))
        )
        self.listener.take("nodes")
        self._link = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        self._link.connect((address.host, address.port))

    def send(self, time_ms, backend="nodes", path="/"):
        self._link.send(
            f"127.0.0.1:4000 [25/Dec/2026:10:00:00.123] web {backend}/n1 0/0/0/0/{time_ms} 200 1 "
            f'- - ---- 3/3/0/0/0 0/0 "GET {path} HTTP/1.1"\n'.encode()
        )

    def take_all(self):
        while self.listener.drain():
            pass
        return self.listener.take("nodes")


@pytest.fixture
def log():
    with contextlib.ExitStack() as stack:
        yield Log(stack)


def test_an_overflow_is_reported_for_a_while(log, monkeypatch):
    log.send(5)
    assert (log.take_all().lines, log.listener.warning) == (1, None)
    # The kernel grants at most twice what is asked for.
    sent = 3 * BUFFER_BYTES // 2000
    for _ in range(sent):
        log.send(5, path="/" * 2000)
    lost = sent - log.take_all().lines
    least = int(re.search(r"at least (\d+) were lost", log.listener.warning)[1])
    assert least <= lost < 2 * least
    log.send(5)
    assert log.take_all().lines == 1
    assert log.listener.warning
    monkeypatch.setattr(log_listener, "LOSS_SHOWN_S", 0.0)
    log.take_all()
    assert log.listener.warning is None


@pytest.mark.parametrize(
    ("time_ms", "booked_ms"),
    [(9999, 9999), (10_001, 10_010), (20_000, 20_000), (100_001, 100_100), (10**9, MAX_TIME_MS)],
)
def test_a_long_time_keeps_four_digits_and_is_never_shortened(log, time_ms, booked_ms):
    log.send(time_ms)
    assert log.take_all().traffic.answered_ms == {booked_ms: 1}


@pytest.mark.slow
def test_memory_is_bounded_whatever_the_times_and_backends(log):
    times_ms = range(0, 700_000, 10)
    tracemalloc.start()
    try:
        for time_ms in times_ms:
            log.send(time_ms)
            if time_ms % 40 == 0:
                log.send(time_ms, backend=f"stranger-{time_ms}")
            if time_ms % 500 == 0:
                log.listener.drain()
        held_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert log.take_all().traffic.requests == len(times_ms)
    assert held_bytes < 2e6
