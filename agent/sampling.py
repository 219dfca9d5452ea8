"""Runs the threads that read a board's sensors in the background."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from joulepace.agent._sampler import Sampler
from joulepace.hal.rails import Feed, Rail

# An INA231 can be set to refresh every 2 ms, and following that would cost more than it tells.
MIN_PERIOD_S = 0.01
# Over a longer silence, the two readings at its ends say too little about the middle.
MAX_STEP_S = 1.0
# No rail of one machine draws this. Such a figure is a broken reading.
MAX_POWER_W = 1e5


class Totals(NamedTuple):
    """What the sampler has added up for one rail since its start."""

    energy_j: float
    # The time with readings, and the time without.
    covered_s: float
    gap_s: float
    # The newest reading, or NaN.
    last_w: float


@dataclass
class Span:
    """The time from the first sample to the last. It is filled in when sampling ends."""

    seconds: float = 0.0


def new_sampler(rails: Sequence[Rail]) -> Sampler:
    """Make a sampler that keeps up with the fastest of `rails`, within limits."""
    period_s = min((rail.period_s for rail in rails), default=math.inf)
    return Sampler(rails, min(max(period_s, MIN_PERIOD_S), MAX_STEP_S / 2), MAX_STEP_S, MAX_POWER_W)


def read_totals(sampler: Sampler) -> list[Totals]:
    return [Totals(*values) for values in sampler.totals()]


@contextlib.contextmanager
def sampling(sampler: Sampler) -> Iterator[Span]:
    """Run `sampler` on a thread for the length of a `with` block.

    The first sample is taken on entry and the last on exit, so that the span is the block's.
    """
    stop_reader, stop_writer = os.pipe()
    span = Span()
    started_s = time.monotonic()
    sampler.sample(started_s)
    thread = threading.Thread(target=sampler.run, args=(stop_reader,), daemon=True)
    thread.start()
    try:
        yield span
    finally:
        # Closing would not do, since a forked child may hold the pipe open.
        os.write(stop_writer, b"!")
        os.close(stop_writer)
        # A read stuck on the I2C bus must not hold up the exit.
        thread.join(MAX_STEP_S)
        span.seconds = time.monotonic() - started_s
        if not thread.is_alive():
            os.close(stop_reader)
            sampler.sample(started_s + span.seconds)


@contextlib.contextmanager
def feeding(feeds: Sequence[Feed]) -> Iterator[None]:
    """Refresh each feed on a thread of its own for the length of a `with` block."""
    stop = threading.Event()
    threads = [threading.Thread(target=_run_feed, args=(feed, stop), daemon=True) for feed in feeds]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join(MAX_STEP_S)


def _run_feed(feed: Feed, stop: threading.Event) -> None:
    with contextlib.closing(feed):
        feed.refresh(time.monotonic())
        while not stop.wait(feed.period_s):
            feed.refresh(time.monotonic())
