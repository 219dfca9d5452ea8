"""Builds the controller's parts, and runs the control loop."""

import contextlib
import logging
import resource
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from types import FrameType

from joulepace.common.address import HostPort, host_port
from joulepace.common.errors import InputError
from joulepace.common.process import Waker
from joulepace.controller.arbiter import Arbiter
from joulepace.controller.config import Config, needs_restart
from joulepace.controller.fleet import MAX_NODES, Fleet
from joulepace.controller.governor.cycle import SAMPLES_PER_INTERVAL, dead_after_s
from joulepace.controller.jobs import JobQueue
from joulepace.controller.maintenance import StateMaintenance
from joulepace.controller.pool_service import PoolService
from joulepace.controller.problems import Problems
from joulepace.controller.router import ACCEPTED, MAX_MESSAGE_BYTES, Router
from joulepace.controller.service import Service
from joulepace.controller.sources.base import SourceContext
from joulepace.controller.sources.log_listener import LogListeners
from joulepace.controller.sources.poller import Poller
from joulepace.controller.sources.registry import parse_log_line
from joulepace.controller.status import StatusReporter
from joulepace.controller.store.database import Store, open_store
from joulepace.controller.web.snapshot import Snapshot, SnapshotRequests
from joulepace.controller.worker_allocator import WorkerAllocator
from joulepace.wire.agent_messages import Report
from joulepace.wire.keys import Keyring
from joulepace.wire.sockets import BATCH, Authenticator, Listener, poll
from joulepace.wire.status import StatusQuery

log = logging.getLogger(__name__)

# The longest sleep, which bounds how late a dead source or a reload is noticed.
TICK_S = 0.25
# A report costs several times as much after a sleep, with cold caches, as right after another.
# So reports are left to gather, for this long for each node, which hardly delays a small fleet.
GATHER_S_PER_NODE = 50e-6
MAX_GATHER_HEARTBEATS = 0.05
# The same holds for log lines, but with Linux's defaults their buffer holds only a few hundred.
LOG_GATHER_S = 0.001
FEW_LOG_LINES = 200


@dataclass(frozen=True)
class ControllerOptions:
    """The command decides these options, which are not in the configuration file."""

    endpoint: str
    keyring: Keyring | None
    watch_only: bool
    # The start of the command line that runs a submitted job. `JobQueue` adds the arguments.
    job_command: Sequence[str]
    # This is called at each SIGHUP. It raises `InputError` if the file is not valid.
    read_config: Callable[[], Config]


class _ReloadSignal:
    """This object remembers a SIGHUP until the control loop has time for it."""

    def __init__(self) -> None:
        self._has_come = False
        signal.signal(signal.SIGHUP, self._on_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])

    def take(self) -> bool:
        """Return whether the signal has come since the last call."""
        if not self._has_come:
            return False
        self._has_come = False
        return True

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._has_come = True


