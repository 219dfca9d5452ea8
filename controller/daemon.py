"""The controller process: owns the sockets, the clock and the state file."""

import contextlib
import logging
import resource
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from random import Random

from joulepace.common.address import HostPort, host_port
from joulepace.common.errors import InputError
from joulepace.common.process import Waker
from joulepace.controller.arbiter import Claims
from joulepace.controller.config import Config, needs_restart
from joulepace.controller.fleet import MAX_NODES, Fleet
from joulepace.controller.governor.cycle import SAMPLES_PER_INTERVAL
from joulepace.controller.jobs import JobQueue
from joulepace.controller.pool_service import PoolService
from joulepace.controller.router import ACCEPTED, MAX_MESSAGE_BYTES, Router
from joulepace.controller.service import Service
from joulepace.controller.snapshot import Snapshot
from joulepace.controller.snapshot_requests import SnapshotRequests
from joulepace.controller.sources.poller import Poller
from joulepace.controller.sources.registry import Sources
from joulepace.controller.store.database import Store, StoreError, open_store
from joulepace.controller.worker_allocator import WorkerAllocator
from joulepace.wire.agent_messages import Report
from joulepace.wire.keys import Keyring
from joulepace.wire.sockets import BATCH, Authenticator, Listener, poll
from joulepace.wire.status import StatusQuery

log = logging.getLogger(__name__)

