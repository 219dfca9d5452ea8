"""Samples one service: load from the stats socket, and latency from the log or else from there."""

from collections import Counter, deque
from dataclasses import dataclass
from typing import Annotated

from joulepace.common.address import address_rule, host_port
from joulepace.common.schema import Name, Rule
from joulepace.controller.governor.traffic import Sample, SourceError, Traffic
from joulepace.controller.sources.haproxy import stats, stats_socket
from joulepace.controller.sources.log_listener import Logged, LogListener

# Frontends and backends only: with their servers, the answer can be a hundred times longer.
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
class HaproxySettings:
    socket: SocketAddress
    frontend: Name
    backend: Name
    log: Annotated[str, address_rule("udp", 5514)] | None = None
    timer: stats.Timer = "rtime"


class HaproxySource:
    def __init__(
        self,
        settings: HaproxySettings,
        listener: LogListener | None,
        needs_log: bool,
        timeout_s: float,
    ) -> None:
        # Set while the source works less well than it could.
        self.warning: str | None = None
        self._settings = settings
        self._listener = listener
        self._needs_log = needs_log
        self._timeout_s = timeout_s
        self._last: stats.StatsReading | None = None
        self._logged_and_counted: deque[tuple[int, int]] = deque(maxlen=LOG_CHECK_POLLS)

    def poll(self) -> Sample:
        """Blocks for at most the timeout. Raises `SourceError`."""
        settings = self._settings
        try:
            answer = stats_socket.ask(settings.socket, COMMAND, self._timeout_s)
            now = stats.parse_snapshot(answer, settings.frontend, settings.backend, settings.timer)
        except SourceError as error:
            raise SourceError(f"HAProxy at {settings.socket} {error}") from None
        # After the statistics, so that every request that they count has been logged.
        logged = self._listener.take(settings.backend) if self._listener else None
        before, self._last = self._last, now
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
        if logged.lines or counted:
            self._logged_and_counted.append((logged.lines, counted))
        lines = sum(each for each, _ in self._logged_and_counted)
        requests = sum(each for _, each in self._logged_and_counted)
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
    # Failures are in none of the averages, so their times are unknown.
    failed = after.failed_since(before)
    answered = max(0, after.finished - before.finished - failed)
    total_ms = answered * stats.mean_between_ms(before, after) if answered else 0.0
    return Traffic(failed_ms=+Counter({0: failed}), estimated=answered, estimated_ms=total_ms)
