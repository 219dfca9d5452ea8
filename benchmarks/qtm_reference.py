"""Runs `joulepace qtm` on every case with a known solution.

    python benchmarks/qtm_reference.py [plain] [adaptive] [2d]

Prints each run's worst error as a share of its tolerance, and fails if any is above 1. An adaptive
run also shows how uneven its loops are at the last step.
"""

import json
import subprocess
import sys
import tempfile
import timeit
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from joulepace.qtm import adaptive, space_1d

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support.qtm_reference import (
    PLANE_CASES,
    PLANE_TOLERANCE,
    REFERENCES,
    as_toml,
    errors,
    plane_error,
)

BLOCKS = 8


def run(case, particles):
    """Run the command, and return its JSON and its saved arrays in one mapping."""
    with tempfile.TemporaryDirectory() as folder:
        path, out = Path(folder, "case.toml"), Path(folder, "final.npz")
        path.write_text(as_toml(case))
        command = [sys.executable, "-P", "-m", "joulepace", "qtm", path, "--json", "--out", out]
        shown = json.loads(subprocess.check_output([*command, "--particles", str(particles)]))
        with np.load(out) as saved:
            return {**saved, **shown}


def worst(reference, final):
    """Return the largest error as a share of its tolerance, and the name of that quantity."""
    names = ("mean_x", "width", "transmission", "x", "density", "phase")
    found = errors(reference, *(final[name] for name in names))
    return max((error / reference["tolerance"][name], name) for name, error in found.items())


def imbalance(count, *calls):
    """Time equal blocks through all the (body, *args), and return the slowest over the mean."""
    blocks = list(pairwise(np.linspace(0, count, BLOCKS + 1).astype(int).tolist()))

    def seconds(block, body, *args):
        return timeit.timeit(partial(body, *block, *args), number=3)

    # Blocks take turns and the best time counts, so that other load does not favour one.
    rounds = [[[seconds(block, *call) for call in calls] for block in blocks] for _ in range(100)]
    times = np.min(rounds, axis=0).sum(axis=1)
    return times.max() / times.mean()


def unevenness(final, mass):
    """Describe how uneven the adaptive and the plain loops are at the final state."""
    x, v = final["x"], final["velocity"]
    c = np.log(final["density"]) / 2
    count = len(x)
    half_width = space_1d.half_width_for(count)
    xc, xv = np.array([x, c]), np.array([x, v])
    rows, share = adaptive.quantum_potential(0, count, xc, half_width, mass)
    xq = np.array([x, rows[:, 0]])
    adaptive_imbalance, plain_imbalance = (
        imbalance(
            count,
            (bodies.quantum_potential, xc, half_width, mass),
            (bodies.quantum_force, xq, half_width, *extra),
            (bodies.divergence, xv, half_width, *extra),
        )
        for bodies, extra in ((adaptive, [share]), (space_1d, []))
    )
    return (
        f"{np.count_nonzero(share > 0) / len(share):.0%} refined, "
        f"imbalance {adaptive_imbalance:.2f} (plain {plain_imbalance:.2f})"
    )


def plain_rows():
    """Yield (name, final state, share of tolerance, note) for each plain 1-D run."""
    for reference in REFERENCES:
        for particles in (501, 1001, 1501):
            final = run(reference["case"], particles)
            yield reference["case"]["name"], final, *worst(reference, final)


def adaptive_rows():
    """Yield such a row for each adaptive run."""
    for reference in REFERENCES:
        case = {**reference["case"], "adaptive": True}
        for particles in (501, 1501):
            final = run(case, particles)
            share, name = worst(reference, final)
            note = f"{name}; adaptive, {unevenness(final, case['mass'])}"
            yield case["name"], final, share, note


def plane_rows():
    """Yield such a row for each 2-D run."""
    larger = [("free_gaussian_2d", 10_000), ("two_gaussians_2d", 10_000)]
    for name, particles in [(name, 4000) for name in PLANE_CASES] + larger:
        final = run(PLANE_CASES[name], particles)
        error = plane_error(PLANE_CASES[name], final["x"], final["density"], final["time"])
        serial = 1 - sum(loop["seconds"] for loop in final["loops"]) / final["seconds"]
        note = f"density, {error:.1e} of its peak; {serial:.1%} of the time outside the loops"
        yield name, final, error / PLANE_TOLERANCE, note


GROUPS = {"plain": plain_rows, "adaptive": adaptive_rows, "2d": plane_rows}


def main():
    chosen = sys.argv[1:] or GROUPS
    if not set(chosen) <= set(GROUPS):
        return __doc__
    shares = []
    for group in chosen:
        for name, final, share, note in GROUPS[group]():
            size = f"{final['particles']:5} {final['seconds']:5.1f} s"
            print(f"{name:26} {size}  {share:.2f} ({note})", flush=True)
            shares.append(share)
    passed = [share for share in shares if share <= 1]
    print(f"{len(passed)} of {len(shares)} runs are within tolerance")
    return 0 if len(passed) == len(shares) else 1


if __name__ == "__main__":
    sys.exit(main())
