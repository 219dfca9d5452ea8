"""This benchmark checks QTM's verdict on itself, over random barriers from thin to broad.

Each run is compared with a plain split-operator solution on a large, fine and fixed grid, which
shares no code with the solver that QTM sizes for itself. Seeds below 100 were used for tuning.
"""

import argparse
import logging
import math
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from scipy import fft

import joulepace

MASS = 2000.0
# A transmission counts as accurate up to this error.
TOLERANCE = 0.005
GRID = np.linspace(-20, 28, 6144, endpoint=False)
TIME_STEP = 0.05


class Outcome(NamedTuple):
    seed: int
    kind: str
    width: float
    true_error: float
    accuracy: Any
    has_crossed: bool
    # This is the time of the check, over that of the stepping.
    cost: float


def split_operator(sigma: float, momentum: float, potential: Any, end: float, edge: float) -> float:
    """Return the probability beyond `edge` at the time `end`."""
    steps = math.ceil(end / TIME_STEP)
    spacing = GRID[1] - GRID[0]
    wavenumbers = 2 * np.pi * fft.fftfreq(len(GRID), spacing)
    half_drift = np.exp(-0.25j * end / steps * wavenumbers**2 / MASS)
    drift, kick = half_drift**2, np.exp(-1j * end / steps * potential(GRID))
    spectrum = fft.fft(np.exp(-(GRID**2) / (4 * sigma**2) + 1j * momentum * GRID)) * half_drift
    for _ in range(steps):
        spectrum = fft.fft(fft.ifft(spectrum) * kick) * drift
    density = abs(fft.ifft(spectrum / half_drift)) ** 2
    return 1 - float(np.interp(edge, GRID + spacing / 2, np.cumsum(density) / density.sum()))


def try_barrier(seed: int) -> Outcome:
    """Run one random barrier, until the packet's centre would be near it or well past it."""
    logging.disable()
    rng = np.random.default_rng(seed)
    sigma, momentum = rng.uniform(0.22, 0.4), rng.uniform(7, 16)
    width = math.exp(rng.uniform(math.log(0.04), math.log(2.5)))
    height = rng.uniform(0.3, 1.5) * momentum**2 / (2 * MASS)
    centre = rng.uniform(1.8, 2.5) + 2 * width
    steps = round(rng.uniform(0.8, 1.8) * centre * MASS / momentum / 0.15)
    kind = "sech2" if seed % 2 else "gaussian"

    def potential(x: Any) -> Any:
        u = (x - centre) / width
        return height * (np.cosh(u.clip(-300, 300)) ** -2 if kind == "sech2" else np.exp(-u * u))

    initial = {"kind": "gaussian", "sigma": sigma, "momentum": momentum}
    case = {"mass": MASS, "dt": 0.15, "steps": steps, "initial": initial}
    case["potential"] = {"kind": "sech2", "V0": height, "alpha": 1 / width, "xb": centre}
    started_s = time.perf_counter()
    try:
        result = joulepace.qtm.run(case, potential=None if kind == "sech2" else potential)
    except joulepace.JoulepaceError as error:
        result = error.result
    cost = (time.perf_counter() - started_s) / result.seconds - 1
    error = abs(
        result.transmission - split_operator(sigma, momentum, potential, result.time, centre)
    )
    return Outcome(seed, kind, width, error, result.accuracy, result.steps < steps, cost)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--barriers", type=int, default=80)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.barriers)
    with ProcessPoolExecutor() as executor:
        outcomes = sorted(executor.map(try_barrier, seeds), key=lambda outcome: outcome.width)
    print("| Seed | Shape | Width | Error of the transmission | Estimate | Trusted | Crossed |")
    print("|---" * 7 + "|")
    for seed, kind, width, error, accuracy, has_crossed, _ in outcomes:
        estimate = "unknown" if accuracy.error is None else f"{accuracy.error:.5f}"
        print(
            f"| {seed} | {kind} | {width:.2f} | {error:.5f} | {estimate} "
            f"| {accuracy.trusted} | {has_crossed} |"
        )
    finished = [outcome for outcome in outcomes if not outcome.has_crossed]
    for title, runs in (("All runs", outcomes), ("Runs that reached their end", finished)):
        accurate = [run.accuracy.trusted for run in runs if run.true_error <= TOLERANCE]
        wrong = [run.accuracy.trusted for run in runs if run.true_error > TOLERANCE]
        print(
            f"\n{title}: {sum(wrong)} of {len(wrong)} wrong ones are trusted, and "
            f"{accurate.count(False)} of {len(accurate)} accurate ones are flagged."
        )
    for is_trusted, title in ((True, "trusted"), (False, "flagged")):
        costs = [run.cost for run in finished if run.accuracy.trusted == is_trusted]
        print(f"The check adds {statistics.median(costs):.0%} to a median {title} run.")


if __name__ == "__main__":
    main()
