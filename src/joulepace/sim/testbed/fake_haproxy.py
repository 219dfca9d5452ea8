"""Imitates HAProxy for a simulated site, so that the demo uses the real controller."""

import contextlib
import socket
import threading
from pathlib import Path

from joulepace.controller.governor.traffic import Sample
from joulepace.controller.sources.haproxy.stats import AVERAGE_SAMPLES
from joulepace.sim.testbed.mock_fleet import BACKEND, FRONTEND

_COLUMNS = "pxname,svname,scur,stot,req_tot,hrsp_5xx,eresp,econ,qtime,ctime,rtime"


class FakeHaproxy:
    """This object turns simulated traffic into HAProxy's statistics and log lines."""

    def __init__(self, stats_socket: Path, log_port: int) -> None:
        self._connections = self._in_flight = self._begun = self._finished = 0
        self._average_ms = 0.0
        self._log_address = ("127.0.0.1", log_port)
        self._log = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._listener = socket.create_server(str(stats_socket), family=socket.AF_UNIX)
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def publish(self, sample: Sample) -> None:
        """Add a sample to the statistics, and log each request that it answered."""
        self._connections = sample.connections
        self._in_flight = sample.in_flight
        self._begun += sample.arrivals
        for latency_ms in sample.traffic.answered_ms.elements():
            self._log_answer(latency_ms)

    def _log_answer(self, latency_ms: int) -> None:
        timers = f"0/0/0/{latency_ms}/{latency_ms}"
        line = f"[-] {FRONTEND} {BACKEND}/any {timers} 200 0 - - ---- 0/0/0/0/0 0/0"
        self._log.sendto(line.encode(), self._log_address)
        self._finished += 1
        self._average_ms += (latency_ms - self._average_ms) / min(self._finished, AVERAGE_SAMPLES)

    def close(self) -> None:
        # This wakes the thread from `accept`.
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()
        self._log.close()

    def _serve(self) -> None:
        while True:
            try:
                link, _ = self._listener.accept()
            except OSError:
                return
            with link, contextlib.suppress(OSError):
                link.settimeout(1.0)
                link.recv(1024)
                link.sendall(self._statistics().encode())

    def _statistics(self) -> str:
        """Return the CSV with which HAProxy answers `show stat`."""
        counts = f"{self._in_flight},{self._begun},{self._finished}"
        return (
            f"# {_COLUMNS}\n{FRONTEND},FRONTEND,{self._connections}\n"
            f"{BACKEND},BACKEND,{counts},0,0,0,0,0,{round(self._average_ms)}\n"
        )
