"""`Pool` beside its peers, on two workers. Name some parts to run only those."""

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
from rounds import TURN_S, fastest, interleaved, show, turns_of

import joulepace
from joulepace.sim.testbed.processes import free_port

Call = Callable[[], object]
FORK = multiprocessing.get_context("fork")
UNEVEN_TURN_S = 0.15


def by_multiprocessing(pool: Any, body: Any, chunks: int) -> object:
    return np.concatenate(pool.starmap(body, [(*each, X) for each in ranges(chunks)], 1)[::-1])


def by_joblib(parallel: Any, body: Any, chunks: int) -> object:
    return np.concatenate(parallel((body, (*each, X), {}) for each in ranges(chunks))[::-1])


def by_dask(executor: Any, body: Any, chunks: int) -> object:
    """Its lightest scheduler with processes, on a ready graph and workers that stay."""
    from dask.multiprocessing import get

    graph = {f"c{start}": (body, start, stop, X) for start, stop in ranges(chunks)}
    rows = get(graph, list(graph), pool=executor, chunksize=1, optimize_graph=False)
    return np.concatenate(rows[::-1])


@contextlib.contextmanager
def peers(body: Any, chunk_counts: tuple[int, ...], turn_s: float) -> Iterator[dict[str, Call]]:
    """Each at the best of its settings."""
    import joblib

    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        parallels = [
            enter(joblib.Parallel(2, backend=backend, batch_size=1, pre_dispatch="all"))
            for backend in ("multiprocessing", "loky")
        ]
        ways = {
            "multiprocessing": [partial(by_multiprocessing, enter(FORK.Pool(2)))],
            "joblib": [partial(by_joblib, each) for each in parallels],
            "Dask": [partial(by_dask, enter(ProcessPoolExecutor(2, FORK)))],
        }
        best = {}
        for peer, runs in ways.items():
            settings = {
                f"{chunks} {at}": partial(run, body, chunks)
                for at, run in enumerate(runs)
                for chunks in chunk_counts
            }
            name = fastest(settings, turn_s)
            assert np.array_equal(settings[name](), body(0, N, X))
            best[f"{peer}, {name.split()[0]} chunks"] = settings[name]
        yield best


@contextlib.contextmanager
def lent_pool() -> Iterator[joulepace.Pool]:
    address, command = f"tcp://127.0.0.1:{free_port()}", [sys.executable, "-m", "joulepace"]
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


def flawless(pool: joulepace.Pool, turn: Callable[[], float]) -> Callable[[], float]:
    """The best that the cores allow: each runs the serial turn at once, and their speeds add up."""
    loop = pool.loop(lambda *_: [turn()], schedule="static")
    return lambda: 1 / sum(1 / seconds for seconds in loop(2))


def empty_loop() -> None:
    with (
        peers(empty, (2,), TURN_S) as others,
        joulepace.Pool(2) as pool,
        ranks.job("bare") as bare,
        ranks.job("pooled") as pooled,
    ):
        loop = pool.loop(empty, schedule="static")
        turns = turns_of({"`Pool`": partial(loop, N, X), **others})
        turns["`Pool.mpi`"] = partial(pooled, "empty", TURN_S)
        turns["bare mpi4py"] = partial(bare, "empty", TURN_S)
        seconds = interleaved(turns)
    show("Empty loop", seconds, "`Pool`")
    mpi = {name: seconds[name] for name in ("`Pool`", "`Pool.mpi`", "bare mpi4py")}
    show("Empty loop", mpi, "bare mpi4py")


def empty_loop_over_tcp() -> None:
    with (
        bare_zmq.round_trip(encrypted=False) as bare,
        bare_zmq.round_trip(encrypted=True) as encrypted,
        lent_pool() as pool,
    ):
        ours = partial(pool.loop(empty, schedule="static"), N, X)
        calls = {"`Pool.connect`": ours, "bare pyzmq": bare, "bare pyzmq with CURVE": encrypted}
        show("Empty loop over TCP", interleaved(turns_of(calls)), "bare pyzmq")


def uneven_loop() -> None:
    with (
        peers(uneven, (2, 4, 6, 8, 12, 16, 32), UNEVEN_TURN_S / 2) as others,
        joulepace.Pool(2) as pool,
        ranks.job("bare") as bare,
    ):
        calls = {"`Pool`": partial(pool.loop(uneven), N, X), "serial": partial(uneven, 0, N, X)}
        turns = turns_of(calls | others, UNEVEN_TURN_S)
        turns["mpi4py, in halves"] = partial(bare, "uneven", UNEVEN_TURN_S)
        turns["a flawless split"] = flawless(pool, turns["serial"])
        show("Uneven loop", interleaved(turns), "`Pool`")


