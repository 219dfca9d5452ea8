"""Samples nginx through its access log over syslog, and `stub_status` for the load."""

import re
from dataclasses import dataclass
from typing import Annotated

from joulepace.common.address import address_rule
from joulepace.controller.governor.traffic import Request, Sample, SourceError
from joulepace.controller.sources import http_get
from joulepace.controller.sources.base import Source, SourceContext, SourceSettings
from joulepace.controller.sources.log_listener import LogListener

# The lines of: log_format blog 'joulepace blog $status $request_time';
_LINE = re.compile(rb"joulepace (\S{1,64}) (\d{3}) (\d{1,7})\.(\d{3})\s*\Z")
_STATUS = re.compile(
    r"Active connections: (\d{1,20})\D+\d+ \d+ (\d{1,20})\s+Reading: \d+ Writing: (\d{1,20})",
    re.ASCII,
)
# With no log line yet after this many requests, the log cannot be working.
SILENT_REQUESTS = 10
_SWITCHING_PROTOCOLS = 101


@dataclass(frozen=True)
class NginxSettings(SourceSettings):
    """These are the keys of `[service.nginx]`."""

    log: Annotated[str, address_rule("udp", 5514)]
    status: http_get.Url

    def open(self, context: SourceContext) -> Source:
        return NginxSource(self, context.service, context.logs.open(self.log), context.timeout_s)

    def describe(self) -> str:
        return f"nginx at {self.status}, by {self.log}"

    @staticmethod
    def parse_log_line(line: bytes) -> Request | None:
        return parse_line(line)


def log_key(service: str) -> str:
    """Return the key of a service's log lines. Its space sets it apart from HAProxy's backends."""
    return f"nginx {service}"


def parse_line(line: bytes) -> Request | None:
    """Return the request in a line of the access log, or None for any other line."""
    match = _LINE.search(line)
    if not match:
        return None
    status = int(match[2])
    time_ms = int(match[3] + match[4])
    key = log_key(match[1].decode(errors="replace"))
    # The time of a WebSocket is its whole life, which is no latency.
    return Request(key, None if status == _SWITCHING_PROTOCOLS else time_ms, status >= 500)


class NginxSource(Source):
    """This source samples a service behind nginx."""

    def __init__(
        self, settings: NginxSettings, service: str, listener: LogListener, timeout_s: float
    ) -> None:
        super().__init__()
        self._settings = settings
        self._service = service
        self._listener = listener
        self._timeout_s = timeout_s
        # These two are from the last poll.
        self._requests: int | None = None
        self._in_flight = 0
        # The requests that nginx has counted without logging one, or None once it has.
        self._unlogged: int | None = 0

    def poll(self) -> Sample:
        url = self._settings.status
        status, text = http_get.get(url, self._timeout_s)
        match = _STATUS.search(text)
        if not match:
            raise SourceError(
                f"{url} answered {status} {text[:40]!r}; is it nginx's `stub_status`?"
            )
        # Each of the counts includes this very request.
        connections, requests, in_flight = (max(0, int(count) - 1) for count in match.groups())
        logged = self._listener.take(log_key(self._service))
        self.warning = self._listener.warning
        requests_before, in_flight_before = self._requests, self._in_flight
        self._requests, self._in_flight = requests, in_flight
        if requests_before is None or requests < requests_before:
            return Sample(connections, in_flight, 0, logged.traffic, broken=True)
        self._check_log(logged.lines, requests - requests_before - 1)
        arrivals = max(0, logged.lines + in_flight - in_flight_before)
        return Sample(connections, in_flight, arrivals, logged.traffic)

    def _check_log(self, lines: int, counted: int) -> None:
        """Raise `SourceError` if nginx serves requests and has never logged one.

        It counts all its sites together, so a log that merely falls quiet may be in order.
        """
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
