"""Real joulepace processes, started as a user would and always cleaned up."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from joulepace.common.errors import JoulepaceError
from joulepace.sim.testbed.processes import find_program, free_port
from joulepace.wire.client import ask_status

JOULEPACE = [sys.executable, "-P", "-m", "joulepace"]
# For an agent, followed by their number.
WORKERS = ["--worker-user", os.geteuid(), "--workers"]


def eventually(check, timeout_s=60):
    """The first true value of `check()`."""
    deadline_s = time.monotonic() + timeout_s
    while not (value := check()):
        assert time.monotonic() < deadline_s, f"still {value!r} after {timeout_s} s"
        time.sleep(0.03)
    return value


def program_or_skip(name, package=None):
    try:
        return find_program(name, package or name)
    except JoulepaceError as error:
        pytest.skip(str(error))


def run(*words, status=0, cwd=None, env=None):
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


def mpiexec(ranks, *command):
    """Open MPI's variables let it run as root and with more ranks than cores."""
    env = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    env |= {"OMPI_MCA_rmaps_base_oversubscribe": "1", "OMPI_MCA_btl": "self,vader"}
    env |= {"OMPI_MCA_pml": "ob1", "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe"}
    words = [program_or_skip("mpiexec", "openmpi-bin"), "--timeout", 120, "-n", ranks, *command]
    return subprocess.run(
        list(map(str, words)), capture_output=True, text=True, env={**os.environ, **env}
    )


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def is_listening(address):
    """From the kernel's table, since a connection would be seen by the listener."""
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


class Launcher:
    def __init__(self, folder):
        self.folder = folder
        self.address = f"tcp://127.0.0.1:{free_port()}"
        self._processes = []

    def spawn(self, *command, **env):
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

    def controller(self, services="", *flags):
        path = self.folder / "controller.toml"
        path.write_text(f'listen = "{self.address}"\n{services}')
        process = self.spawn(*JOULEPACE, "controller", path, *flags)
        eventually(lambda: process.poll() is not None or is_listening(self.address))
        return process

    def agent(self, name, *flags, state=None, **env):
        hardware = () if "--root" in flags else ("--mock", "odroid-xu3")
        state_dir = self.folder / (state or name)
        options = ["--controller", self.address, "--name", name, "--state-dir", state_dir]
        return self.spawn(*JOULEPACE, "agent", *options, *hardware, *flags, **env)

    def status(self, identity=None):
        def ask():
            try:
                return ask_status(self.address, identity, timeout_s=0.5)
            except JoulepaceError:
                return None

        return eventually(ask)

    def node(self, name, condition=lambda node: node.energy_j, identity=None):
        """Wait until the node is known and meets the condition."""

        def find():
            nodes = self.status(identity).nodes
            return next((each for each in nodes if each.name == name and condition(each)), None)

        return eventually(find)

    def service(self, condition, index=0):
        def find():
            service = self.status().services[index]
            return service if condition(service) else None

        return eventually(find)

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()
            print(f"--- {process.args}\n{process.output()[-3000:]}")
