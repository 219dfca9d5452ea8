"""This benchmark times `Pool.threads` beside Numba's `prange` and OpenMP, on two threads.

Our C bodies are compared with OpenMP, and our Numba bodies with `prange`, so that both sides of a
ratio come from one compiler. `prange` gets the better of its OpenMP and TBB layers.
"""

import contextlib
import multiprocessing
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from pathlib import Path

import native_loops
import numpy as np
from native_loops import CASES, TINY, arguments, bound, c_function, numba_body
from rounds import SAMPLE_S, Rounds, flawless_split, interleaved, samplers_of, show

import joulepace

# These are the values of `omp_sched_t`.
OPENMP_KINDS = {"static": 1, "dynamic": 2, "guided": 3}
# OpenMP's and TBB's threads spin for longer than ours after a loop.
PAUSE_S = 0.02
Sampler = Callable[..., float]


def best_of(samplers: Mapping[str, Sampler]) -> tuple[str, Sampler]:
    """Return the fastest of some samplers, by one heat among all and a final among a few."""
    names = list(samplers)
    for kept, rounds, sample_s in ((4, 2, 0.01), (1, 7, 0.02)):
        heat = {name: partial(samplers[name], sample_s) for name in names}
        seconds = interleaved(heat, rounds, PAUSE_S / 2)
        names = sorted(names, key=lambda name: statistics.median(seconds[name]))[:kept]
    return names[0], partial(samplers[names[0]], SAMPLE_S)


def chunk_sizes(name: str) -> list[int]:
    """Return 0, for the default, and sizes that make from 4 to 4,096 chunks."""
    return [0, *sorted({max(CASES[name].n // 4**power, 1) for power in range(1, 7)})]


def best_openmp(library: str, name: str) -> tuple[str, Sampler]:
    function = c_function(library, name, "openmp")
    return best_of(
        {
            f"{kind}, {chunk}".removesuffix(", 0"): partial(
                native_loops.seconds_per_call, bound(function, name, code, chunk)
            )
            for kind, code in OPENMP_KINDS.items()
            for chunk in chunk_sizes(name)
        }
    )


def best_prange(
    layers: Mapping[str, Executor], name: str, chunks: list[int]
) -> tuple[str, Sampler]:
    def sample(layer: str, chunk: int, sample_s: float) -> float:
        return layers[layer].submit(native_loops.sample_prange, name, chunk, sample_s).result()

    return best_of(
        {f"{layer}, {chunk}": partial(sample, layer, chunk) for layer in layers for chunk in chunks}
    )


def our_calls(
    pool: joulepace.Pool, library: str, name: str, schedule: str
) -> dict[str, Callable[[], object]]:
    """Return a call of the C body and of the Numba body, once both have given the serial result."""
    n, *_, out = args = arguments(name)
    bodies = {"C": c_function(library, name, "body"), "Numba": numba_body(CASES[name].iteration)}
    bound(bodies["C"], name, 0, n)()
    expected = out.copy()
    calls = {}
    for kind, body in bodies.items():
        out[:] = 0
        pool.loop(body, schedule="static")(n, *args)
        assert np.allclose(out, expected)
        calls[kind] = partial(pool.loop(body, schedule=schedule), n, *args)
    return calls


def ratio(seconds: Rounds, over: str, under: str) -> float:
    return statistics.median(a / b for a, b in zip(seconds[over], seconds[under], strict=True))


def tiny_loop(pool: joulepace.Pool, library: str, layers: Mapping[str, Executor]) -> None:
    """Compare the cost of a call."""
    samplers = {
        "OpenMP": best_openmp(library, TINY)[1],
        "`prange`": best_prange(layers, TINY, [0])[1],
    }
    for schedule in ("static", "auto"):
        calls = our_calls(pool, library, TINY, schedule)
        samplers |= samplers_of(
            {f"{kind} body, `{schedule}`": call for kind, call in calls.items()}
        )
    show("Tiny loop", interleaved(samplers, pause_s=PAUSE_S), "`prange`")


def loops(pool: joulepace.Pool, library: str, layers: Mapping[str, Executor]) -> None:
    """Compare `auto`, from its first call on, with each peer's best setting for each loop."""
    print(
        "\n| Loop | `auto`, µs | Share of a flawless split | Time over OpenMP's best "
        "| Speed over default `prange` | Speed over its best chunk |\n" + "|---" * 6 + "|"
    )
    rows = {}
    with joulepace.Pool(2) as processes:
        for name in list(CASES)[1:]:
            schedule, openmp = best_openmp(library, name)
            samplers = samplers_of(our_calls(pool, library, name, "auto")) | {
                "OpenMP": openmp,
                "default": best_prange(layers, name, [0])[1],
                "tuned": best_prange(layers, name, chunk_sizes(name))[1],
                "flawless": flawless_split(
                    processes, partial(native_loops.sample_serial, library, name, SAMPLE_S)
                ),
            }
            seconds = interleaved(samplers, pause_s=PAUSE_S)
            pairs = ("flawless", "C"), ("C", "OpenMP"), ("default", "Numba"), ("tuned", "Numba")
            share, *others = rows[name] = [ratio(seconds, *pair) for pair in pairs]
            print(
                f"| {name} | {1e6 * statistics.median(seconds['C']):,.0f} | {share:.0%} "
                "| {:.2f} (`{}`) | {:.2f} | {:.2f} |".format(others[0], schedule, *others[1:]),
                flush=True,
            )
    uneven = [row for name, row in rows.items() if not CASES[name].is_even]
    for title, chosen in (("all", rows.values()), ("the uneven", uneven)):
        means = map(statistics.geometric_mean, zip(*chosen, strict=True))
        print(
            "| Geometric mean of {} | | {:.0%} | {:.2f} | {:.2f} | {:.2f} |".format(title, *means)
        )


def main() -> None:
    with contextlib.ExitStack() as stack:
        library = str(Path(stack.enter_context(tempfile.TemporaryDirectory()), "loops.so"))
        source = Path(__file__).with_name("native_loops.c")
        flags = ["-O3", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run(["gcc", *flags, source, "-o", library, "-lm"], check=True)
        spawn = multiprocessing.get_context("spawn")
        layers = {
            layer: stack.enter_context(
                ProcessPoolExecutor(1, spawn, native_loops.use_layer, (layer,))
            )
            for layer in ("omp", "tbb")
        }
        pool = stack.enter_context(joulepace.Pool.threads(2))
        tiny_loop(pool, library, layers)
        loops(pool, library, layers)


if __name__ == "__main__":
    main()
