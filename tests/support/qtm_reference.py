"""The reference cases, and how far a result is from one. The benchmark uses this too."""

import json

import numpy as np

from support import DATA

REFERENCES = json.loads((DATA / "qtm.json").read_text())


def errors(reference, mean_x, width, transmission, x, density, phase):
    """The largest absolute error of each quantity that has a tolerance."""
    expected = reference["expected"]
    probes = [round((len(x) - 1) * share) for share in (0.2, 0.35, 0.5, 0.65, 0.8)]
    turned = np.exp(1j * (phase[probes] - expected["probe_phase"]))
    found = {
        "mean_x": mean_x - expected["mean_x"],
        "width": width - expected["width"],
        "probe_x": x[probes] - expected["probe_x"],
        "probe_density": density[probes] - expected["probe_density"],
        "probe_phase": np.angle(turned),
    }
    if "transmission" in expected:
        found["transmission"] = transmission - expected["transmission"]
    return {name: float(np.max(np.abs(error))) for name, error in found.items()}


def as_toml(case):
    def lines(table):
        return [f"{key} = {json.dumps(v)}" for key, v in table.items() if not isinstance(v, dict)]

    tables = [[f"[{name}]", *lines(case[name])] for name in ("initial", "potential")]
    return "\n".join([*lines(case), *tables[0], *tables[1]]) + "\n"
