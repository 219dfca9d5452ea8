"""This module runs a real controller and real agents on mock boards, on loopback."""

import contextlib
import json
import math
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from joulepace import board_configs
from joulepace.common.errors import JoulepaceError
from joulepace.hal.mock import MockCluster, mock_clusters
from joulepace.hal.power_model import BASE_RAIL
from joulepace.sim.score import Energy
from joulepace.sim.testbed.processes import ChildProcesses, free_port
from joulepace.wire.client import ask_status
from joulepace.wire.status import Status

BOARD = "odroid-xu3"
FRONTEND, BACKEND = "web", "nodes"
PYTHON_MODULE = (sys.executable, "-P", "-m")


def big_cluster(state_dir: Path) -> MockCluster:
    """Return the cluster that serves requests, on the mock board that `state_dir` holds."""
    clusters = mock_clusters(board_configs.load(BOARD), state_dir)
    return max(clusters, key=lambda cluster: cluster.freqs_khz[-1])


class MockFleet:
    """A mock fleet runs agents on mock boards, and their controllers, as child processes.

    The agents live as long as the fleet, while each policy gets a controller of its own. `children`
    is not closed here; `open_fleet` does that.
    """

    def __init__(self, folder: Path, nodes: int, children: ChildProcesses) -> None:
        self.folder = folder
        self._children = children
        self.names = [f"node-{number}" for number in range(1, nodes + 1)]
        self.state_dirs = [folder / name for name in self.names]
        self.clusters = [big_cluster(state_dir) for state_dir in self.state_dirs]
        self.stats_socket = folder / "stats.sock"
        self.log_port = free_port(socket.SOCK_DGRAM)
        self._endpoint = f"tcp://127.0.0.1:{free_port()}"

    def start_agents(self) -> None:
        """Start an agent on each mock board. They wait for a controller."""
        for name, state_dir, cluster in zip(
            self.names, self.state_dirs, self.clusters, strict=True
        ):
            # Until work is first added to it, a mock board follows this machine's load.
            cluster.add_work(0.0)
            options = ["--name", name, "--mock", BOARD, "--state-dir", state_dir]
            command = [*PYTHON_MODULE, "joulepace", "agent", "--controller", self._endpoint]
            self._children.start(name, [*command, *options])

    @contextlib.contextmanager
    def controller(self, service: Mapping[str, object], use_log: bool = True) -> Iterator[None]:
        """Run a controller for one service with these keys, and enter once it governs all nodes."""
        log = f"udp://127.0.0.1:{self.log_port}" if use_log else None
        haproxy = {"socket": self.stats_socket.name, "frontend": FRONTEND, "backend": BACKEND}
        tables: dict[str, Mapping[str, object]] = {
            "": {"listen": self._endpoint},
            "[[service]]": {"name": "site", "nodes": self.names, **service},
            "[service.haproxy]": {**haproxy, "log": log},
        }
        path = self.folder / "controller.toml"
        with path.open("w") as file:
            for title, keys in tables.items():
                # For these plain values, JSON is TOML too.
                lines = (
                    f"{key} = {json.dumps(value)}"
                    for key, value in keys.items()
                    if value is not None
                )
                print(title, *lines, sep="\n", file=file)
        self._children.start("controller", [*PYTHON_MODULE, "joulepace", "controller", path])
        self._children.wait_until(self._is_governing, "the agents to join the controller")
        yield
        self._children.check()
        self._children.stop("controller")

    def wait_for_interval(self, interval_s: float) -> float:
        """Sleep until one of the controller's intervals starts, and return that monotonic time."""
        start_s = math.ceil(time.monotonic() / interval_s) * interval_s
        time.sleep(max(0.0, start_s - time.monotonic()))
        return start_s

    def status(self) -> Status:
        """Ask the running controller for its status."""
        return ask_status(self._endpoint)

    def energy(self) -> Energy:
        """Return the energy that all boards have used so far."""
        self._children.check()
        rails = [rail for node in self.status().nodes for rail in node.rails]
        return Energy(
            sum(rail.energy_j or 0.0 for rail in rails),
            sum(rail.energy_j or 0.0 for rail in rails if rail.name != BASE_RAIL),
        )

    def _is_governing(self) -> bool:
        try:
            nodes = ask_status(self._endpoint, timeout_s=0.5).nodes
        except JoulepaceError:
            return False
        return all(node.leased and node.energy_j for node in nodes)


@contextlib.contextmanager
def open_fleet(nodes: int) -> Iterator[tuple[MockFleet, ChildProcesses]]:
    """Start a fleet's agents in a scratch folder, and yield the fleet and its processes.

    The caller may start further processes there. On exit all are ended, and the folder is removed.
    """
    with (
        tempfile.TemporaryDirectory(prefix="joulepace-") as folder,
        contextlib.closing(ChildProcesses(Path(folder))) as children,
    ):
        fleet = MockFleet(Path(folder), nodes, children)
        fleet.start_agents()
        yield fleet, children
