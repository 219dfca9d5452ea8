"""Receives access logs over UDP. Services behind one balancer share one listener."""

import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from joulepace.controller.governor.traffic import Request, Traffic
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
    def __init__(self, address: HostPort, parse: Callable[[bytes], Request | None]) -> None:
        self._parse = parse
        self._lock = threading.Lock()
        self._by_key: dict[str, Logged] = {}
        family = socket.AF_INET6 if address.is_ipv6 else socket.AF_INET
        self._socket = socket.socket(family, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, BUFFER_BYTES)
        try:
            self._socket.bind((address.host, address.port))
        except OSError as error:
            self._socket.close()
            raise JoulepaceError(
                f"cannot receive logs on udp://{address}: {error.strerror}; "
                "use a free port, and an IP address of this machine"
            ) from None

    def fileno(self) -> int:
        return self._socket.fileno()

    def drain(self) -> None:
        """Read the lines that are waiting. Any thread may call this."""
        with self._lock:
            for _ in range(BATCH):
                try:
                    request = self._parse(self._socket.recv(4096))
                except OSError:
                    return
                if request and (logged := self._by_key.get(request.key)):
                    logged.lines += 1
                    if request.time_ms is not None:
                        traffic = logged.traffic
                        times_ms = traffic.failed_ms if request.failed else traffic.answered_ms
                        times_ms[min(request.time_ms, MAX_TIME_MS)] += 1

    def take(self, key: str) -> Logged:
        """A service's requests since the last call. They are kept from the first call on."""
        self.drain()
        with self._lock:
            logged = self._by_key.get(key) or Logged()
            self._by_key[key] = Logged()
        return logged

    def close(self) -> None:
        self._socket.close()
