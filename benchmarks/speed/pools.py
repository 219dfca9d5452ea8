"""This benchmark times `Pool` beside its peers on two workers. Name parts to run only those."""

import contextlib
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import bare_zmq
import numpy as np
import ranks
from bodies import N, X, empty, ranges, uneven
from rounds import SAMPLE_S, fastest, flawless_split, interleaved, samplers_of, show

import joulepace
from joulepace.sim.testbed.processes import free_port

Contender = Callable[[], object]
FORK = multiprocessing.get_context("fork")
UNEVEN_SAMPLE_S = 0.15


def by_multiprocessing(pool: Any, body: Any, chunks: int) -> object:
    return np.concatenate(pool.starmap(body, [(*bounds, X) for bounds in ranges(chunks)], 1)[::-1])


def by_joblib(parallel: Any, body: Any, chunks: int) -> object:
    return np.concatenate(parallel((body, (*bounds, X), {}) for bounds in ranges(chunks))[::-1])


def by_dask(executor: Any, body: Any, chunks: int) -> object:
    """Run Dask's lightest scheduler with processes, on a ready graph and persistent workers."""
    from dask.multiprocessing import get

    graph = {f"c{start}": (body, start, stop, X) for start, stop in ranges(chunks)}
    rows = get(graph, list(graph), pool=executor, chunksize=1, optimize_graph=False)
    return np.concatenate(rows[::-1])


@contextlib.contextmanager
def peers(
    body: Any, chunk_counts: tuple[int, ...], sample_s: float
) -> Iterator[dict[str, Contender]]:
    """Yield a call of the body through each peer, at the fastest of that peer's settings."""
    import joblib

    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        parallels = [
            enter(joblib.Parallel(2, backend=backend, batch_size=1, pre_dispatch="all"))
            for backend in ("multiprocessing", "loky")
        ]
        ways = {
            "multiprocessing": [partial(by_multiprocessing, enter(FORK.Pool(2)))],
            "joblib": [partial(by_joblib, parallel) for parallel in parallels],
            "Dask": [partial(by_dask, enter(ProcessPoolExecutor(2, FORK)))],
        }
        best = {}
        for peer, runs in ways.items():
            settings = {
                f"{chunks} {index}": partial(run, body, chunks)
                for index, run in enumerate(runs)
                for chunks in chunk_counts
            }
            name = fastest(settings, sample_s)
            assert np.array_equal(settings[name](), body(0, N, X))
            best[f"{peer}, {name.split()[0]} chunks"] = settings[name]
        yield best


@contextlib.contextmanager
def lent_pool() -> Iterator[joulepace.Pool]:
    """Yield a pool of two workers that a controller and an agent on loopback have lent."""
    address = f"tcp://127.0.0.1:{free_port()}"
    command = [sys.executable, "-m", "joulepace"]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        Path(folder, "c.toml").write_text(f'listen = "{address}"')
        agent = f"agent --controller {address} --root . --state-dir . --workers 2 --worker-user"
        for words in ("controller c.toml", f"{agent} {os.geteuid()}"):
            process = subprocess.Popen(
                command + words.split(), cwd=folder, stderr=subprocess.DEVNULL
            )
            stack.enter_context(process)
            stack.callback(process.terminate)
        yield stack.enter_context(joulepace.Pool.connect(address))


def empty_loop() -> None:
    """Compare the overhead of a call on one machine."""
    with (
        peers(empty, (2,), SAMPLE_S) as others,
        joulepace.Pool(2) as pool,
        ranks.job("bare") as bare,
        ranks.job("pooled") as pooled,
    ):
        loop = pool.loop(empty, schedule="static")
        samplers = samplers_of({"`Pool`": partial(loop, N, X), **others})
        samplers["`Pool.mpi`"] = partial(pooled, "empty", SAMPLE_S)
        samplers["bare mpi4py"] = partial(bare, "empty", SAMPLE_S)
        seconds = interleaved(samplers)
    show("Empty loop", seconds, "`Pool`")
    mpi = {name: seconds[name] for name in ("`Pool`", "`Pool.mpi`", "bare mpi4py")}
    show("Empty loop", mpi, "bare mpi4py")


def empty_loop_over_tcp() -> None:
    """Compare the overhead of a call on lent workers with that of bare pyzmq."""
    with (
        bare_zmq.round_trip(encrypted=False) as bare,
        bare_zmq.round_trip(encrypted=True) as encrypted,
        lent_pool() as pool,
    ):
        ours = partial(pool.loop(empty, schedule="static"), N, X)
        calls = {"`Pool.connect`": ours, "bare pyzmq": bare, "bare pyzmq with CURVE": encrypted}
        show("Empty loop over TCP", interleaved(samplers_of(calls)), "bare pyzmq")


def uneven_loop() -> None:
    """Compare how well each pool balances an uneven loop."""
    with (
        peers(uneven, (2, 4, 6, 8, 12, 16, 32), UNEVEN_SAMPLE_S / 2) as others,
        joulepace.Pool(2) as pool,
        ranks.job("bare") as bare,
    ):
        calls = {"`Pool`": partial(pool.loop(uneven), N, X), "serial": partial(uneven, 0, N, X)}
        samplers = samplers_of(calls | others, UNEVEN_SAMPLE_S)
        samplers["mpi4py, in halves"] = partial(bare, "uneven", UNEVEN_SAMPLE_S)
        samplers["a flawless split"] = flawless_split(pool, samplers["serial"])
        show("Uneven loop", interleaved(samplers), "`Pool`")


