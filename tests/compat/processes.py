"""Runs the installed joulepace through its command alone, so that any release will do."""

import contextlib
import http.server
import json
import socket
import subprocess
import sys
import threading
import time
import urllib.parse
from pathlib import Path

JOULEPACE = [sys.executable, "-P", "-m", "joulepace"]
TIMEOUT_S = 150


def output_of(folder, *words, status=0):
    """Run one command in `folder`, and return what it prints."""
    command = [*JOULEPACE, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder, timeout=TIMEOUT_S)
    assert done.returncode == status, f"{words}: {done.stderr}"
    return done.stdout


def json_of(folder, *words, status=0):
    return json.loads(output_of(folder, *words, "--json", status=status))


def free_port(kind=socket.SOCK_STREAM):
    with socket.socket(type=kind) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(read, is_ready, what):
    """Call `read` until its value is ready, and return that value."""
    deadline_s = time.monotonic() + 60
    while not is_ready(value := read()):
        assert time.monotonic() < deadline_s, f"waited in vain for {what}: {value}"
        time.sleep(0.1)
    return value


def wait_until_listening(address):
    """Look the port up in the kernel's table, since a controller would count a connection."""
    entry = f":{int(address.rpartition(':')[2]):04X} 00000000:0000 0A"
    wait_for(lambda: entry in Path("/proc/net/tcp").read_text(), bool, address)


@contextlib.contextmanager
def daemon(folder, *words):
    """Run a controller or an agent for the length of a `with` block."""
    command = [*JOULEPACE, *map(str, words)]
    with subprocess.Popen(command, cwd=folder) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(20)
            finally:
                process.kill()


class _SourceHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        url = urllib.parse.urlparse(self.path)
        if url.path == "/status":
            text = (
                "Active connections: 5\nserver accepts handled requests\n"
                f" 5 5 {self.server.requests}\nReading: 0 Writing: 1 Waiting: 4\n"
            )
        else:
            value = "0.005" if "latency" in url.query else "200"
            data = {"resultType": "scalar", "result": [0, value]}
            text = json.dumps({"status": "success", "data": data})
        self.send_response(200)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *words):
        pass


class LatencySources:
    """Plays both nginx and Prometheus on loopback, for a service that always meets its target."""

    def __init__(self):
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _SourceHandler)
        self._server.requests = 0
        self._url = f"http://127.0.0.1:{self._server.server_port}"
        self._log_port = free_port(socket.SOCK_DGRAM)
        self._closed = threading.Event()
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def prometheus_table(self):
        queries = 'latency_s = "latency"\nrequests_per_s = "rate"'
        return f'[service.prometheus]\nurl = "{self._url}"\n{queries}\nlag_s = 0\n'

    def nginx_table(self):
        log = f"udp://127.0.0.1:{self._log_port}"
        return f'[service.nginx]\nlog = "{log}"\nstatus = "{self._url}/status"\n'

    def start_nginx_log(self, service):
        threading.Thread(target=self._send_log, args=(service,), daemon=True).start()

    def _send_log(self, service):
        line = f"<190>Jan  1 00:00:00 host nginx: joulepace {service} 200 0.005".encode()
        with socket.socket(type=socket.SOCK_DGRAM) as sender:
            while not self._closed.wait(0.01):
                self._server.requests += 1
                sender.sendto(line, ("127.0.0.1", self._log_port))

    def close(self):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()
