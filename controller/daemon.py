"""The controller process: owns the sockets, the clock and the state file."""

import contextlib
import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from random import Random

from joulepace.controller.config import Config, ServiceConfig
from joulepace.controller.fleet import Fleet
from joulepace.controller.governor.cycle import SAMPLES_PER_INTERVAL, dead_after_s
from joulepace.controller.governor.haproxy.log_listener import LogListener
from joulepace.controller.governor.haproxy.source import HaproxySource
from joulepace.controller.governor.poller import Poller
from joulepace.controller.hub import ACCEPTED, MAX_MESSAGE_BYTES, Hub
from joulepace.controller.service import Service
from joulepace.controller.store import Store, StoreError, open_store
from joulepace.wire.address import HostPort, host_port
from joulepace.wire.keys import Keyring
from joulepace.wire.process import Bell
from joulepace.wire.sockets import Guard, Listener

log = logging.getLogger(__name__)

# The longest sleep, which bounds how late a dead source is noticed.
TICK_S = 0.25
HOUSEKEEPING_S = 1.0


class Controller:
    def __init__(
        self,
        config: Config,
        endpoint: str,
        keyring: Keyring | None,
        watch_only: bool,
        stack: contextlib.ExitStack,
    ) -> None:
        """Opens everything, and leaves the closing to `stack`."""
        self._keyring = keyring
        self._bell = stack.enter_context(contextlib.closing(Bell()))
        self._bell.catch_stop_signals()
        self._store: Store = stack.enter_context(open_store(Path(config.state)))
        expected = [name for service in config.service for name in service.nodes]
        self._fleet = Fleet(expected, self._store.load_ledger())
        self._logs = _open_logs(config.service, stack)
        self._pollers = {
            Service(
                each,
                [self._fleet.nodes[name] for name in each.nodes],
                self._store,
                Random(),
                watch_only,
            ): _poller(each, self._logs, self._bell)
            for each in config.service
        }
        guard = Guard(keyring.identity, keyring.find) if keyring else None
        self._listener = Listener(endpoint, ACCEPTED, guard, MAX_MESSAGE_BYTES)
        stack.callback(self._listener.close)
        self._hub = Hub(self._listener, self._fleet, list(self._pollers))
        stack.callback(self._save_energy)
        stack.callback(self._hub.release_all)
        for poller in self._pollers.values():
            poller.start()
            stack.callback(poller.stop)

    def run(self) -> None:
        wake_fds = [self._bell.fileno(), *(each.fileno() for each in self._logs.values())]
        housekeeping_due_s = 0.0
        while not self._bell.stopping:
            for envelope in self._listener.receive(TICK_S, wake_fds):
                self._hub.on_message(envelope, time.monotonic())
            self._bell.silence()
            for log_listener in self._logs.values():
                log_listener.drain()
            for service, poller in self._pollers.items():
                self._govern(service, poller)
            if (now_s := time.monotonic()) >= housekeeping_due_s:
                self._keep_house(now_s)
                housekeeping_due_s = now_s + HOUSEKEEPING_S

    def _govern(self, service: Service, poller: Poller) -> None:
        before_khz = service.freq_khz
        while poller.samples:
            sample, taken_s = poller.samples.popleft()
            service.on_sample(sample, taken_s, time.time())
        service.note("the source", poller.problem)
        service.on_time(time.monotonic())
        if service.freq_khz != before_khz:
            self._hub.steer(service, time.monotonic())

    def _keep_house(self, now_s: float) -> None:
        for node in self._fleet.expire(now_s):
            log.warning("%s has fallen silent", node.name)
        if self._keyring:
            self._keyring.refresh()
        self._save_energy()

    def _save_energy(self) -> None:
        try:
            self._store.save_ledger(self._fleet.ledger)
            self._hub.problems = []
        except StoreError as error:
            if not self._hub.problems:
                log.error("energy totals are not being saved: %s", error)
            self._hub.problems = [f"energy totals are not being saved: {error}"]


def run_controller(
    config: Config, endpoint: str, keyring: Keyring | None, watch_only: bool
) -> None:
    with contextlib.ExitStack() as stack:
        controller = Controller(config, endpoint, keyring, watch_only, stack)
        log.info(
            "listening on %s, %s keys%s",
            endpoint,
            "with" if keyring else "without",
            ", watching only" if watch_only else "",
        )
        if config.http:
            log.warning(
                "`http` is set, but this release has no status page; use `joulepace status`"
            )
        controller.run()


def _log_address(service: ServiceConfig) -> HostPort | None:
    return host_port(service.haproxy.log or "", "udp")


def _open_logs(
    services: Sequence[ServiceConfig], stack: contextlib.ExitStack
) -> dict[HostPort | None, LogListener]:
    listeners: dict[HostPort | None, LogListener] = {}
    for address in filter(None, {_log_address(service) for service in services}):
        listeners[address] = stack.enter_context(contextlib.closing(LogListener(address)))
        if not address.is_loopback:
            log.warning("whoever reaches udp://%s can forge latencies; firewall it", address)
    return listeners


def _poller(
    service: ServiceConfig, logs: Mapping[HostPort | None, LogListener], bell: Bell
) -> Poller:
    source = HaproxySource(
        service.haproxy,
        logs.get(_log_address(service)),
        needs_log=service.statistic != "mean",
        timeout_s=dead_after_s(service.interval_s),
    )
    return Poller(source, service.interval_s / SAMPLES_PER_INTERVAL, bell.ring)
