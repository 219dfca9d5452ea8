"""One script, which uses every feature of a pool, on each kind of pool."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.processes import WORKERS, mpiexec

pytestmark = pytest.mark.slow

SCRIPT = [sys.executable, Path(__file__).parent / "programs/every_feature.py"]


def check(done):
    assert (done.returncode, done.stdout) == (0, "all is well\n"), done.stderr


def run(opener):
    return subprocess.run([*SCRIPT, opener], capture_output=True, text=True, timeout=150)


@pytest.mark.parametrize("arguments", ["1", "2", "3, isolate=True"])
def test_on_this_machine(arguments):
    check(run(f"functools.partial(joulepace.Pool, {arguments})"))


def test_on_agents(launcher):
    launcher.controller()
    for name in "ab":
        launcher.agent(name, *WORKERS, 1)
        launcher.node(name)
    check(run(f"functools.partial(joulepace.Pool.connect, {launcher.address!r})"))


def test_under_mpi():
    check(mpiexec(3, *SCRIPT, "joulepace.Pool.mpi"))
