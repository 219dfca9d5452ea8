import math
import re
import subprocess
import sys

import numpy as np
import pytest

from support import REPOSITORY
from support.processes import WORKERS, mpiexec

pytestmark = pytest.mark.slow

GRAVITY = [sys.executable, REPOSITORY / "examples/gravity.py"]


def energies(output):
    return [float(each) for each in re.findall(r"energy (-?\d\S*)", output)]


def test_gravity_keeps_its_energy_alike_on_every_kind_of_pool(launcher):
    launcher.controller()
    launcher.agent("a", *WORKERS, 2)
    local = energies(subprocess.check_output(GRAVITY, text=True))
    assert local == pytest.approx([local[0]] * 3, rel=1e-4)
    assert energies(subprocess.check_output([*GRAVITY, launcher.address], text=True)) == local
    assert energies(mpiexec(2, *GRAVITY, "mpi").stdout) == local


def test_the_packet_slides_into_its_well(tmp_path):
    command = [sys.executable, REPOSITORY / "examples/double_well.py"]
    assert "at t = 150" in subprocess.check_output(command, text=True, cwd=tmp_path)
    centre = np.load(tmp_path / "well.npz")["trajectories"][:, 500]
    # Classically, the first force of 0.01125 moves it by 0.063 in this time.
    assert centre[[0, -1]] == pytest.approx([-2.5, -2.437], abs=0.01)


@pytest.mark.parametrize(
    ("name", "expected", "tolerance"),
    [
        # This is 100 erfc(x / sqrt(4 D t)), with x = 10 and D t = 100.
        ("heat_stencil", 100 * math.erfc(0.5), 0.1),
        ("monte_carlo", math.pi, 0.002),
        ("grid_search", 97, 1),
    ],
)
def test_the_short_examples_print_their_known_answers(name, expected, tolerance):
    command = [sys.executable, "-W", "error::RuntimeWarning", REPOSITORY / f"examples/{name}.py"]
    numbers = re.findall(r"\d+\.\d+", subprocess.check_output(command, text=True))
    assert float(numbers[-1]) == pytest.approx(expected, abs=tolerance)


def test_the_springs_swing_back_to_their_amplitude_on_all_ranks():
    done = mpiexec(3, sys.executable, "-m", "mpi4py", REPOSITORY / "examples/spmd_springs.py")
    assert (done.stdout, done.stderr) == ("after half a period, the amplitude is 1.0000\n", "")
