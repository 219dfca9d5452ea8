"""A real HAProxy in front of a small web server, with one frontend and backend for each site."""

import contextlib
import http.client
import http.server
import re
import socket
import threading
import time

from joulepace.controller.governor.traffic import SourceError
from joulepace.controller.sources.haproxy import stats_socket
from joulepace.controller.sources.haproxy.servers import Servers
from joulepace.sim.testbed.processes import free_port

from support.processes import eventually, program_or_skip

# HAProxy leaves answers with this status out of its log.
UNLOGGED_STATUS = 202


class _Handler(http.server.BaseHTTPRequestHandler):
    """Answers `GET /STATUS/MILLISECONDS` with that status, after that delay."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        _, status, delay_ms = self.path.split("/")
        self.server.site.on_request(self.headers["X-Server"])
        time.sleep(int(delay_ms) / 1000)
        self._answer(int(status))

    def do_OPTIONS(self):
        """Answer a health check, which names its backend and server."""
        server = re.search(r"name=[^/]+/([^;]+)", self.headers["X-Haproxy-Server-State"])[1]
        self._answer(200 if self.server.site.is_up(server) else 503)

    def _answer(self, status):
        with contextlib.suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Length", "0")
            self.end_headers()

    def log_message(self, *words):
        pass


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        pass


class Site:
    """Runs HAProxy and its origin server, makes requests, and writes the matching service."""

    def __init__(
        self,
        launcher,
        names=("blog",),
        logs=True,
        servers=("one",),
        level="admin",
        frontend="{}-in",
        # The origin server shares this process, which a busy machine may hold up for seconds.
        server_timeout_ms=60_000,
        is_up=None,
        on_request=lambda server: None,
        weight=1,
    ):
        """Health checks ask `is_up`, and `on_request` hears of each request. Both get a server."""
        self.is_up = is_up
        self.on_request = on_request
        self._program = program_or_skip("haproxy")
        self._launcher = launcher
        self._frontend = frontend
        self.socket = launcher.folder / "s"
        self.log_port = free_port(socket.SOCK_DGRAM)
        self.ports = {name: free_port() for name in names}
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.site = self
        self.origin_port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        self._stop = threading.Event()
        self._threads = []
        text = (
            f"global\n stats socket unix@s level {level}\n log 127.0.0.1:{self.log_port} local0\n"
            "defaults\n mode http\n option abortonclose\n"
            f" timeout connect 2s\n timeout client 30s\n timeout server {server_timeout_ms}ms\n"
        )
        text += " log global\n option httplog\n" if logs else ""
        for name, port in self.ports.items():
            text += f"frontend {frontend.format(name)}\n bind 127.0.0.1:{port}\n"
            text += f" default_backend {name}\n"
            text += f"backend {name}\n"
            text += f" http-response set-log-level silent if {{ status {UNLOGGED_STATUS} }}\n"
            text += " http-send-name-header X-Server\n"
            if is_up:
                text += " option httpchk\n http-check send-state\n timeout check 60s\n"
            for server in servers:
                text += f" server {server} 127.0.0.1:{self.origin_port} weight {weight}"
                text += f" check inter {300 if is_up else 100}\n"
        self.metrics_port = free_port()
        text += f"frontend metrics\n bind 127.0.0.1:{self.metrics_port}\n"
        text += " http-request use-service prometheus-exporter\n"
        (launcher.folder / "haproxy.cfg").write_text(text)
        self.haproxy = None
        self.start()

    def start(self, *flags):
        self.haproxy = self._launcher.spawn(self._program, "-db", "-f", "haproxy.cfg", *flags)
        eventually(lambda: f"Pid: {self.haproxy.pid}\n" in self.ask("show info"))

    def reload(self):
        self.start("-sf", self.haproxy.pid)

    def ask(self, command):
        """Send a command to the stats socket. The answer is empty if HAProxy gives none."""
        try:
            return stats_socket.ask(str(self.socket), command, 2)
        except SourceError:
            return ""

    def servers(self, name="blog"):
        """Return the state of each server of a backend."""
        return Servers(str(self.socket), name, 60).read()

    def states(self, name="blog"):
        return {server: state.admin for server, state in self.servers(name).items()}

    def weights(self, name="blog"):
        return {server: state.weight for server, state in self.servers(name).items()}

    def get(self, status=200, delay_ms=0, name="blog", timeout_s=60):
        link = http.client.HTTPConnection("127.0.0.1", self.ports[name], timeout=timeout_s)
        with contextlib.closing(link):
            link.request("GET", f"/{status}/{delay_ms}")
            return link.getresponse().status

    def keep_busy(self, name="blog", users=2):
        """Start users who keep making requests, until `calm` or for two minutes at most."""

        def be_user():
            link = http.client.HTTPConnection("127.0.0.1", self.ports[name], timeout=1)
            deadline_s = time.monotonic() + 120
            while not self._stop.wait(0.01) and time.monotonic() < deadline_s:
                try:
                    link.request("GET", "/200/2")
                    link.getresponse().read()
                except (OSError, http.client.HTTPException):
                    link.close()
            link.close()

        self._stop.clear()
        for _ in range(users):
            self._threads.append(threading.Thread(target=be_user, daemon=True))
            self._threads[-1].start()

    def calm(self):
        """Stop the users."""
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def service(
        self, nodes, name="blog", policy="isit-tql", keys="", target_ms=500, interval_s=0.2
    ):
        """Return a `[[service]]` table for this site, with `keys` as further lines."""
        return f"""
[[service]]
name = "{name}"
target_ms = {target_ms}
policy = "{policy}"
interval_s = {interval_s}
nodes = {list(nodes)}
{keys}
[service.haproxy]
socket = "{self.socket.name}"
frontend = "{self._frontend.format(name)}"
backend = "{name}"
log = "udp://127.0.0.1:{self.log_port}"
"""

    def close(self):
        self.calm()
        self._server.shutdown()
        self._server.server_close()
