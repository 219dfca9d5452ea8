"""Measures how much of one core's idle time a worker gets, and how much it slows a service."""

import argparse
import contextlib
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

from joulepace.agent.idle_group import IdleGroup
from joulepace.worker import priority

REQUEST_S = 0.002
WORKERS = ("none", "nice 0", "SCHED_IDLE alone", "as the agent sets it")


def cpu_s(pid):
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


@contextlib.contextmanager
def worker(kind):
    """Run a busy process in a session of its own, as a worker is, and yield its clock."""
    if kind == "none":
        yield lambda: 0.0
        return
    command = [sys.executable, "-c", "while True: pass"]
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            if kind != "nice 0":
                priority.make_idle(process.pid)
            if kind == "as the agent sets it":
                group = IdleGroup(Path("/"), None, may_write=False)
                group.prepare(())
                while not group.add(process.pid, [process.pid]):
                    time.sleep(0.1)
                if group.problem:
                    print(group.problem)
            time.sleep(0.3)
            yield lambda: cpu_s(process.pid)
        finally:
            process.kill()


def serve(load, seconds):
    """Serve Poisson arrivals, or at a load of 1 one request after another. Return the latencies."""
    rng, latencies_s = random.Random(0), []
    arrival_s = time.monotonic()
    end_s = arrival_s + seconds
    while time.monotonic() < end_s:
        arrival_s = arrival_s + rng.expovariate(load / REQUEST_S) if load < 1 else time.monotonic()
        if (wait_s := arrival_s - time.monotonic()) > 0:
            time.sleep(wait_s)
        done_s = time.thread_time() + REQUEST_S
        while time.thread_time() < done_s:
            pass
        latencies_s.append(time.monotonic() - arrival_s)
    return latencies_s


def measure(kind, load, seconds):
    with worker(kind) as clock:
        before = time.monotonic(), time.thread_time(), clock()
        latencies_s = serve(load, seconds)
        after = time.monotonic(), time.thread_time(), clock()
    span_s, service_s, worker_s = (new - old for old, new in zip(before, after, strict=True))
    slack = f"{worker_s / (span_s - service_s):.0%}" if load < 1 else "-"
    p99_s = statistics.quantiles(latencies_s, n=100)[-1]
    print(
        f"{load:4.0%}  {kind:21} {worker_s / span_s:7.1%} {slack:>8} "
        f"{1000 * statistics.mean(latencies_s):8.2f} {1000 * p99_s:8.2f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=8, help="for each row")
    parser.add_argument("--cpu", type=int, default=max(os.sched_getaffinity(0)))
    options = parser.parse_args()
    os.sched_setaffinity(0, {options.cpu})
    print("load  worker                of core  of idle  mean ms   p99 ms")
    for load in (0.4, 1):
        for kind in WORKERS:
            measure(kind, load, options.seconds)
