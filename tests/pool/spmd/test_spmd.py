"""`Pool.mpi(comm=...)` under Open MPI and MPICH, started by `mpiexec` and by Slurm."""

import contextlib
import json
import shlex
import sys
from pathlib import Path

import pytest

from support.processes import mpi_environment, mpiexec
from support.programs import write_program
from support.slurm import Slurm
from support.sysfs import RAILS_UW, Tree

pytestmark = pytest.mark.slow

# With `-m mpi4py`, a rank that fails ends the whole job.
PROGRAM = [sys.executable, "-m", "mpi4py", Path(__file__).parents[1] / "programs/spmd.py"]


@pytest.fixture
def slurm(launcher):
    with contextlib.closing(Slurm(launcher)) as slurm:
        slurm.wait_until_idle()
        yield slurm


@pytest.mark.parametrize(("library", "ranks"), [("Open MPI", 3), ("MPICH", 2)])
def test_a_program_mixes_loops_with_its_own_messages(library, ranks):
    done = mpiexec(ranks, *PROGRAM, library=library)
    assert (done.returncode, done.stdout, done.stderr) == (0, f"{ranks} ranks of {library}\n", "")


def test_it_runs_under_srun_and_sbatch(slurm, tmp_path):
    done = slurm.run("srun", "--mpi=pmix", "-n", 2, *PROGRAM, **mpi_environment("Open MPI"))
    assert (done.returncode, done.stdout) == (0, "2 ranks of Open MPI\n"), done.stderr
    qtm = [
        sys.executable,
        "-m",
        "joulepace",
        "qtm",
        "--mpi",
        "--steps=9",
        "--schedule=gss",
        "--json",
    ]
    steps = " && ".join(
        shlex.join(map(str, ["srun", "--mpi=pmi2", *words])) for words in (PROGRAM, qtm)
    )
    flags = ["--wait", "-n", 2, "--output=job.out", "--error=job.err", "--wrap", steps]
    done = slurm.run("sbatch", *flags, **mpi_environment("MPICH"))
    assert done.returncode == 0, (tmp_path / "job.err").read_text()
    first, rest = (tmp_path / "job.out").read_text().split("\n", 1)
    assert first == "2 ranks of MPICH"
    assert json.loads(rest)["loops"][0]["techniques"] == {"gss": 10}


ENERGY = """
import json, pathlib
from mpi4py import MPI
from joulepace.pool.energy import local_agent
comm = MPI.COMM_WORLD
local_agent.ROOT = pathlib.Path(sys.argv[1])
MPI.Get_processor_name = lambda: "first" if comm.rank < 2 else "second"
pool = joulepace.Pool.mpi(comm=comm if sys.argv[2] == "spmd" else None)
loop = pool.loop(lambda a, b: time.sleep(0.4 * (b - a)) or [0] * (b - a), schedule="static")
for _ in range(3):
    loop(3)
stats = loop.stats
watts = {node.name: node.energy_j / stats.seconds for node in stats.nodes}
pathlib.Path(sys.argv[1], f"{comm.rank}.json").write_text(json.dumps([stats.basis, watts]))
if sys.argv[2] == "spmd":
    MPI.Finalize()
"""


@pytest.mark.parametrize(("mode", "answers"), [("spmd", 3), ("rank 0", 1)])
def test_the_ranks_of_a_node_share_its_sensors(tmp_path, mode, answers):
    tree = Tree(tmp_path / "root")
    done = mpiexec(3, *write_program(tmp_path, ENERGY), tree.root, mode)
    assert (done.returncode, done.stderr) == (0, "")
    power_w = pytest.approx(sum(RAILS_UW.values()) / 1e6, rel=0.02)
    found = [json.loads(path.read_text()) for path in tree.root.glob("*.json")]
    assert found == [["measured", {"first": power_w, "second": power_w}]] * answers


def test_one_rank_needs_no_launcher_and_a_wrong_comm_is_refused(tmp_path):
    main = """
    import pytest
    from mpi4py import MPI
    for wrong in ("world", MPI.COMM_NULL):
        with pytest.raises(joulepace.InputError, match="intracommunicator"):
            joulepace.Pool.mpi(comm=wrong)
    with joulepace.Pool.mpi(comm=MPI.COMM_SELF, state=sys.argv[1]) as pool:
        print(pool.loop(np.arange)(3))
    """
    done = mpiexec(1, *write_program(tmp_path, main), tmp_path / "state.json")
    assert (done.returncode, done.stdout) == (0, "[0 1 2]\n"), done.stderr
