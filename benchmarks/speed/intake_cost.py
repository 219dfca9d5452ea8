"""This benchmark measures what HAProxy's log costs a controller, and how much of it is counted."""

import contextlib
import itertools
import socket
import sqlite3
import time
from collections.abc import Iterator
from random import Random

from deployment import BACKEND, Deployment, deployed
from usage import cpu_s, heading, resident_mb, spread

RATES_PER_S = (50_000, 100_000)
SECONDS = 8
INTERVAL_S = 1
SETTINGS = f'interval_s = {INTERVAL_S}\nstatistic = "p99"\nfreqs_mhz = [600, 1200, 2000]'


def log_lines() -> Iterator[bytes]:
    rng = Random(0)
    times_ms = (round(rng.lognormvariate(3.5, 1)) for _ in range(50_000))
    return itertools.cycle(
        [
            f"<134>Dec 25 10:00:00 haproxy[77]: 192.0.2.{index % 250}:{10_000 + index} "
            f"[25/Dec/2026:10:00:00.123] web {BACKEND}/node-0 0/0/1/{ms}/{ms + 1} 200 5120 - - "
            f'---- 90/90/12/3/0 0/0 "GET /posts/{index}?comments=all HTTP/1.1"\n'.encode()
            for index, ms in enumerate(times_ms)
        ]
    )


def send_for_a_second(link: socket.socket, lines: Iterator[bytes], rate_per_s: int) -> None:
    """Send lines at an even pace, in one datagram each."""
    started_s = time.monotonic()
    sent = 0
    while sent < rate_per_s:
        due = min(int((time.monotonic() - started_s) * rate_per_s), rate_per_s)
        for line in itertools.islice(lines, due - sent):
            link.send(line)
        sent = due


def stored_requests(site: Deployment) -> int:
    with contextlib.closing(sqlite3.connect(site.folder / "state.db")) as database:
        return database.execute("SELECT sum(requests) FROM intervals").fetchone()[0]


def intake() -> None:
    """Print a row for each rate of log lines."""
    heading(
        *("Log lines sent each second", "CPU, % of a core", "Quartiles", "Lost"),
        *("Loss reported", "Resident after 1 s, MB", f"After {SECONDS} s"),
    )
    lines = log_lines()
    for rate_per_s in RATES_PER_S:
        with deployed(1, SETTINGS) as site, socket.socket(type=socket.SOCK_DGRAM) as link:
            site.children.wait_until(lambda: site.status().services[0].intervals, "an interval")
            link.connect(("127.0.0.1", site.log_port))
            shares = []
            held_mb = []
            spent_s = 0.0
            for _ in range(SECONDS):
                started_s, used_s = time.monotonic(), cpu_s(site.pid)
                send_for_a_second(link, lines, rate_per_s)
                span_s = time.monotonic() - started_s
                spent_s += span_s
                shares.append(100 * (cpu_s(site.pid) - used_s) / span_s)
                held_mb.append(resident_mb(site.pid))
            time.sleep(2 * INTERVAL_S)
            sent = SECONDS * rate_per_s
            is_reported = any("were lost" in text for text in site.status().services[0].problems)
            print(
                f"| {sent / spent_s:,.0f} | {spread(shares, '.0f')} "
                f"| {sent - stored_requests(site):,} of {sent:,} "
                f"| {'yes' if is_reported else 'no'} | {held_mb[0]:.1f} | {held_mb[-1]:.1f} |",
                flush=True,
            )