@dataclass
class Controller:
    """The control loop gives each part of the controller its events and the time.

    All state belongs to the main thread, so none of it needs a lock. Whatever may block for long
    runs elsewhere, and wakes the loop through `waker`:

    - Each service has a `Poller` thread. It queries the latency source, sends the parking commands,
      and leaves its samples in a queue.
    - The web server has threads of its own, which see only the snapshots that the loop gives them.
    - Each submitted job runs in a child process.

    `run_controller` builds the parts, and closes them again.
    """

    config: Config
    options: ControllerOptions
    waker: Waker
    reload_signal: _ReloadSignal
    listener: Listener
    logs: LogListeners
    fleet: Fleet
    pollers: Mapping[Service, Poller]
    router: Router
    reporter: StatusReporter
    snapshots: SnapshotRequests
    maintenance: StateMaintenance
    problems: Problems

    def run(self) -> None:
        """Run until a stop signal arrives."""
        heartbeat_s = self.config.timeouts.heartbeat_s
        wake_fds = [self.waker.fileno(), *self.logs.filenos()]
        gather_until_s = tick_due_s = heartbeat_due_s = 0.0
        while not self.waker.stopping:
            now_s = time.monotonic()
            if now_s < gather_until_s:
                poll(wake_fds, gather_until_s - now_s)
            elif self._handle_messages(tick_due_s - now_s, wake_fds):
                gather_s = GATHER_S_PER_NODE * len(self.fleet.nodes)
                gather_until_s = time.monotonic() + min(
                    gather_s, MAX_GATHER_HEARTBEATS * heartbeat_s
                )
            self.waker.clear()
            if 0 < self.logs.drain() < FEW_LOG_LINES:
                time.sleep(LOG_GATHER_S)
            if self.reload_signal.take():
                self._reload()
            now_s = time.monotonic()
            is_tick = now_s >= tick_due_s
            if is_tick:
                tick_due_s = now_s + min(TICK_S, heartbeat_s)
            self._govern_all(is_tick)
            if now_s >= heartbeat_due_s:
                heartbeat_due_s = now_s + heartbeat_s
                self._on_heartbeat(now_s)
            self.snapshots.poll(self._take_snapshot)

    def _handle_messages(self, timeout_s: float, wake_fds: Sequence[int]) -> bool:
        """Wait for messages and route them. Return whether the next ones may be left to gather.

        They may if only reports came, and none is left in the queue.
        """
        envelopes = list(self.listener.receive(timeout_s, wake_fds))
        for envelope in envelopes:
            if isinstance(envelope.message, StatusQuery):
                self.maintenance.save_before_showing()
            self.router.on_message(envelope, time.monotonic())
        kinds = {type(envelope.message) for envelope in envelopes}
        return len(envelopes) < BATCH and kinds == {Report}

    def _govern_all(self, is_tick: bool) -> None:
        for service, poller in self.pollers.items():
            try:
                # Governing visits every node, which would cost too much after each message.
                if is_tick or poller.has_samples:
                    self._govern(service, poller)
            except Exception as error:
                # One service's fault must not end the others.
                service.give_up(f"released after {error!r}; please report this bug")

    def _govern(self, service: Service, poller: Poller) -> None:
        before = service.freq_khz, service.rules
        samples = poller.take_samples()
        for sample, taken_s in samples:
            service.on_sample(sample, taken_s, time.time())
        service.set_source_problem(poller.problem)
        service.on_time(time.monotonic())
        # A sample may also have parked a node, or brought one back.
        if (service.freq_khz, service.rules) != before or (samples and service.has_parking):
            self.router.send_orders(service.nodes, time.monotonic())

    def _on_heartbeat(self, now_s: float) -> None:
        self.router.on_heartbeat(now_s)
        if keyring := self.options.keyring:
            keyring.refresh()
        self.maintenance.on_time(now_s)

    def _reload(self) -> None:
        try:
            config = self.options.read_config()
            if keys := needs_restart(self.config, config):
                raise InputError(f"a change of {', '.join(keys)} takes a restart")
        except InputError as error:
            self.problems.set("reload", f"the configuration was not reloaded: {error}")
            return
        self.problems.clear("reload")
        self.config = config
        self.maintenance.set_history_intervals(config.history_intervals)
        for service, service_config in zip(self.pollers, config.service, strict=True):
            service.reconfigure(service_config)
            self.router.send_orders(service.nodes, time.monotonic())
        log.info("reloaded the configuration")

    def _take_snapshot(self) -> Snapshot:
        self.maintenance.save_before_showing()
        return self.reporter.snapshot(time.time())


def run_controller(config: Config, options: ControllerOptions) -> None:
    """Run the controller until a stop signal arrives, and then give the nodes back."""
    _raise_descriptor_limit(2 * MAX_NODES)
    with contextlib.ExitStack() as stack:
        controller = _build(config, options, stack)
        log.info(
            "listening on %s, %s keys%s",
            options.endpoint,
            "with" if options.keyring else "without",
            ", watching only" if options.watch_only else "",
        )
        controller.run()


