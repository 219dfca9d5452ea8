"""Opens each service's latency source."""

import contextlib
import logging
import time

from joulepace.common.address import HostPort, host_port
from joulepace.controller.config import ServiceConfig
from joulepace.controller.governor.cycle import dead_after_s
from joulepace.controller.governor.traffic import Request
from joulepace.controller.sources import nginx
from joulepace.controller.sources.haproxy import log_lines
from joulepace.controller.sources.haproxy.source import HaproxySource
from joulepace.controller.sources.log_listener import LogListener
from joulepace.controller.sources.poller import Source
from joulepace.controller.sources.prometheus import PrometheusSource

log = logging.getLogger(__name__)


def parse_log_line(line: bytes) -> Request | None:
    return log_lines.parse_line(line) or nginx.parse_line(line)


class Sources:
    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.listeners: dict[HostPort, LogListener] = {}
        self._stack = stack

    def open(self, service: ServiceConfig) -> Source:
        timeout_s = dead_after_s(service.interval_s)
        if service.prometheus:
            return PrometheusSource(service.prometheus, timeout_s, time.monotonic)
        if service.nginx:
            listener = self._listener(service.nginx.log)
            return nginx.NginxSource(service.nginx, service.name, listener, timeout_s)
        assert service.haproxy
        shared = self._listener(service.haproxy.log) if service.haproxy.log else None
        return HaproxySource(service.haproxy, shared, service.statistic != "mean", timeout_s)

    def _listener(self, text: str) -> LogListener:
        address = host_port(text, "udp")
        assert address
        if address not in self.listeners:
            self.listeners[address] = LogListener(address, parse_log_line)
            self._stack.callback(self.listeners[address].close)
            if not address.is_loopback:
                log.warning("whoever reaches udp://%s can forge latencies; firewall it", address)
        return self.listeners[address]
