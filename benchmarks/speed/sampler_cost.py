"""Times the Cython sampler beside the same loop in Python, on four rails."""

import math
import os
import select
import tempfile
import threading
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from agent_cost import SENSOR_PERIOD_MS, odroid
from rounds import interleaved, show

from joulepace import board_configs
from joulepace.agent._sampler import Sampler
from joulepace.agent.sampling import MAX_POWER_W, MAX_STEP_S, new_sampler
from joulepace.hal import linux
from joulepace.hal.rails import Rail, SensorFile

PERIOD_S = SENSOR_PERIOD_MS / 1000
KEEP_OPEN_S = 0.25
SAMPLES_IN_A_ROW = 1000
PACED_SAMPLES = 10


class KeptFile:
    """Reads a sensor's file with the same system calls as the Cython sampler."""

    def __init__(self, source: SensorFile) -> None:
        self._path, self._watts_per_unit = bytes(source.path), source.watts_per_unit
        self._descriptor: int | None = None
        self._opened_s = 0.0

    def read_w(self, now_s: float) -> float:
        try:
            if self._descriptor is not None and not (
                0 <= now_s - self._opened_s < KEEP_OPEN_S and os.fstat(self._descriptor).st_nlink
            ):
                self._close()
            if self._descriptor is None:
                self._descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
                self._opened_s = now_s
            return float(os.pread(self._descriptor, 32, 0)) * self._watts_per_unit
        except OSError:
            self._close()
        except ValueError:
            pass
        return math.nan

    def _close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


class PythonSampler:
    """The sampler in plain Python. It handles power files only."""

    def __init__(self, rails: Sequence[Rail]) -> None:
        self._files = [KeptFile(rail.source) for rail in rails]
        self._never_zero = [rail.never_zero for rail in rails]
        self._totals = [[0.0, 0.0, 0.0, math.nan] for _ in rails]
        self._last_s = math.nan
        self._lock = threading.Lock()

    def sample(self, now_s: float) -> None:
        powers_w, any_alive = [], False
        for file in self._files:
            power_w = file.read_w(now_s)
            any_alive |= power_w > 0
            powers_w.append(power_w if 0 <= power_w <= MAX_POWER_W else math.nan)
        step_s, self._last_s = now_s - self._last_s, now_s
        with self._lock:
            for power_w, never_zero, own in zip(
                powers_w, self._never_zero, self._totals, strict=True
            ):
                if power_w == 0 and (never_zero or not any_alive):
                    power_w = math.nan
                if step_s > 0:
                    if step_s > MAX_STEP_S or math.isnan(both_w := power_w + own[3]):
                        own[2] += step_s
                    else:
                        own[0] += 0.5 * both_w * step_s
                        own[1] += step_s
                own[3] = power_w

    def run(self, stop_fd: int) -> None:
        stop, due_s = select.poll(), time.monotonic()
        stop.register(stop_fd, select.POLLIN)
        while True:
            if (now_s := time.monotonic()) >= due_s:
                self.sample(now_s)
                now_s = time.monotonic()
                due_s = max(due_s + PERIOD_S, now_s)
            if stop.poll(1000 * (due_s - now_s)):
                return

    def totals(self) -> list[tuple[float, ...]]:
        return [tuple(total) for total in self._totals]


def in_a_row(sampler: Sampler | PythonSampler) -> float:
    """Return the CPU time of one sample, among many without a pause."""
    started_s = time.thread_time()
    for index in range(SAMPLES_IN_A_ROW):
        sampler.sample(index * PERIOD_S)
    return (time.thread_time() - started_s) / SAMPLES_IN_A_ROW


def paced(sampler: Sampler | PythonSampler) -> float:
    """Return the CPU time of one sample at the real rate, with its sleep and its wake-up."""
    reader, writer = os.pipe()
    stopper = threading.Timer((PACED_SAMPLES - 0.5) * PERIOD_S, os.close, [writer])
    stopper.start()
    started_s = time.thread_time()
    sampler.run(reader)
    spent_s = time.thread_time() - started_s
    stopper.join()
    os.close(reader)
    return spent_s / PACED_SAMPLES


def sampler() -> None:
    """Check that both samplers agree, and print their times."""
    with tempfile.TemporaryDirectory() as folder:
        rails = linux.open_board(odroid(Path(folder)).root, board_configs.load("odroid-xu3")).rails
        samplers = {"Cython": new_sampler(rails), "Python": PythonSampler(rails)}
        seconds = interleaved(
            {name: partial(in_a_row, candidate) for name, candidate in samplers.items()}
        )
        for ours, theirs in zip(
            *(candidate.totals() for candidate in samplers.values()), strict=True
        ):
            assert ours[0] > 0
            assert all(map(math.isclose, ours, theirs))
        show("CPU for a sample, in a row", seconds, "Cython")
        runs = {name: partial(paced, candidate) for name, candidate in samplers.items()}
        show("CPU for a sample, at 30 Hz", interleaved(runs, 15), "Cython")