# The longest sleep, which bounds how late a dead source or a reload is noticed.
TICK_S = 0.25
# Finding the intervals that are too old takes a walk along all that are not.
PRUNE_S = 60.0
# A report costs several times as much after a sleep, with cold caches, as right after another.
# So they are left to gather, for this long for each node, which hardly delays a small fleet.
GATHER_S_PER_NODE = 50e-6
MAX_GATHER_S = 0.05
# The same holds for log lines, but with Linux's defaults their buffer holds only a few hundred.
LOG_GATHER_S = 0.001
FEW_LINES = 200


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
        self._config = config
        self._keyring = keyring
        self._reload_wanted = False
        self._prune_due_s = 0.0
        # False while the state file fails, since each try may then wait for its lock.
        self._is_saving = True
        self._waker = stack.enter_context(contextlib.closing(Waker()))
        self._waker.catch_stop_signals()
        signal.signal(signal.SIGHUP, lambda *_: setattr(self, "_reload_wanted", True))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
        self._store: Store = stack.enter_context(open_store(Path(config.state)))
        self._hatch = SnapshotRequests(self._waker.wake, time.monotonic)
        if config.http:
            # Its libraries take time and memory that a controller without a page can spare.
            from joulepace.controller.web.app import serve_site

            stack.enter_context(serve_site(config, self._hatch))
        expected = [name for service in config.service for name in service.nodes]
        self._fleet = Fleet(expected, self._store.load_ledger(), config.timeouts)
        self._sources = Sources(stack)
        self._pollers: dict[Service, Poller] = {}
        for each in config.service:
            nodes = [self._fleet.nodes[name] for name in each.nodes]
            service = Service(each, nodes, self._store, Random(), watch_only)
            period_s = each.interval_s / SAMPLES_PER_INTERVAL
            self._pollers[service] = Poller(
                self._sources.open(each), period_s, service.work, self._waker.wake
            )
        guard = Authenticator(keyring.identity, keyring.find) if keyring else None
        self._listener = Listener(endpoint, ACCEPTED, guard, MAX_MESSAGE_BYTES)
        stack.callback(self._listener.close)
        address = host_port(endpoint, "tcp")
        assert address
        own = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address.host, address.host)
        runs = JobQueue(
            Path(f"{config.state}.runs"), f"tcp://{HostPort(own, address.port)}", config.keys
        )
        stack.callback(runs.close)
        lender = WorkerAllocator(address.host, config.timeouts)
        governed = {name: each.name for each in config.service for name in each.nodes}
        claims = Claims(lender, governed, watch_only)
        desk = PoolService(
            self._listener,
            self._fleet,
            self._store,
            runs,
            lender,
            claims,
            config.timeouts,
            time.monotonic(),
        )
        self._hub = Router(self._listener, self._fleet, list(self._pollers), desk, config.timeouts)
        attended = {each.name for each in config.service if each.haproxy and not watch_only}
        for left in self._store.load_parked():
            if left.service not in attended:
                problem = f"{left.node} is still parked, until {left.service} is governed again"
                self._hub.note(f"parked {left.node}", problem)
        stack.callback(self._save_energy)
        for service in self._pollers:
            stack.callback(service.close)
        stack.callback(self._hub.release_all)
        for poller in self._pollers.values():
            poller.start()
            stack.callback(poller.stop)

    def run(self, read_config: Callable[[], Config]) -> None:
        logs = self._sources.listeners.values()
        wake_fds = [self._waker.fileno(), *(each.fileno() for each in logs)]
        heartbeat_s = self._config.timeouts.heartbeat_s
        gathered_s = tick_due_s = housekeeping_due_s = 0.0
        while not self._waker.stopping:
            if (now_s := time.monotonic()) < gathered_s:
                poll(wake_fds, gathered_s - now_s)
            elif self._take_messages(tick_due_s - now_s, wake_fds):
                gather_s = min(GATHER_S_PER_NODE * len(self._fleet.nodes), MAX_GATHER_S)
                gathered_s = time.monotonic() + gather_s
            self._waker.clear()
            if 0 < sum(each.drain() for each in logs) < FEW_LINES:
                time.sleep(LOG_GATHER_S)
            if self._reload_wanted:
                self._reload_wanted = False
                self._reload(read_config)
            now_s = time.monotonic()
            if is_tick := now_s >= tick_due_s:
                tick_due_s = now_s + min(TICK_S, heartbeat_s)
            for service, poller in self._pollers.items():
                try:
                    # Not at every message: this visits every node, and each of them sends some.
                    if is_tick or poller.samples:
                        self._govern(service, poller)
                except Exception as error:
                    # One service's fault must not end the others.
                    service.give_up(f"released after {error!r}; please report this bug")
            if now_s >= housekeeping_due_s:
                self._keep_house(now_s)
                housekeeping_due_s = now_s + heartbeat_s
            self._hatch.attend(self._snapshot)

    def _take_messages(self, timeout_s: float, wake_fds: Sequence[int]) -> bool:
        """Returns whether the next ones can wait: only reports came, and none is left over."""
        envelopes = list(self._listener.receive(timeout_s, wake_fds))
        for envelope in envelopes:
            if isinstance(envelope.message, StatusQuery) and self._is_saving:
                # So that a total which someone has seen is not lost if we are killed.
                self._save_energy()
            self._hub.on_message(envelope, time.monotonic())
        return len(envelopes) < BATCH and {type(each.message) for each in envelopes} == {Report}

    def _govern(self, service: Service, poller: Poller) -> None:
        before_khz, sampled = service.freq_khz, bool(poller.samples)
        while poller.samples:
            sample, taken_s = poller.samples.popleft()
            service.on_sample(sample, taken_s, time.time())
        service.note("the source", poller.problem)
        service.on_time(time.monotonic())
        # A sample may also have parked a node, or brought one back.
        if service.freq_khz != before_khz or (sampled and service.config.parking):
            self._hub.steer(service, time.monotonic())

    def _reload(self, read_config: Callable[[], Config]) -> None:
        try:
            config = read_config()
            if keys := needs_restart(self._config, config):
                raise InputError(f"a change of {', '.join(keys)} takes a restart")
        except InputError as error:
            self._hub.note("reload", f"the configuration was not reloaded: {error}")
            return
        self._hub.note("reload", None)
        self._config, self._prune_due_s = config, 0.0
        for service, each in zip(self._pollers, config.service, strict=True):
            service.reconfigure(each)
            self._hub.steer(service, time.monotonic())
        log.info("reloaded the configuration")

    def _keep_house(self, now_s: float) -> None:
        for node in self._fleet.expire(now_s):
            log.warning("%s has fallen silent", node.name)
        self._hub.on_time(now_s)
        if self._keyring:
            self._keyring.refresh()
        self._save_energy()
        if now_s >= self._prune_due_s:
            self._prune(now_s)

    def _snapshot(self) -> Snapshot:
        if self._is_saving:
            self._save_energy()
        details = {service.config.name: service.detail() for service in self._pollers}
        saved_j = self._fleet.ledger.saved_totals_j()
        return Snapshot(time.time(), self._hub.status(), details, saved_j)

    def _prune(self, now_s: float) -> None:
        self._prune_due_s = now_s + PRUNE_S
        try:
            if self._store.prune(self._config.history_intervals):
                self._prune_due_s = now_s
            self._hub.note("history", None)
        except StoreError as error:
            self._hub.note("history", f"old intervals are not being deleted: {error}")

    def _save_energy(self) -> None:
        try:
            self._store.save_ledger(self._fleet.ledger)
            self._is_saving = True
            self._hub.note("energy", None)
        except StoreError as error:
            self._is_saving = False
            self._hub.note("energy", f"energy totals are not being saved: {error}")


def _allow_descriptors(count: int) -> None:
    """Each agent takes one, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(count, hard), hard))


def run_controller(
    config: Config,
    read_config: Callable[[], Config],
    endpoint: str,
    keyring: Keyring | None,
    watch_only: bool,
) -> None:
    """`read_config` is called at each SIGHUP."""
    _allow_descriptors(2 * MAX_NODES)
    with contextlib.ExitStack() as stack:
        controller = Controller(config, endpoint, keyring, watch_only, stack)
        log.info(
            "listening on %s, %s keys%s",
            endpoint,
            "with" if keyring else "without",
            ", watching only" if watch_only else "",
        )
        controller.run(read_config)