def _build(config: Config, options: ControllerOptions, stack: contextlib.ExitStack) -> Controller:
    """Open and connect all parts. `stack` closes them in the opposite order."""
    waker = stack.enter_context(contextlib.closing(Waker()))
    waker.catch_stop_signals()
    reload_signal = _ReloadSignal()
    problems = Problems("controller")
    store = stack.enter_context(open_store(Path(config.state)))
    snapshots = SnapshotRequests(waker.wake, time.monotonic)
    if config.http:
        stack.enter_context(_serve_site(config, snapshots))

    ledger = store.load_ledger()
    governed = [name for service in config.service for name in service.nodes]
    fleet = Fleet(governed, ledger, config.timeouts)
    logs = stack.enter_context(contextlib.closing(LogListeners(parse_log_line)))
    pollers = _open_services(config, options.watch_only, fleet, store, logs, waker)
    service_by_node = {node.name: service for service in pollers for node in service.nodes}

    address = host_port(options.endpoint, "tcp")
    assert address
    listener = stack.enter_context(contextlib.closing(_open_listener(options)))
    jobs = stack.enter_context(contextlib.closing(_open_jobs(config, options, address, fleet)))
    allocator = WorkerAllocator(address.host, config.timeouts)
    arbiter = Arbiter(
        service_by_node, allocator, config.timeouts, options.watch_only, time.monotonic()
    )
    pool_service = PoolService(listener, fleet, store, allocator, arbiter)
    reporter = StatusReporter(fleet, ledger, list(pollers), jobs, problems, listener.dropped)
    router = Router(listener, fleet, service_by_node, arbiter, pool_service, jobs, reporter)
    maintenance = StateMaintenance(store, ledger, problems, config.history_intervals)
    _report_stranded_nodes(config, options.watch_only, store, problems)

    stack.callback(maintenance.save_energy)
    for service in pollers:
        stack.callback(service.close)
    stack.callback(router.release_all)
    for poller in pollers.values():
        poller.start()
        stack.callback(poller.stop)
    return Controller(
        config,
        options,
        waker,
        reload_signal,
        listener,
        logs,
        fleet,
        pollers,
        router,
        reporter,
        snapshots,
        maintenance,
        problems,
    )


def _serve_site(
    config: Config, snapshots: SnapshotRequests
) -> contextlib.AbstractContextManager[None]:
    # The site's libraries take time and memory that a controller without a page can spare.
    from joulepace.controller.web.app import SiteSettings, serve_site

    address = host_port(config.http or "", "http")
    assert address
    settings = SiteSettings(
        address,
        config.http_hosts,
        Path(config.state),
        {service.name: service.interval_s for service in config.service},
        # A control loop that has not turned for this long is halfway to losing its leases.
        stalled_after_s=config.timeouts.silence_s / 2,
    )
    return serve_site(settings, snapshots)


def _open_services(
    config: Config, watch_only: bool, fleet: Fleet, store: Store, logs: LogListeners, waker: Waker
) -> dict[Service, Poller]:
    """Return each service with the poller of its source, which is not yet started."""
    pollers = {}
    for settings in config.service:
        nodes = [fleet.nodes[name] for name in settings.nodes]
        service = Service(settings, nodes, store, Random(), watch_only)
        timeout_s = dead_after_s(settings.interval_s)
        context = SourceContext(settings.name, settings.statistic, timeout_s, logs)
        period_s = settings.interval_s / SAMPLES_PER_INTERVAL
        pollers[service] = Poller(settings.source.open(context), period_s, service.work, waker.wake)
    return pollers


def _open_listener(options: ControllerOptions) -> Listener:
    keyring = options.keyring
    authenticator = Authenticator(keyring.identity, keyring.find) if keyring else None
    return Listener(options.endpoint, ACCEPTED, authenticator, MAX_MESSAGE_BYTES)


def _open_jobs(
    config: Config, options: ControllerOptions, address: HostPort, fleet: Fleet
) -> JobQueue:
    # A job connects to the controller like any program, and cannot connect to a wildcard address.
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address.host, address.host)
    endpoint = f"tcp://{HostPort(host, address.port)}"
    return JobQueue(Path(f"{config.state}.runs"), options.job_command, endpoint, config.keys, fleet)


def _report_stranded_nodes(
    config: Config, watch_only: bool, store: Store, problems: Problems
) -> None:
    """Report the nodes that an earlier run has parked, and that no service will bring back."""
    can_unpark = {
        service.name for service in config.service if service.source.can_park and not watch_only
    }
    for parked in store.load_parked():
        if parked.service not in can_unpark:
            problem = f"{parked.node} is still parked, until {parked.service} is governed again"
            problems.set(f"parked {parked.node}", problem)


def _raise_descriptor_limit(count: int) -> None:
    """Allow more open descriptors. Each agent takes one, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(count, hard), hard))
