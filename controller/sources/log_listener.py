"""Receives access logs over UDP. Services behind one balancer share one listener."""

import math
import socket
import struct
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from joulepace.common.address import HostPort
from joulepace.common.errors import JoulepaceError
from joulepace.controller.governor.traffic import Request, Traffic

# The kernel caps this at net.core.rmem_max.
BUFFER_BYTES = 8 << 20
# Lines read in one go, so that a flood cannot starve the caller.
BATCH = 2000
# Longer times are booked as the first, and keep four digits from the second on. So there are at
# most 24,001 distinct ones, which bounds memory.
MAX_TIME_MS = 600_000
EXACT_MS = 10_000
# Long enough for whoever looks at `status` to see a loss.
LOSS_SHOWN_S = 60.0
# From Linux 4.12, a socket's memory figures. The ninth counts the datagrams that found no room.
_SO_MEMINFO = 55
_DROPS = struct.Struct("32xI")


@dataclass
class Logged:
    traffic: Traffic = field(default_factory=Traffic)
    lines: int = 0


class LogListener:
    def __init__(self, address: HostPort, parse: Callable[[bytes], Request | None]) -> None:
        self._address = address
        self._parse = parse
        self._dropped, self._dropped_s = 0, -math.inf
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

    @property
    def warning(self) -> str | None:
        """Of lines that the kernel had dropped by the last `take`. They may be any service's."""
        if time.monotonic() - self._dropped_s > LOSS_SHOWN_S:
            return None
        # A power of two, so that the text seldom changes, and a flood cannot fill the log.
        least = 1 << self._dropped.bit_length() >> 1
        return (
            f"log lines on udp://{self._address} come faster than they are read, and at least "
            f"{least} were lost; raise the sysctl net.core.rmem_max to {BUFFER_BYTES} and restart"
        )

    def drain(self) -> int:
        """Read the lines that are waiting, and return how many. Any thread may call this."""
        with self._lock:
            for count in range(BATCH):
                try:
                    request = self._parse(self._socket.recv(4096))
                except OSError:
                    return count
                if request and (logged := self._by_key.get(request.key)):
                    logged.lines += 1
                    if (time_ms := request.time_ms) is not None:
                        traffic = logged.traffic
                        times_ms = traffic.failed_ms if request.failed else traffic.answered_ms
                        times_ms[time_ms if time_ms <= EXACT_MS else _rounded_up(time_ms)] += 1
        return BATCH

    def take(self, key: str) -> Logged:
        """A service's requests since the last call. They are kept from the first call on."""
        self.drain()
        with self._lock:
            logged = self._by_key.get(key) or Logged()
            self._by_key[key] = Logged()
            if (dropped := self._count_dropped()) != self._dropped:
                self._dropped, self._dropped_s = dropped, time.monotonic()
        return logged

    def close(self) -> None:
        self._socket.close()

    def _count_dropped(self) -> int:
        try:
            figures = self._socket.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, _DROPS.size)
            return int(_DROPS.unpack(figures)[0])
        except (OSError, struct.error):
            return self._dropped


def _rounded_up(time_ms: int) -> int:
    step_ms = 10 if time_ms <= 10 * EXACT_MS else 100
    return min(time_ms + -time_ms % step_ms, MAX_TIME_MS)
