"""Runs `joulepace qtm` on every reference case at 501, 1001 and 1501 particles.

Prints each run's worst error as a share of its tolerance, and fails if any is above 1.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support.qtm_reference import REFERENCES, as_toml, errors


def worst_share(reference, particles, folder):
    case, out = folder / "case.toml", folder / "final.npz"
    case.write_text(as_toml(reference["case"]))
    command = [sys.executable, "-P", "-m", "joulepace", "qtm", case, "--json", "--out", out]
    shown = json.loads(subprocess.check_output([*command, "--particles", str(particles)]))
    with np.load(out) as saved:
        found = errors(
            reference,
            *(shown[name] for name in ("mean_x", "width", "transmission")),
            *(saved[name] for name in ("x", "density", "phase")),
        )
    return max((error / reference["tolerance"][name], name) for name, error in found.items())


def main():
    shares = []
    with tempfile.TemporaryDirectory() as folder:
        for reference in REFERENCES:
            for particles in (501, 1001, 1501):
                share, name = worst_share(reference, particles, Path(folder))
                print(
                    f"{reference['case']['name']:26} {particles:5} {share:.2f} ({name})", flush=True
                )
                shares.append(share)
    print(f"{sum(share <= 1 for share in shares)} of {len(shares)} runs are within tolerance")
    return 0 if all(share <= 1 for share in shares) else 1


if __name__ == "__main__":
    sys.exit(main())
