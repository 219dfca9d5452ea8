"""Finds and configures the real HAProxy for the testbed."""

import os
import shutil
from collections.abc import Sequence

from joulepace.sim.rig import BACKEND, FRONTEND
from joulepace.wire.errors import JoulepaceError


def find_haproxy() -> str:
    # Debian puts it in a folder that is not on an ordinary user's path.
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/usr/local/sbin"])
    program = shutil.which("haproxy", path=path)
    if program is None:
        raise JoulepaceError(
            "haproxy is not installed; run `apt-get install haproxy`, "
            "or try `joulepace demo`, which does without"
        )
    return program


def configuration(port: int, stats_socket: str, log_port: int, servers: Sequence[int]) -> str:
    """`stats_socket` may be relative to HAProxy's working folder. `servers` are ports."""
    server_lines = "".join(
        f"    server node-{number} 127.0.0.1:{each}\n" for number, each in enumerate(servers, 1)
    )
    return f"""\
global
    nbthread 1
    stats socket unix@{stats_socket}
    log 127.0.0.1:{log_port} local0

defaults
    mode http
    log global
    option httplog
    timeout connect 5s
    timeout server 30s
    timeout client 1h

frontend {FRONTEND}
    bind 127.0.0.1:{port}
    default_backend {BACKEND}

backend {BACKEND}
    balance leastconn
{server_lines}"""