def uneven_loop_on_threads() -> None:
    """Time the uneven loop of plain Python on threads, which gain only without the GIL."""
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    with joulepace.Pool.threads(2) as threads, joulepace.Pool(2) as processes:
        calls = {
            "`Pool.threads`": partial(threads.loop(uneven), N, X),
            "`Pool`": partial(processes.loop(uneven), N, X),
            "serial": partial(uneven, 0, N, X),
        }
        samplers = samplers_of(calls, UNEVEN_SAMPLE_S)
        samplers["a flawless split"] = flawless_split(processes, samplers["serial"])
        show(
            f"Uneven loop, {'with' if has_gil else 'without'} the GIL",
            interleaved(samplers),
            "`Pool.threads`",
        )


def sine(start: int, stop: int, x: Any) -> Any:
    return np.sin(x[start:stop])


def never_slower() -> None:
    """Compare `auto` with a direct call of the body, over which it is allowed 5% and 5 µs."""
    print("\n| `auto` on sines of | Direct, µs | Loop, µs | Over the allowed | Most used |")
    print("|---" * 5 + "|")
    with joulepace.Pool(2) as pool:
        for n in (1, 100, 1000, 3000, 10_000, 30_000, 100_000, 1_000_000):
            x = np.linspace(0, 1, n)
            loop = pool.loop(sine)
            calls = {"direct": partial(sine, 0, n, x), "loop": partial(loop, n, x)}
            seconds = interleaved(samplers_of(calls)).values()
            direct, ours = (1e6 * statistics.median(samples) for samples in seconds)
            share = statistics.median(b / (1.05 * a + 5e-6) for a, b in zip(*seconds, strict=True))
            used = max(loop.stats.techniques, key=loop.stats.techniques.__getitem__)
            print(f"| {n:,} | {direct:,.1f} | {ours:,.1f} | {share:.2f} | `{used}` |")


def memory_mb(pids: set[int]) -> float:
    """Return the memory of some processes, in which a page that they share counts once."""
    lines = (
        line for pid in pids for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    )
    return sum(int(line.split()[1]) for line in lines if line.startswith("Pss:")) * 1024 / 1e6


def read_all(start: int, stop: int, x: Any, pids: set[int], folder: str) -> list[float]:
    """Measure the memory once every process has read all of `x`, and while all still hold it."""
    x.sum()
    for stage in ("read", "measured"):
        held_mb = memory_mb(pids) if stage == "measured" else 0.0
        Path(folder, f"{stage}-{start}").touch()
        while len(list(Path(folder).glob(f"{stage}-*"))) < len(pids):
            os.sched_yield()
    return [held_mb]


def large_argument() -> None:
    """Measure how much memory a large argument takes as the workers grow in number."""
    print("\n| Workers | Memory added by a call with a 100 MB argument, MB |\n|---|---|")
    x = np.ones(12_500_000)
    for workers in (2, 4, 8):
        with joulepace.Pool(workers) as pool, tempfile.TemporaryDirectory() as folder:
            pids = set(pool.loop(lambda *_: [os.getpid()], schedule="static")(workers))
            before_mb = memory_mb(pids)
            held_mb = pool.loop(read_all, schedule="static")(workers, x, pids, folder)
            print(f"| {workers} | {max(held_mb) - before_mb:.0f} |")


def crowded_and_large() -> None:
    """Time a pool with more workers than cores, and loops with millions of iterations."""
    with joulepace.Pool(2) as two, joulepace.Pool(8) as eight:
        pools = {"2 workers": two, "8 workers": eight}
        calls = {name: partial(pool.loop(uneven), N, X) for name, pool in pools.items()}
        show(
            "Uneven loop on 2 cores",
            interleaved(samplers_of(calls, UNEVEN_SAMPLE_S), 9),
            "2 workers",
        )
        loop = two.loop(sine, schedule="fac2")
        calls = {f"{n:,}": partial(loop, n, np.linspace(0, 1, n)) for n in (10**6, 10**7)}
        show("Sines under `fac2`", interleaved(samplers_of(calls, UNEVEN_SAMPLE_S), 9), "1,000,000")


PLANE = {
    "mass": 2000.0,
    "dt": 0.15,
    "steps": 200,
    "initial": {"kind": "gaussian", "momentum": [12.0, 0.0], "sigma": 0.25},
    "potential": {"kind": "sech2", "V0": 0.036, "alpha": 0.5, "xb": 6.0},
}


def qtm_step_s(pool: joulepace.Pool | None, case: Any, particles: int, steps: int) -> float:
    return joulepace.qtm.run(case, pool=pool, particles=particles, steps=steps).seconds / steps


def qtm() -> None:
    """Time whole QTM runs with fresh selectors, so that their exploration counts."""
    with joulepace.Pool.threads(2) as threads, joulepace.Pool(2) as processes:
        for title, *size in [("1,501", None, 1501, 2000), ("10,000 in 2-D", PLANE, 10_000, 60)]:
            pools = {"serial": None, "2 threads": threads, "2 processes": processes}
            samplers = {name: partial(qtm_step_s, pool, *size) for name, pool in pools.items()}
            samplers["a flawless split"] = flawless_split(processes, samplers["serial"])
            show(f"A QTM step, {title}", interleaved(samplers), "2 threads")


PARTS = (
    empty_loop,
    empty_loop_over_tcp,
    uneven_loop,
    uneven_loop_on_threads,
    never_slower,
    large_argument,
    crowded_and_large,
    qtm,
)

if __name__ == "__main__":
    wanted = sys.argv[1:]
    for part in PARTS:
        if not wanted or part.__name__ in wanted:
            part()
