"""Real joulepace processes, started as a user would and always cleaned up."""

import contextlib
import functools
import inspect
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import pytest

from joulepace.common.errors import JoulepaceError
from joulepace.sim.testbed.processes import find_program, free_port
from joulepace.wire.client import ask_status
from joulepace.wire.timeouts import Timeouts

JOULEPACE = [sys.executable, "-P", "-m", "joulepace"]
# The flags that make an agent offer workers. The number of workers follows them.
WORKERS = ["--worker-user", os.geteuid(), "--workers"]
# For tests that wait for a lease to lapse. The silence of ten heartbeats suits a busy machine.
SHORT_TIMEOUTS = Timeouts(heartbeat_s=0.2, silence_s=2.0)
# With these, a library may run as root and with more ranks than cores, and uses no network.
_MPI_VARIABLES = {
    "Open MPI": {
        "MPI4PY_LIBMPI": "libmpi.so.40",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "OMPI_MCA_btl": "self,vader",
        "OMPI_MCA_pml": "ob1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    },
    "MPICH": {"MPI4PY_MPIABI": "mpich", "UCX_TLS": "self,sm"},
}


def describe(function):
    """Return where a function is defined and its source, for the message of a failure."""
    try:
        lines, number = inspect.getsourcelines(function)
    except (OSError, TypeError):
        return repr(function)
    source = " ".join("".join(lines).split())
    return f"{Path(inspect.getfile(function)).name}:{number}: {source[:300]}"


def eventually(check, timeout_s=60, what=None):
    """Call `check` until it returns a true value, and return that value.

    A failure says what was waited for: `what`, or else the source of `check`.
    """
    deadline_s = time.monotonic() + timeout_s
    while not (value := check()):
        assert time.monotonic() < deadline_s, (
            f"still {value!r} after {timeout_s} s of waiting for {what or describe(check)}"
        )
        time.sleep(0.03)
    return value


def program_or_skip(name, package=None):
    """Return the path of a program, or skip the test and name the package that has it."""
    try:
        return find_program(name, package or name)
    except JoulepaceError as error:
        pytest.skip(str(error))


def run(*words, status=0, cwd=None, env=None):
    """Run a joulepace command to its end, and check its exit status."""
    done = subprocess.run(
        [*JOULEPACE, *map(str, words)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=env,
        timeout=170,
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def run_json(*words, **options):
    return json.loads(run(*words, "--json", **options).stdout)


@functools.cache
def _mpich_alias():
    """Return a folder with Debian's MPICH under the name that mpi4py's wheel looks for."""
    folder = tempfile.TemporaryDirectory()
    library = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH") or "", "libmpich.so.12")
    Path(folder.name, "libmpi.so.12").symlink_to(library)
    return folder


def mpi_environment(library):
    """Return the variables with which a program uses "Open MPI" or "MPICH"."""
    alias = {"LD_LIBRARY_PATH": _mpich_alias().name} if library == "MPICH" else {}
    return _MPI_VARIABLES[library] | alias


def mpiexec(ranks, *command, library="Open MPI"):
    """Run a command under MPI."""
    name = ("mpiexec.mpich", "mpich") if library == "MPICH" else ("mpiexec.openmpi", "openmpi-bin")
    return subprocess.run(
        list(map(str, [program_or_skip(*name), "-n", ranks, *command])),
        capture_output=True,
        text=True,
        env={**os.environ, **mpi_environment(library), "MPIEXEC_TIMEOUT": "120"},
    )


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def is_listening(address):
    """Look the port up in the kernel's table, since the listener would notice a connection."""
    port = int(address.rpartition(":")[2])
    return f":{port:04X} 00000000:0000 0A" in Path("/proc/net/tcp").read_text()


def children_of(pid):
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            parent = int((folder / "stat").read_text().rpartition(")")[2].split()[1])
        except OSError:
            continue
        if parent == pid:
            found.append(int(folder.name))
    return found


def command_lines(pids):
    """Return the command line of each process that still exists. That of a zombie is empty."""
    found = {}
    for pid in pids:
        with contextlib.suppress(OSError):
            found[pid] = Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " ").strip()
    return found


class Launcher:
    """Starts a controller, agents and other programs in one folder, and kills them at the end."""

    def __init__(self, folder):
        self.folder = folder
        self.address = f"tcp://127.0.0.1:{free_port()}"
        self._processes = []

    def spawn(self, *command, **env):
        """Start a program. The process's `output()` returns what it has printed so far."""
        log = self.folder / f"process-{len(self._processes)}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                list(map(str, command)),
                stdout=output,
                stderr=output,
                cwd=self.folder,
                env={**os.environ, **env},
            )
        process.output = log.read_text
        self._processes.append(process)
        return process

    def controller(self, services="", *flags, timeouts=None, program=JOULEPACE):
        """Start a controller, and wait until it listens or has ended.

        `services` is the rest of its configuration. `timeouts` is usually `SHORT_TIMEOUTS`.
        """
        process = self.spawn(*program, "controller", self.configure(services, timeouts), *flags)
        eventually(lambda: process.poll() is not None or is_listening(self.address))
        return process

    def configure(self, services, timeouts=None):
        """Write the controller's configuration, and return its path."""
        head = f'listen = "{self.address}"\n'
        if timeouts:
            head += f"timeouts.heartbeat_s = {timeouts.heartbeat_s}\n"
            head += f"timeouts.silence_s = {timeouts.silence_s}\n"
        path = self.folder / "controller.toml"
        path.write_text(head + services)
        return path

    def agent(self, name, *flags, state=None, **env):
        """Start an agent, on a mock XU3 unless the flags have `--root` or `--mock`."""
        hardware = () if "--root" in flags or "--mock" in flags else ("--mock", "odroid-xu3")
        state_dir = self.folder / (state or name)
        options = ["--controller", self.address, "--name", name, "--state-dir", state_dir]
        return self.spawn(*JOULEPACE, "agent", *options, *hardware, *flags, **env)

    def status(self, identity=None):
        """Wait for the controller's status."""

        def ask():
            try:
                return ask_status(self.address, identity, timeout_s=0.5)
            except JoulepaceError:
                return None

        return eventually(ask, what=f"a status from {self.address}")

    def node(self, name, condition=lambda node: node.energy_j, identity=None):
        """Wait until the node is known and meets the condition."""

        def find():
            nodes = self.status(identity).nodes
            return next((node for node in nodes if node.name == name and condition(node)), None)

        return eventually(find, what=f"the node {name} to meet {describe(condition)}")

    def service(self, condition, index=0):
        """Wait until a service meets the condition."""

        def find():
            service = self.status().services[index]
            return service if condition(service) else None

        return eventually(find, what=f"service {index} to meet {describe(condition)}")

    def budget(self, condition):
        """Wait until the first budget meets the condition."""

        def find():
            return next(filter(condition, self.status().budgets[:1]), None)

        return eventually(find, what=f"the budget to meet {describe(condition)}")

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()
            print(f"--- {process.args}\n{process.output()[-3000:]}")
