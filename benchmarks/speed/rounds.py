"""Times contenders in interleaved rounds, so that all meet the same background load.

In each round, every contender is timed for one sample, which is a short series of calls.
"""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from random import Random

import joulepace

ROUNDS = 21
SAMPLE_S = 0.05
# This pause between samples lets the last contender's workers stop spinning.
PAUSE_S = 0.003

Rounds = dict[str, list[float]]


def seconds_per_call(call: Callable[[], object], sample_s: float = SAMPLE_S) -> float:
    """Return the mean time of a call in one sample, after a call that wakes the contender."""
    call()
    calls = 0
    started_s = time.perf_counter()
    while (spent_s := time.perf_counter() - started_s) < sample_s:
        call()
        calls += 1
    return spent_s / calls


def interleaved(
    samplers: Mapping[str, Callable[[], float]], rounds: int = ROUNDS, pause_s: float = PAUSE_S
) -> Rounds:
    """Return each sampler's seconds in each round, after one round to warm up."""
    rng = Random(0)
    seconds = {name: list[float]() for name in samplers}
    for _ in range(rounds + 1):
        for name in rng.sample(list(samplers), len(samplers)):
            time.sleep(pause_s)
            seconds[name].append(samplers[name]())
    return {name: samples[1:] for name, samples in seconds.items()}


def samplers_of(
    calls: Mapping[str, Callable[[], object]], sample_s: float = SAMPLE_S
) -> dict[str, Callable[[], float]]:
    """Return, for each call, a function that times one sample of it."""
    return {name: partial(seconds_per_call, call, sample_s) for name, call in calls.items()}


def fastest(calls: Mapping[str, Callable[[], object]], sample_s: float = SAMPLE_S) -> str:
    """Return the name of the call with the lowest median time in a few rounds."""
    seconds = interleaved(samplers_of(calls, sample_s), rounds=3)
    return min(seconds, key=lambda name: statistics.median(seconds[name]))


def flawless_split(
    pool: joulepace.Pool, serial_sampler: Callable[[], float]
) -> Callable[[], float]:
    """Return a sampler of the ideal time: both cores run serially at once, and their speeds add.

    `pool` has two processes. As tasks, the two runs are never repeated by a check.
    """
    executor = pool.executor()

    def sample() -> float:
        futures = [executor.submit(serial_sampler) for _ in range(2)]
        return 1 / sum(1 / future.result() for future in futures)

    return sample


def show(title: str, seconds: Rounds, base: str) -> None:
    """Print each contender's time, and its ratio to that of `base` in the same rounds."""
    print(
        f"\n| {title} | Median, µs | Quartiles | Over {base} | Quartiles |\n|---|---|---|---|---|"
    )
    for name, samples in seconds.items():
        low, middle, high = (1e6 * value for value in statistics.quantiles(samples))
        low_ratio, ratio, high_ratio = statistics.quantiles(
            [own / other for own, other in zip(samples, seconds[base], strict=True)]
        )
        times = f"{middle:,.1f} | {low:,.1f} to {high:,.1f}"
        print(
            f"| {name} | {times} | {ratio:.2f} | {low_ratio:.2f} to {high_ratio:.2f} |", flush=True
        )