def sine(start: int, stop: int, x: Any) -> Any:
    return np.sin(x[start:stop])


def never_slower() -> None:
    """A loop is allowed 5% and 5 µs more than the direct call of the same round."""
    print("\n| `auto` on sines of | Direct, µs | Loop, µs | Over the allowed | Most used |")
    print("|---" * 5 + "|")
    with joulepace.Pool(2) as pool:
        for n in (1, 100, 1000, 3000, 10_000, 30_000, 100_000, 1_000_000):
            x, loop = np.linspace(0, 1, n), pool.loop(sine)
            calls = {"direct": partial(sine, 0, n, x), "loop": partial(loop, n, x)}
            seconds = interleaved(turns_of(calls)).values()
            direct, ours = (1e6 * statistics.median(each) for each in seconds)
            share = statistics.median(b / (1.05 * a + 5e-6) for a, b in zip(*seconds, strict=True))
            used = max(loop.stats.techniques, key=loop.stats.techniques.__getitem__)
            print(f"| {n:,} | {direct:,.1f} | {ours:,.1f} | {share:.2f} | `{used}` |")


def memory_mb(pids: set[int]) -> float:
    """Each page once, however many share it."""
    lines = (
        line for pid in pids for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    )
    return sum(int(line.split()[1]) for line in lines if line.startswith("Pss:")) * 1024 / 1e6


def read_all(start: int, stop: int, x: Any, pids: set[int], folder: str) -> list[float]:
    """It measures once every process has read all of `x`, and while all of them still hold it."""
    x.sum()
    for stage in ("read", "measured"):
        held_mb = memory_mb(pids) if stage == "measured" else 0.0
        Path(folder, f"{stage}-{start}").touch()
        while len(list(Path(folder).glob(f"{stage}-*"))) < len(pids):
            os.sched_yield()
    return [held_mb]


def large_argument() -> None:
    print("\n| Workers | Memory added by a call with a 100 MB argument, MB |\n|---|---|")
    x = np.ones(12_500_000)
    for workers in (2, 4, 8):
        with joulepace.Pool(workers) as pool, tempfile.TemporaryDirectory() as folder:
            pids = set(pool.loop(lambda *_: [os.getpid()], schedule="static")(workers))
            before_mb = memory_mb(pids)
            held_mb = pool.loop(read_all, schedule="static")(workers, x, pids, folder)
            print(f"| {workers} | {max(held_mb) - before_mb:.0f} |")


def crowded_and_large() -> None:
    with joulepace.Pool(2) as two, joulepace.Pool(8) as eight:
        pools = {"2 workers": two, "8 workers": eight}
        calls = {name: partial(pool.loop(uneven), N, X) for name, pool in pools.items()}
        show("Uneven loop on 2 cores", interleaved(turns_of(calls, UNEVEN_TURN_S), 9), "2 workers")
        loop = two.loop(sine, schedule="fac2")
        calls = {f"{n:,}": partial(loop, n, np.linspace(0, 1, n)) for n in (10**6, 10**7)}
        show("Sines under `fac2`", interleaved(turns_of(calls, UNEVEN_TURN_S), 9), "1,000,000")


PLANE = {
    "mass": 2000.0,
    "dt": 0.15,
    "steps": 200,
    "initial": {"kind": "gaussian", "momentum": [12.0, 0.0], "sigma": 0.25},
    "potential": {"kind": "sech2", "V0": 0.036, "alpha": 0.5, "xb": 6.0},
}


def qtm() -> None:
    """Whole runs with fresh learners, so exploration counts."""

    def step_s(pool: joulepace.Pool, case: Any, particles: int, steps: int) -> float:
        return joulepace.qtm.run(case, pool=pool, particles=particles, steps=steps).seconds / steps

    with joulepace.Pool(1) as serial, joulepace.Pool(2) as two:
        for title, *size in [("1,501", None, 1501, 2000), ("10,000 in 2-D", PLANE, 10_000, 60)]:
            pools = {"serial": serial, "2 workers": two}
            turns = {name: partial(step_s, pool, *size) for name, pool in pools.items()}
            turns["a flawless split"] = flawless(two, turns["serial"])
            show(f"A QTM step, {title}", interleaved(turns, 9), "2 workers")


PARTS = (
    *(empty_loop, empty_loop_over_tcp, uneven_loop, never_slower),
    *(large_argument, crowded_and_large, qtm),
)

if __name__ == "__main__":
    for part in PARTS:
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
