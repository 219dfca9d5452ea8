"""nginx as a latency source: its access log over syslog, and `stub_status` for the load."""

import re
from dataclasses import dataclass
from typing import Annotated

from joulepace.common.address import address_rule
from joulepace.controller.governor.traffic import Request, Sample, SourceError
from joulepace.controller.sources import http_get
from joulepace.controller.sources.log_listener import LogListener

# log_format blog 'joulepace blog $status $request_time';
_LINE = re.compile(rb"joulepace (\S{1,64}) (\d{3}) (\d{1,7})\.(\d{3})\s*\Z")
_STATUS = re.compile(
    r"Active connections: (\d{1,20})\D+\d+ \d+ (\d{1,20})\s+Reading: \d+ Writing: (\d{1,20})",
    re.ASCII,
)
# With no log line yet after this many requests, the log cannot be working.
SILENT_REQUESTS = 10


@dataclass(frozen=True)
class NginxSettings:
    log: Annotated[str, address_rule("udp", 5514)]
    status: http_get.Url


def log_key(service: str) -> str:
    """With a space, which no HAProxy backend has."""
    return f"nginx {service}"


def parse_line(line: bytes) -> Request | None:
    match = _LINE.search(line)
    if not match:
        return None
    status, time_ms = int(match[2]), int(match[3] + match[4])
    key = log_key(match[1].decode(errors="replace"))
    return Request(key, None if status == 101 else time_ms, status >= 500)


class NginxSource:
    def __init__(
        self, settings: NginxSettings, service: str, listener: LogListener, timeout_s: float
    ) -> None:
        self.warning: str | None = None
        self._settings = settings
        self._service = service
        self._listener = listener
        self._timeout_s = timeout_s
        self._last: tuple[int, int] | None = None
        # Requests that nginx has counted, until the first log line comes.
        self._unlogged: int | None = 0

    def poll(self) -> Sample:
        url = self._settings.status
        status, text = http_get.get(url, self._timeout_s)
        match = _STATUS.search(text)
        if not match:
            raise SourceError(
                f"{url} answered {status} {text[:40]!r}; is it nginx's `stub_status`?"
            )
        # This request counts itself.
        connections, requests, in_flight = (max(0, int(each) - 1) for each in match.groups())
        logged = self._listener.take(log_key(self._service))
        self.warning = self._listener.warning
        before, self._last = self._last, (requests, in_flight)
        if before is None or requests < before[0]:
            return Sample(connections, in_flight, 0, logged.traffic, broken=True)
        self._check_log(logged.lines, requests - before[0] - 1)
        arrivals = max(0, logged.lines + in_flight - before[1])
        return Sample(connections, in_flight, arrivals, logged.traffic)

    def _check_log(self, lines: int, counted: int) -> None:
        """nginx counts all its sites together, so only a log that never spoke is surely broken."""
        if lines or self._unlogged is None:
            self._unlogged = None
            return
        self._unlogged += max(0, counted)
        if self._unlogged >= SILENT_REQUESTS:
            raise SourceError(
                f"nginx serves requests and logs none to {self._settings.log}; it needs "
                f"`log_format NAME 'joulepace {self._service} $status $request_time'` "
                "and an access_log in that format"
            )
