"""What the testbed serves: the model of a server, real WordPress, or a real ONNX model."""

import contextlib
import http.client
import importlib.util
import socket
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from joulepace.common.errors import JoulepaceError
from joulepace.sim.testbed import server_model as server
from joulepace.sim.testbed.mock_fleet import PYTHON_MODULE, MockFleet
from joulepace.sim.testbed.processes import free_port
from joulepace.sim.testbed.quota import open_quota
from joulepace.sim.testbed.wordpress import start_wordpress

WARM_UP_REQUESTS = 20


@dataclass(frozen=True)
class Site:
    ports: Sequence[int]
    # One request at full speed, and how many the site serves side by side.
    request_s: float
    cores: int
    # Requests that one port takes at a time. HAProxy queues the rest.
    port_limit: int = 0


def start_modelled(rig: MockFleet, seed: int) -> Site:
    with contextlib.ExitStack() as stack:
        # Listening before the back ends exist, so that no early request is refused.
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in rig.names]
        descriptors = [each.fileno() for each in listeners]
        nodes = [word for pair in zip(descriptors, rig.state_dirs, strict=True) for word in pair]
        command = [*PYTHON_MODULE, "joulepace.sim.testbed.servers", seed, *nodes]
        rig.children.start("backends", command, pass_fds=descriptors)
        ports = [each.getsockname()[1] for each in listeners]
    return Site(ports, server.service_s(server.TOP_KHZ), server.CORES * len(ports))


def start_real(rig: MockFleet, onnx_path: Path | None, stack: contextlib.ExitStack) -> Site:
    """One node with one core: WordPress, or else the ONNX model. `stack` ends it."""
    if onnx_path and not importlib.util.find_spec("onnxruntime"):
        raise JoulepaceError(
            "onnxruntime is missing; install joulepace with its extra, [inference]"
        )
    quota = stack.enter_context(open_quota(rig.clusters[0]))
    # A cgroup can only be removed once it is empty.
    stack.callback(rig.children.close)
    if onnx_path:
        ports = [free_port()]
        command = [*PYTHON_MODULE, "joulepace.sim.testbed.inference", onnx_path.absolute(), *ports]
        pids = [rig.children.start("inference", command)]
    else:
        ports, pids = start_wordpress(rig.folder, rig.children)
    for port in ports:
        rig.children.wait_until(lambda port=port: _fetch_s(port), "the first answer")  # type: ignore[misc]
    for pid in pids:
        quota.add(pid)
    times_s = [_fetch_s(port) for _ in range(WARM_UP_REQUESTS) for port in ports]
    return Site(ports, statistics.median(filter(None, times_s)), cores=1, port_limit=1)


def _fetch_s(port: int) -> float | None:
    """None if nothing listens yet."""
    started_s = time.monotonic()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as link:
        try:
            link.request("GET", "/", headers={"Host": "testbed"})
        except ConnectionRefusedError:
            return None
        answer = link.getresponse()
        body = answer.read()
    if answer.status != 200:
        raise JoulepaceError(f"the site answered {answer.status}: {body[:300]!r}")
    return time.monotonic() - started_s
