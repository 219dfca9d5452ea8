"""The governed sites: HAProxy's configuration, the servers behind it and the users before it."""

import contextlib
import csv
import functools
import http.client
import http.server
import socket
import threading
import time
from typing import NamedTuple

from chaos.plan import GOVERNED, SERVICES
from support.network import Network

ADDRESS = Network.HUB_ADDRESS
STATS_PORT, LOG_PORT = 9999, 5514
SITE_PORTS = {name: 8000 + index for index, name in enumerate(SERVICES)}
SERVER_PORTS = {name: 8100 + index for index, name in enumerate(GOVERNED)}
# Each service has a server of this name, which the operator keeps in maintenance.
SPARE = "spare"
# These are the operator's own weights.
WEIGHTS = {name: 11 + index for index, name in enumerate(GOVERNED)}
THINK_S = 0.05


class Server(NamedTuple):
    """One server of one backend, as HAProxy shows it."""

    # It is in drain or maintenance.
    is_out: bool
    is_up: bool
    weight: int


def haproxy_configuration(controller_address):
    """Return the text of HAProxy's configuration, with a site for each service."""
    text = f"""\
global
  nbthread 1
  maxconn 200
  hard-stop-after 5s
  stats socket ipv4@{ADDRESS}:{STATS_PORT} level admin
  log {controller_address}:{LOG_PORT} local0
defaults
  mode http
  log global
  option httplog
  timeout connect 2s
  timeout client 30s
  timeout server 5s
"""
    for service, nodes in SERVICES.items():
        text += f"frontend {service}-in\n  bind {ADDRESS}:{SITE_PORTS[service]}\n"
        text += f"  default_backend {service}\nbackend {service}\n  option httpchk\n"
        text += "  timeout check 5s\n"
        for node in nodes:
            address = f"{ADDRESS}:{SERVER_PORTS[node]}"
            text += f"  server {node} {address} weight {WEIGHTS[node]} check inter 500\n"
        text += f"  server {SPARE}-{service} {ADDRESS}:1 check disabled\n"
    return text


def read_servers():
    """Return each `Server` by its service and node, or None if HAProxy does not answer."""
    try:
        with socket.create_connection((ADDRESS, STATS_PORT), 0.5) as connection:
            connection.sendall(b"show servers state\n")
            lines = connection.makefile().read().partition("# ")[2].splitlines()
    except OSError:
        return None
    rows = list(csv.DictReader(lines, delimiter=" "))
    if len(rows) < sum(len(nodes) + 1 for nodes in SERVICES.values()):
        return None
    return {
        (row["be_name"], row["srv_name"]): Server(
            # The mask has the bits of a forced maintenance and of a forced drain.
            is_out=bool(int(row["srv_admin_state"]) & 0x09),
            is_up=row["srv_op_state"] == "2",
            weight=int(row["srv_uweight"]),
        )
        for row in rows
    }


class _Handler(http.server.BaseHTTPRequestHandler):
    """Answers users and HAProxy's checks alike, with 503 while the node does not serve."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.send_response(200 if self.server.serves() else 503)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def do_OPTIONS(self):
        self.do_GET()

    def log_message(self, *args):
        pass


class _Server(http.server.ThreadingHTTPServer):
    """One node's web server, which fails every request unless `serves()`."""

    def __init__(self, port, serves):
        super().__init__((ADDRESS, port), _Handler)
        self.serves = serves

    def handle_error(self, request, client_address):
        """Ignore the error, since a killed HAProxy resets its connections."""


def _run_user(port):
    connection = http.client.HTTPConnection(ADDRESS, port, timeout=2)
    while True:
        time.sleep(THINK_S)
        with contextlib.suppress(OSError, http.client.HTTPException):
            connection.request("GET", "/")
            connection.getresponse().read()
            continue
        connection.close()


def start(serves):
    """Start the servers and their users. `serves(node)` says whether a node's server works."""
    for node, port in SERVER_PORTS.items():
        server = _Server(port, functools.partial(serves, node))
        threading.Thread(target=server.serve_forever, daemon=True).start()
    for port in SITE_PORTS.values():
        threading.Thread(target=_run_user, args=(port,), daemon=True).start()
