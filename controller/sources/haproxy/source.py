"""Samples a service behind HAProxy, through its stats socket and any log."""

import dataclasses
from collections import Counter, deque
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Self

from joulepace.common.address import address_rule, host_port
from joulepace.common.schema import FieldError, Name, Rule
from joulepace.controller.governor.interval import LoadSignal
from joulepace.controller.governor.traffic import Request, Sample, SourceError, Statistic, Traffic
from joulepace.controller.sources.base import Exclusive, Source, SourceContext, SourceSettings
from joulepace.controller.sources.haproxy import log_lines, stats, stats_socket
from joulepace.controller.sources.log_listener import Logged, LogListener

# This asks for frontends and backends only. With servers, the answer can be 100 times longer.
COMMAND = "show info;show stat -1 3 -1"
# The log is judged over this many polls that saw traffic, and distrusted below this share of it.
LOG_CHECK_POLLS = 10
MIN_LOGGED_SHARE = 0.5
# A smaller loss is only reported, from this share and number on. Fewer lines may just be late.
NOTED_LOSS_SHARE = 0.02
NOTED_LOSS_LINES = 50

SocketAddress = Annotated[
    str,
    Rule(
        'the path of the stats socket, or an address such as "tcp://127.0.0.1:9999"',
        lambda text: text and text.isprintable() and ("://" not in text or host_port(text, "tcp")),
    ),
]


@dataclass(frozen=True)
class HaproxySettings(SourceSettings):
    """These are the keys of `[service.haproxy]`."""

    can_park: ClassVar[bool] = True

    socket: SocketAddress
    frontend: Name
    backend: Name
    log: Annotated[str, address_rule("udp", 5514)] | None = None
    timer: stats.Timer = "rtime"

    def open(self, context: SourceContext) -> Source:
        listener = context.logs.open(self.log) if self.log else None
        needs_log = context.statistic != "mean"
        return HaproxySource(self, listener, needs_log, context.timeout_s)

    def describe(self) -> str:
        times = self.log or f"its {self.timer}"
        return f"HAProxy at {self.socket} ({self.frontend}, {self.backend}), by {times}"

    def check(self, load: LoadSignal, statistic: Statistic) -> None:
        if statistic != "mean" and not self.log:
            raise FieldError(
                f"{statistic} needs the time of every request; "
                'set `log` in [service.haproxy], or use "mean"',
                "statistic",
            )

    def with_paths_from(self, folder: Path) -> Self:
        if host_port(self.socket, "tcp"):
            return self
        return dataclasses.replace(self, socket=str(folder / self.socket))

    def exclusive_values(self) -> list[Exclusive]:
        if not self.log:
            return []
        value = f"{self.backend} on {host_port(self.log, 'udp')}"
        remedy = "log lines are told apart by backend, so give each its own backend or log port"
        return [Exclusive("haproxy.backend", value, remedy)]

    @staticmethod
    def parse_log_line(line: bytes) -> Request | None:
        return log_lines.parse_line(line)


class HaproxySource(Source):
    """This source reads the load from the stats socket, and the time of each request from the log.

    Without a log, or while most requests are missing from it, the mean latency is estimated from
    the socket's moving averages. A percentile cannot be, which is what `needs_log` says.
    """

    def __init__(
        self,
        settings: HaproxySettings,
        listener: LogListener | None,
        needs_log: bool,
        timeout_s: float,
    ) -> None:
        super().__init__()
        self._settings = settings
        self._listener = listener
        self._needs_log = needs_log
        self._timeout_s = timeout_s
        self._last: stats.StatsReading | None = None
        self._logged_and_counted: deque[tuple[int, int]] = deque(maxlen=LOG_CHECK_POLLS)

    def poll(self) -> Sample:
        settings = self._settings
        try:
            answer = stats_socket.ask(settings.socket, COMMAND, self._timeout_s)
            now = stats.parse_snapshot(answer, settings.frontend, settings.backend, settings.timer)
        except SourceError as error:
            raise SourceError(f"HAProxy at {settings.socket} {error}") from None
        # The log is read after the statistics, so that it has every request that they count.
        logged = self._listener.take(settings.backend) if self._listener else None
        before = self._last
        self._last = now
        if before is None or not now.follows(before):
            traffic = logged.traffic if logged else Traffic()
            return Sample(now.connections, now.in_flight, 0, traffic, broken=True)
        if logged and self._log_is_whole(logged, now.finished - before.finished):
            traffic = logged.traffic
        elif self._needs_log:
            raise SourceError(f"{self.warning}; a percentile cannot be had without it")
        else:
            traffic = _estimate(before, now)
        return Sample(now.connections, now.in_flight, now.begun - before.begun, traffic)

    def _log_is_whole(self, logged: Logged, counted: int) -> bool:
        """Compare the log with HAProxy's own count, and set the warning if lines are missing."""
        if logged.lines or counted:
            self._logged_and_counted.append((logged.lines, counted))
        lines = sum(count for count, _ in self._logged_and_counted)
        requests = sum(count for _, count in self._logged_and_counted)
        is_whole = lines >= MIN_LOGGED_SHARE * requests
        if self._listener and (overflow := self._listener.warning):
            self.warning = overflow
        elif not is_whole:
            self.warning = (
                f"most requests are missing from the log on {self._settings.log}; check for "
                "`option httplog`, a `log` line with that address, and no `dontlog-normal`"
            )
        elif requests - lines > max(NOTED_LOSS_SHARE * requests, NOTED_LOSS_LINES):
            self.warning = (
                f"over {NOTED_LOSS_SHARE:.0%} of the requests are missing from the log on "
                f"{self._settings.log}; check the network, and for `sample` or `set-log-level`"
            )
        else:
            self.warning = None
        return is_whole


def _estimate(before: stats.StatsReading, after: stats.StatsReading) -> Traffic:
    """Estimate the traffic between two readings of the stats socket."""
    # Failures are in none of the averages, so their times are unknown.
    failed = after.failed_since(before)
    answered = max(0, after.finished - before.finished - failed)
    total_ms = answered * stats.mean_between_ms(before, after) if answered else 0.0
    failed_ms = Counter({0: failed}) if failed > 0 else Counter[int]()
    return Traffic(failed_ms=failed_ms, estimated=answered, estimated_ms=total_ms)
