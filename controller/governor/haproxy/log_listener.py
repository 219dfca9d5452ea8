"""Receives HAProxy's log over UDP. Services behind one HAProxy share one listener."""

import socket
import threading
from dataclasses import dataclass, field

from joulepace.controller.governor.haproxy.log_lines import parse_line
from joulepace.controller.governor.traffic import Traffic
from joulepace.wire.address import HostPort
from joulepace.wire.errors import JoulepaceError

# The kernel caps this at net.core.rmem_max.
BUFFER_BYTES = 8 << 20
# Lines read in one go, so that a flood cannot starve the caller.
BATCH = 2000
# Longer times are booked as this, which bounds the number of distinct ones.
MAX_TIME_MS = 600_000


@dataclass
class Logged:
    traffic: Traffic = field(default_factory=Traffic)
    lines: int = 0


class LogListener:
    def __init__(self, address: HostPort) -> None:
        self.address = address
        self._lock = threading.Lock()
        self._backends: dict[str, Logged] = {}
        family = socket.AF_INET6 if address.is_ipv6 else socket.AF_INET
        self._socket = socket.socket(family, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, BUFFER_BYTES)
        try:
            self._socket.bind((address.host, address.port))
        except OSError as error:
            self._socket.close()
            raise JoulepaceError(
                f"cannot receive HAProxy's log on udp://{address}: {error.strerror}; "
                "use a free port, and an IP address of this machine"
            ) from None

    def fileno(self) -> int:
        return self._socket.fileno()

    def drain(self) -> None:
        """Read the lines that are waiting. Any thread may call this."""
        with self._lock:
            for _ in range(BATCH):
                try:
                    request = parse_line(self._socket.recv(4096))
                except OSError:
                    return
                if request and (logged := self._backends.get(request.backend)):
                    logged.lines += 1
                    if request.time_ms is not None:
                        traffic = logged.traffic
                        times_ms = traffic.failed_ms if request.failed else traffic.answered_ms
                        times_ms[min(request.time_ms, MAX_TIME_MS)] += 1

    def take(self, backend: str) -> Logged:
        """A backend's requests since the last call. They are kept from the first call on."""
        self.drain()
        with self._lock:
            logged = self._backends.get(backend) or Logged()
            self._backends[backend] = Logged()
        return logged

    def close(self) -> None:
        self._socket.close()
