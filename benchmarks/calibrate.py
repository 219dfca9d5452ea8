"""Fits the Exynos 5422 power model to others' measurements, and tests the fit.

    python benchmarks/calibrate.py FOLDER

FOLDER holds `xu3_a15_powmon.csv` and `wall_power_loghin.csv`; docs/boards.md credits both. The
printed coefficients are the ones in the board files.
"""

import csv
import dataclasses
import sys
from pathlib import Path

import numpy as np

from joulepace import board_configs
from joulepace.hal.power_model import cluster_power_w
from joulepace.hal.spec import ClusterModel

A7, A15 = board_configs.load("odroid-xu3").cluster


def read(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def column(rows, name):
    return np.array([float(row[name]) for row in rows])


def with_model(cluster, coefficients):
    return dataclasses.replace(
        cluster, model=ClusterModel(*coefficients, cluster.model.voltages_mv)
    )


def fit(terms, measured_w):
    """Fit by least squares on the relative error, since power spans a factor of sixty."""
    return np.linalg.lstsq(terms / measured_w[:, None], np.ones(len(measured_w)), rcond=None)[0]


def left_out_error(terms, measured_w, groups):
    """Return the mean relative error when each group is predicted by a fit to all the others."""
    errors = np.empty(len(measured_w))
    for group in set(groups):
        out = groups == group
        errors[out] = terms[out] @ fit(terms[~out], measured_w[~out]) / measured_w[out] - 1
    return np.abs(errors).mean()


def calibrate_rails(rows):
    # The model is linear in its coefficients, so unit ones give its terms.
    units = [with_model(A15, unit) for unit in np.eye(3)]
    points = zip(column(rows, "a15_mhz") * 1000, column(rows, "a15_util_pct") / 100, strict=True)
    terms = np.array([[cluster_power_w(unit, *point) for unit in units] for point in points])
    measured_w, workloads = column(rows, "a15_w"), np.array([row["workload"] for row in rows])
    coefficients = fit(terms, measured_w)
    error = left_out_error(terms, measured_w, workloads)
    print("a15: active {:.3f}, clock {:.3f}, leakage {:.3f}".format(*coefficients))
    print(f"  mean error on left-out workloads: {error:.1%} ({len(set(workloads))} workloads)")

    # The A7s only ever idled at 1 GHz, which fixes one coefficient.
    idle_w = np.median(column(rows, "a7_w")[workloads == "idle"])
    clock = idle_w / cluster_power_w(with_model(A7, (0, 1, 0)), 1_000_000, 0)
    constant_w = {name: np.median(column(rows, f"{name}_w")) for name in ("mem", "gpu")}
    print(f"a7: clock {clock:.3f}")
    print("mem {mem:.3f} W, gpu {gpu:.3f} W".format(**constant_w))
    a7 = with_model(A7, (A7.model.active_w_per_v2_ghz, clock, 0))
    return a7, with_model(A15, coefficients), sum(constant_w.values())


def calibrate_base(rows, a7, a15, constant_w):
    """Return what the wall meter saw beyond the modelled rails, with both clusters at their top."""
    rows = [row for row in rows if row["system"] == "xu3" and row["core_set"] != "all"]
    busy = column(rows, "cores") / 4
    on_big = np.array([row["core_set"] == "big" for row in rows])
    rails_w = (
        cluster_power_w(a15, 2_000_000, busy * on_big)
        + cluster_power_w(a7, 1_400_000, busy * ~on_big)
        + constant_w
    )
    wall_w, apps = column(rows, "avg_wall_w"), np.array([row["app"] for row in rows])
    # The median, since a few programs draw far more than utilisation can explain.
    rest_w = wall_w - rails_w
    left_out_w = np.array([np.median(rest_w[apps != app]) for app in apps])
    error = np.abs((rails_w + left_out_w) / wall_w - 1).mean()
    print(f"base {np.median(rest_w):.2f} W")
    print(f"  mean error at the wall on left-out programs: {error:.1%} ({len(set(apps))} programs)")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    folder = Path(sys.argv[1])
    rails = calibrate_rails(read(folder / "xu3_a15_powmon.csv"))
    calibrate_base(read(folder / "wall_power_loghin.csv"), *rails)
