"""A controller as it is deployed: with keys, and governing a service behind a real HAProxy."""

import contextlib
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from joulepace.common.errors import JoulepaceError
from joulepace.sim.testbed.processes import ChildProcesses, find_program, free_port
from joulepace.wire import keys
from joulepace.wire.client import ask_status
from joulepace.wire.status import Status
from joulepace.wire.timeouts import DEFAULT_TIMEOUTS

JOULEPACE = (sys.executable, "-m", "joulepace")
BACKEND = "nodes"


class Deployment:
    """Runs a controller and an idle HAProxy. Each node has a key folder of its own name."""

    def __init__(
        self, folder: Path, children: ChildProcesses, key_folders: Sequence[Path], settings: str
    ) -> None:
        self.folder = folder
        self.children = children
        self.key_folders = key_folders
        nodes = [key_folder.name for key_folder in key_folders]
        self.address = f"tcp://127.0.0.1:{free_port()}"
        self.log_port = free_port(socket.SOCK_DGRAM)
        self._identity = keys.create_controller_key(folder / "keys")
        for key_folder in key_folders:
            keys.issue(folder / "keys", key_folder.name, "agent", key_folder)
        (folder / "haproxy.cfg").write_text(
            "global\n stats socket unix@stats level admin\n maxconn 100\n"
            "defaults\n mode http\n timeout connect 2s\n timeout client 30s\n timeout server 30s\n"
            f"frontend web\n bind unix@web\n default_backend {BACKEND}\nbackend {BACKEND}\n"
        )
        (folder / "controller.toml").write_text(
            f'listen = "{self.address}"\nkeys = "keys"\n'
            f'[[service]]\nname = "blog"\ntarget_ms = 80\nnodes = {nodes}\n{settings}\n'
            f'[service.haproxy]\nsocket = "stats"\nfrontend = "web"\nbackend = "{BACKEND}"\n'
            f'log = "udp://127.0.0.1:{self.log_port}"\n'
        )
        children.start("haproxy", [find_program("haproxy", "haproxy"), "-db", "-f", "haproxy.cfg"])
        self.pid = children.start("controller", [*JOULEPACE, "controller", "controller.toml"])
        children.wait_until(self._answers, "the controller")

    def status(self) -> Status:
        return ask_status(self.address, self._identity, timeout_s=10)

    def wait_until_leased(self) -> None:
        def are_leased() -> bool:
            time.sleep(DEFAULT_TIMEOUTS.heartbeat_s)
            return all(node.leased for node in self.status().nodes)

        self.children.wait_until(are_leased, "every node to be governed")

    def drop_outs(self) -> int:
        """Count the times that the controller took a node for silent."""
        return (self.folder / "controller.log").read_text().count("has fallen silent")

    def _answers(self) -> bool:
        try:
            return bool(self.status())
        except JoulepaceError:
            return False


@contextlib.contextmanager
def deployed(nodes: int, settings: str = "") -> Iterator[Deployment]:
    """Run a deployment for so many nodes. `settings` are more keys of its service."""
    with (
        tempfile.TemporaryDirectory() as folder,
        # A disk takes many seconds to sync and remove a thousand folders.
        tempfile.TemporaryDirectory(dir="/dev/shm") as in_memory,
        contextlib.closing(ChildProcesses(Path(folder))) as children,
    ):
        key_folders = [Path(in_memory, f"node-{index}") for index in range(nodes)]
        yield Deployment(Path(folder), children, key_folders, settings)
