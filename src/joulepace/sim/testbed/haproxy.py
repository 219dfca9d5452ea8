"""Writes the real HAProxy's configuration for the testbed."""

from joulepace.sim.testbed.mock_fleet import BACKEND, FRONTEND
from joulepace.sim.testbed.sites import Site


def configuration(port: int, stats_socket: str, log_port: int, site: Site) -> str:
    """Return the text of haproxy.cfg. `stats_socket` may be relative to HAProxy's folder."""
    server_lines = "".join(
        f"    server node-{number} 127.0.0.1:{server_port} maxconn {site.port_limit}\n"
        for number, server_port in enumerate(site.ports, 1)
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
