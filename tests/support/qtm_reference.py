"""The reference cases, and how far a result is from one. The benchmark uses this too."""

import json

import numpy as np

from support import DATA

REFERENCES = json.loads((DATA / "qtm.json").read_text())


def errors(reference, mean_x, width, transmission, x, density, phase):
    """Return the largest absolute error of each quantity that has a tolerance."""
    expected = reference["expected"]
    probes = [round((len(x) - 1) * share) for share in (0.2, 0.35, 0.5, 0.65, 0.8)]
    phase_error = np.exp(1j * (phase[probes] - expected["probe_phase"]))
    found = {
        "mean_x": mean_x - expected["mean_x"],
        "width": width - expected["width"],
        "probe_x": x[probes] - expected["probe_x"],
        "probe_density": density[probes] - expected["probe_density"],
        "probe_phase": np.angle(phase_error),
    }
    if "transmission" in expected:
        found["transmission"] = transmission - expected["transmission"]
    return {name: float(np.max(np.abs(error))) for name, error in found.items()}


def as_toml(case):
    """Return the text of a case file for the mapping `case`."""

    def lines(table):
        return [f"{key} = {json.dumps(v)}" for key, v in table.items() if not isinstance(v, dict)]

    tables = [[f"[{name}]", *lines(case[name])] for name in ("initial", "potential")]
    return "\n".join([*lines(case), *tables[0], *tables[1]]) + "\n"


def _plane_case(name, initial, potential=None):
    return {
        "name": name,
        "mass": 1.0,
        "dt": 0.0025,
        "steps": 800,
        "initial": {"x0": [0.3, -0.2], "momentum": [0.5, -1.0], "sigma": [1.0, 0.8], **initial},
        "potential": potential or {"kind": "free"},
    }


_TWO_GAUSSIANS = {"kind": "two_gaussians", "right_amplitude": 0.7}
PLANE_CASES = {
    case["name"]: case
    for case in (
        _plane_case("free_gaussian_2d", {"kind": "gaussian"}),
        _plane_case("harmonic_2d", {"kind": "gaussian"}, {"kind": "harmonic", "omega": [0.4, 0.7]}),
        _plane_case("two_gaussians_2d", {**_TWO_GAUSSIANS, "half_separation": [1.2, 0.0]}),
        # This packet is not separable in x and y, so the fits' mixed terms count.
        _plane_case("two_gaussians_oblique_2d", {**_TWO_GAUSSIANS, "half_separation": [0.9, 0.6]}),
    )
}
# The largest error of the density, over its peak.
PLANE_TOLERANCE = 1e-4


def exact_gaussian(x, t, mass, x0, momentum, sigma, omega):
    """Return the exact ψ of a 1-D Gaussian, free or in a harmonic well, while omega t < π."""
    cos, sin_per_omega = np.cos(omega * t), t * np.sinc(omega * t / np.pi)
    spreading = 1j / (2 * mass * sigma**2)
    z, z_rate = cos + spreading * sin_per_omega, spreading * cos - omega**2 * sin_per_omega
    centre = x0 * cos + momentum / mass * sin_per_omega
    p = momentum * cos - mass * omega**2 * x0 * sin_per_omega
    y = x - centre
    action = mass * z_rate * y**2 / (2 * z) + p * y + (p * centre - momentum * x0) / 2
    return (2 * np.pi * sigma**2) ** -0.25 / np.sqrt(z) * np.exp(1j * action)


def exact_plane(case, points, t):
    """Return the exact ψ for one of `PLANE_CASES`."""
    x0, momentum, sigma = (np.array(case["initial"][key]) for key in ("x0", "momentum", "sigma"))
    omega = np.array(case["potential"].get("omega", 0.0))
    d = np.array(case["initial"].get("half_separation", [0.0, 0.0]))
    b = case["initial"].get("right_amplitude", 0.0)

    def shifted(by):
        axes = exact_gaussian(points, t, case["mass"], x0 + by, momentum, sigma, omega)
        return np.exp(1j * momentum @ by) * axes.prod(axis=1)

    overlap = np.exp(-np.sum((d / sigma) ** 2) / 2)
    return (shifted(-d) + b * shifted(d)) / np.sqrt(1 + b**2 + 2 * b * overlap)


def plane_error(case, x, density, time):
    """Return the largest error of the density, as a share of its peak."""
    exact = np.abs(exact_plane(case, x, time)) ** 2
    return float(np.abs(density - exact).max() / exact.max())
